"""Weights on the line through two models."""

from pathlib import Path

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.modeling.tensor_files import write_tensors


class Blend:
    """Both are loaded as models, since checkpoints of one architecture may name or fuse their tensors differently."""

    def __init__(self, untuned: ModelSpec, tuned: ModelSpec) -> None:
        self._untuned, self._tuned = (dict(load_model(spec).named_parameters()) for spec in (untuned, tuned))
        shapes = [{(name, weight.shape) for name, weight in own.items()} for own in (self._untuned, self._tuned)]
        if differing := sorted(shapes[0] ^ shapes[1]):
            raise InputError(f"The models to merge have different architectures: they differ in {differing[0][0]}.")

    def write(self, folder: Path, alpha: float) -> None:
        blended = ((name, weight.data.lerp(self._tuned[name].data, alpha)) for name, weight in self._untuned.items())
        write_tensors(folder, "model", blended)
