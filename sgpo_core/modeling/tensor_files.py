"""Named tensors in safetensors shards, with the index that `from_pretrained` and vLLM read."""

import errno
import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgpo_core.modeling.model import NamedTensors

_SHARD_BYTES = 4 * 2**30


def write_tensors(folder: Path, stem: str, tensors: NamedTensors, **metadata: int) -> None:
    """Holds one shard at a time."""
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        path = folder / f"{stem}-{number:05}.safetensors"
        write_file(path, shard)
        files |= dict.fromkeys(shard, path.name)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size, **metadata}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = errno.ENOSPC if "os error 28" in str(error) else errno.EIO
        raise OSError(code, str(error), str(path)) from error


class TensorReader:
    def __init__(self, folder: Path, stem: str) -> None:
        index = json.loads((folder / f"{stem}.safetensors.index.json").read_text())
        self.metadata: dict[str, int] = index["metadata"]
        self._files = {name: folder / file for name, file in index["weight_map"].items()}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self[name]) for name in self._files)


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard
