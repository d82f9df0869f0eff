"""The generated tasks of reasoning-gym."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from difflib import get_close_matches
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from sgpo_core.config.data import GYM, Source, TrainSource
from sgpo_core.errors import InputError

_TRAINING_SIZE, _BENCHMARK_SIZE = 1000, 200
# Item i is drawn with the seed plus i, so seeds this far apart share none.
_SEED_GAP = 2**24


def installed_version() -> str:
    try:
        return version("reasoning-gym")
    except PackageNotFoundError:
        raise InputError("A gym: source needs reasoning-gym. Install it with `pip install 'sgpo[gym]'`.") from None


def options(source: Source, seed: int) -> dict[str, Any]:
    trains = isinstance(source, TrainSource)
    return {"size": _TRAINING_SIZE if trains else _BENCHMARK_SIZE, "seed": (2 * seed + trains) * _SEED_GAP} | source.gym


def generate(source: Source, seed: int, notes: list[str]) -> Iterator[dict[str, Any]]:
    """Each row holds all that its task's scorer needs."""
    installed_version()
    from reasoning_gym.factory import DATASETS, create_dataset

    task, own = source.path.removeprefix(GYM), options(source, seed)
    if task not in DATASETS:
        raise InputError(
            f"reasoning-gym has no task {task!r}. Did you mean {get_close_matches(task, DATASETS, 1, 0)[0]}?"
        )
    try:
        with redirect_stdout(sys.stderr):
            dataset = create_dataset(task, **own)
            entries = [json.loads(json.dumps(entry, default=str)) for entry in dataset]
            sound = [
                each for each in entries if each["answer"] is None or dataset.score_answer(each["answer"], each) >= 1
            ]
    except Exception as error:
        raise InputError(f"{source.path} cannot be generated with {own}: {type(error).__name__}: {error}") from error
    if len(sound) < len(entries):
        notes.append(f"{len(entries) - len(sound):,} problems are left out, since their scorer refuses their own gold.")
    for entry in sound:
        yield {
            "question": entry["question"],
            "answer": entry["answer"],
            "gym": {"task": task, "options": own, "entry": entry},
        }
