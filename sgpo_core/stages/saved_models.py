"""Hands out a stored model only when it is whole. Completing one takes its base model, so no migration can."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.shelf import Shelf
from sgpo_core.store.artifact import Artifact
from sgpo_core.training.options import ADAPTER


def whole_model(shelf: Shelf, stored: Artifact, find_base: Callable[[], ModelSource], trusted: bool) -> Path:
    """Its own folder, or that of a copy which the base model has completed. Training never changed those parts."""
    index = json.loads((stored.path / "model.safetensors.index.json").read_bytes())
    if index["metadata"].get("whole"):
        return stored.path
    kind, key = stored.manifest.kind, f"whole-{stored.manifest.key}"
    if completed := shelf.find(kind, key):
        return completed.path

    from sgpo_core.modeling.model import ModelSpec, load_model, outline, saved_tensors
    from sgpo_core.modeling.names import for_files
    from sgpo_core.modeling.tensor_files import TensorReader, write_model

    shapes = outline(ModelSpec(str(stored.path), trust_remote_code=trusted))
    family = shapes.config.model_type
    faults = [
        f"lacks {name}" for name, _ in for_files(family, saved_tensors(shapes)) if name not in index["weight_map"]
    ]
    if not (faults := faults or ["is declared to be quantised"] * hasattr(shapes.config, "quantization_config")):
        return stored.path
    shelf.store.say(f"The stored model {faults[0]}, so a copy is completed from the base model.")
    base, trained, draft = find_base(), TensorReader(stored.path, "model"), shelf.draft()
    shelf.store.require_space(4 * base.shape.parameters, "Completing the model")
    tensors = saved_tensors(load_model(ModelSpec(base.with_weights(), trust_remote_code=trusted)))
    write_model(draft, for_files(family, ((name, trained.get(name, own)) for name, own in tensors)))
    if (stored.path / ADAPTER).is_dir():
        shutil.copytree(stored.path / ADAPTER, draft / ADAPTER)
    base.describe_into(draft, json.loads((stored.path / "generation_config.json").read_bytes())["eos_token_id"])
    return shelf.publish(draft, stored.manifest.model_copy(update={"key": key})).path
