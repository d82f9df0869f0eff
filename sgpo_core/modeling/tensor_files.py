"""Named tensors in safetensors shards, with the index that `from_pretrained` and vLLM read."""

import errno
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.names import from_files

_SHARD_BYTES = 2**29
WHOLE = {"whole": 1}
"""In a model's index, it says that every tensor is there. Without this mark they have to be counted."""

File = tuple[str, dict[str, Tensor] | str]
"""A name, with a shard's tensors or the index's text."""


class Writer(NamedTuple):
    """One of the ranks that all see the same tensors go by, and each write a share of them."""

    rank: int = 0
    ranks: int = 1


ALONE = Writer()


def files_of(
    stem: str,
    tensors: NamedTensors,
    metadata: dict[str, int],
    writer: Writer = ALONE,
    to_host: Callable[[Tensor], Tensor] = Tensor.cpu,
) -> Iterator[File]:
    """This writer's, one shard at a time. Every writer works out the same division, so they need not talk."""
    totals, filled, numbers = [0] * writer.ranks, [0] * writer.ranks, list(range(1, writer.ranks + 1))
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        owner = totals.index(min(totals))
        if filled[owner] and filled[owner] + tensor.nbytes > _SHARD_BYTES:
            if owner == writer.rank:
                yield files[next(iter(shard))], shard
                shard = {}
            filled[owner], numbers[owner] = 0, max(numbers) + 1
        files[name] = f"{stem}-{numbers[owner]:05}.safetensors"
        totals[owner], filled[owner] = totals[owner] + tensor.nbytes, filled[owner] + tensor.nbytes
        if owner == writer.rank:
            shard[name] = to_host(tensor).contiguous()
    if shard:
        yield files[next(iter(shard))], shard
    if writer.rank == 0:
        index = {"metadata": {"total_size": sum(totals), **metadata}, "weight_map": files}
        yield f"{stem}.safetensors.index.json", json.dumps(index, indent=1)


def write_files(folder: Path, files: Iterable[File]) -> None:
    for name, content in files:
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            write_file(folder / name, content)
            content.clear()


def write_model(folder: Path, tensors: NamedTensors) -> None:
    write_files(folder, files_of("model", tensors, WHOLE))


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = errno.ENOSPC if "os error 28" in str(error) else errno.EIO
        raise OSError(code, str(error), str(path)) from error


class TensorReader:
    """Its tensors are mapped from their files, so only the parts that are used get read."""

    def __init__(self, folder: Path, stem: str) -> None:
        index = json.loads((folder / f"{stem}.safetensors.index.json").read_text())
        self.metadata: dict[str, int] = index["metadata"]
        self._files = {name: folder / file for name, file in index["weight_map"].items()}

    def get(self, name: str, default: Tensor) -> Tensor:
        return default if (found := from_files(name, self._files, self._read)) is None else found

    def __getitem__(self, name: str) -> Tensor:
        if (found := from_files(name, self._files, self._read)) is None:
            raise KeyError(name)
        return found

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._read(name)) for name in self._files)

    def _read(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor
