"""Writes a learner's state while training goes on. Each rank writes its own share of the files."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.modeling.tensor_files import WHOLE, File, files_of, write_files
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import ADAPTER

_ALIGNMENT = 16


class Saver:
    def __init__(self, learner: Learner, base_name: str = "") -> None:
        self._learner, self._base_name, self._on_gpu = learner, base_name, learner.device.type == "cuda"
        self._share_bytes: dict[str, int] = {}

    def save(self, weights: Path | None, optimizer: Path | None, *, in_background: bool) -> Future[None]:
        """The learner may change once this returns. Writing in the background takes a copy of this rank's share.

        Under LoRA, `weights` gets the merged model and the folder ADAPTER. With None, `optimizer` gets that folder.
        """
        holder, lora = weights or optimizer, self._learner.options.lora_rank
        assert holder and (weights or lora), "only adapters can be saved without the weights"
        if lora:
            self.save_adapter(holder / ADAPTER)
        folders = {stem: folder for stem, folder in (("model", weights), ("optimizer", optimizer)) if folder}
        # Pinned memory from an earlier save looks used to the caller, but it is there for this one.
        if in_background or (self._on_gpu and folders.keys() <= self._share_bytes.keys()):
            copies = self._copy(folders)
            thread = ThreadPoolExecutor(1, "checkpoint")
            written = thread.submit(_write, folders, copies.pop)
            thread.shutdown(wait=False)
            return written
        _write(folders, lambda stem: self._files(stem, Tensor.cpu))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def save_adapter(self, folder: Path) -> None:
        # Gathering a tensor takes every rank.
        matrices = list(self._learner.adapters())
        if self._learner.writer.rank == 0:
            write_adapter(folder, matrices, self._learner.options.lora_alpha, self._base_name)

    def _copy(self, stems: Iterable[str]) -> dict[str, list[File]]:
        """A rank that pauses between two gathers holds up all ranks, so each has its memory before the first."""
        sizes = {stem: self._bytes_of_share(stem) for stem in stems}
        buffers = {stem: _HostBuffer(size, pinned=self._on_gpu) for stem, size in sizes.items()}
        copies = {stem: list(self._files(stem, buffer.copy)) for stem, buffer in buffers.items()}
        if self._on_gpu:
            torch.cuda.synchronize(self._learner.device)
        return copies

    def _bytes_of_share(self, stem: str) -> int:
        """Found once, by a round of gathers that copies nothing."""
        if stem not in self._share_bytes:
            files = self._files(stem, lambda tensor: torch.empty_like(tensor, device="meta"))
            shards = (content for _, content in files if not isinstance(content, str))
            self._share_bytes[stem] = sum(_aligned(tensor) for shard in shards for tensor in shard.values())
        return self._share_bytes[stem]

    def _files(self, stem: str, to_host: Callable[[Tensor], Tensor]) -> Iterator[File]:
        learner = self._learner
        if stem == "model":
            return files_of(stem, learner.master_weights(), WHOLE, learner.writer, to_host)
        return files_of(stem, learner.optimizer_state(), {"updates": learner.updates}, learner.writer, to_host)


class _HostBuffer:
    """A GPU copies into pinned memory without blocking, and torch keeps that memory for the next buffer of its size.

    It is one block, since torch rounds each up to a power of two, which would double a 7B model's largest matrices.
    """

    def __init__(self, size: int, pinned: bool) -> None:
        self._rest, self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=pinned), pinned

    def copy(self, tensor: Tensor) -> Tensor:
        place, self._rest = self._rest[: tensor.nbytes], self._rest[_aligned(tensor) :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=self._pinned)


def _aligned(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _write(folders: dict[str, Path], files: Callable[[str], Iterable[File]]) -> None:
    for stem, folder in folders.items():
        write_files(folder, files(stem))
