"""Writes a run's model or adapter for use elsewhere."""

import shutil
from pathlib import Path
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.results.checkpoints import checkpoint_of
from sgpo_core.results.model_card import model_card
from sgpo_core.results.results import Results
from sgpo_core.store.artifact import MANIFEST
from sgpo_core.training.options import ADAPTER


def write_weights(run: Results, what: str, folder: Path, checkpoint: str, dtype: str | None) -> dict[str, Any]:
    step, made = checkpoint_of(run, checkpoint)
    model = run.model(made)
    if not (weights := model / ADAPTER if what == "adapter" else model).is_dir():
        raise InputError("This model has no adapter stored. Train with train.lora_rank, or export --what model.")
    if what == "adapter" and run.supervised:
        raise InputError("The adapter holds only the last stage of this training, so export --what model instead.")
    if not run.before_and_after:
        run.shelf.store.say("The model card has no scores, since the run was not evaluated.")
    # A sampler in bfloat16 scored the rounded weights, unless it was given an adapter beside the base model's.
    scored_in = "float32" if (model / ADAPTER).is_dir() else run.last.facts.get("precision", "float32")
    dtype = dtype or scored_in
    folder.mkdir()
    # New files get the user's usual permissions, whatever the store's have.
    for file in (file for file in weights.iterdir() if file.is_file() and file.name != MANIFEST):
        if dtype == "float32" or file.suffix != ".safetensors":
            shutil.copyfile(file, folder / file.name)
    if dtype == "bfloat16":
        _round(model, folder, run.settings.trust_remote_code)
    if dtype == "bfloat16" != scored_in:
        run.shelf.store.say(
            "These weights were not scored in bfloat16, and rounding can undo much of the training. Check with "
            "`sgpo evaluate --model`."
        )
    card = model_card(run, what, None if made is run.last else step, dtype, scored_in)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return {"scored": bool(run.before_and_after), "step": step, "dtype": dtype}


def _round(model: Path, folder: Path, trusted: bool) -> None:
    from sgpo_core.modeling.rounding import write_in_bfloat16

    write_in_bfloat16(model, folder, trusted)
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)
