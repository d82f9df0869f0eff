"""Weights on the line through two models."""

from pathlib import Path

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import ModelSpec, load_model, saved_tensors
from sgpo_core.modeling.names import for_files
from sgpo_core.modeling.tensor_files import write_model


class Blend:
    """Both are loaded as models, since checkpoints of one architecture may name or fuse their tensors differently."""

    def __init__(self, untuned: ModelSpec, tuned: ModelSpec) -> None:
        models = map(load_model, (untuned, tuned))
        self._untuned, self._tuned = (dict(for_files(own.config.model_type, saved_tensors(own))) for own in models)
        shapes = [{(name, weight.shape) for name, weight in own.items()} for own in (self._untuned, self._tuned)]
        if differing := sorted(shapes[0] ^ shapes[1]):
            raise InputError(f"The models to merge have different architectures: they differ in {differing[0][0]}.")

    def write(self, folder: Path, alpha: float) -> None:
        blended = (
            (name, weight.lerp(self._tuned[name], alpha) if weight.is_floating_point() else weight)
            for name, weight in self._untuned.items()
        )
        write_model(folder, blended)
