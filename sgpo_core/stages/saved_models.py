"""Hands out a stored model only when it is whole. One in format 1 may lack its base's buffers or encoders."""

import json
import shutil
from pathlib import Path

from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Artifact
from sgpo_core.training.options import ADAPTER


def whole_model(workspace: Workspace, stored: Artifact) -> Path:
    """Its own folder, or that of a copy which the base model has completed. Training never changed those parts."""
    index = json.loads((stored.path / "model.safetensors.index.json").read_bytes())
    if index["metadata"].get("whole"):
        return stored.path
    kind, key = stored.manifest.kind, f"whole-{stored.manifest.key}"
    if completed := workspace.find(kind, key):
        return completed.path

    from sgpo_core.modeling.model import ModelSpec, load_model, outline, saved_tensors
    from sgpo_core.modeling.names import for_files
    from sgpo_core.modeling.tensor_files import TensorReader, write_model

    trusted = workspace.trust_remote_code
    shapes = outline(ModelSpec(str(stored.path), trust_remote_code=trusted))
    family = shapes.config.model_type
    faults = [
        f"lacks {name}" for name, _ in for_files(family, saved_tensors(shapes)) if name not in index["weight_map"]
    ]
    if not (faults := faults or ["is declared to be quantised"] * hasattr(shapes.config, "quantization_config")):
        return stored.path
    workspace.events.say(f"The stored model {faults[0]}, so a copy is completed from the base model.")
    base, trained, draft = workspace.model, TensorReader(stored.path, "model"), workspace.lease.draft()
    workspace.store.require_space(4 * base.shape.parameters, "Completing the model")
    tensors = saved_tensors(load_model(ModelSpec(base.with_weights(), trust_remote_code=trusted)))
    write_model(draft, for_files(family, ((name, trained.get(name, own)) for name, own in tensors)))
    if (stored.path / ADAPTER).is_dir():
        shutil.copytree(stored.path / ADAPTER, draft / ADAPTER)
    base.describe_into(draft, json.loads((stored.path / "generation_config.json").read_bytes())["eos_token_id"])
    return workspace.publish(draft, stored.manifest.model_copy(update={"key": key})).path
