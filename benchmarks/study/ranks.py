"""A task for a pretrained model, which it does not master within the budget."""

import json
import random
from dataclasses import dataclass
from itertools import islice
from shutil import copytree, rmtree

from task import Task

from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.training import fine_tune
from sgpo_core.stages.log import Silent
from sgpo_core.store.migrations import open_store

_RANKS = ("smallest", "second smallest", "second largest", "largest")
_TEACHER, _TEACHERS_PAIRS = "HuggingFaceTB/SmolLM2-360M-Instruct", 512


@dataclass(frozen=True, kw_only=True)
class Ranks(Task):
    def problems(self):
        rng, seen = random.Random(1), set()
        while True:
            numbers, rank = rng.sample(range(10, 100), len(_RANKS)), rng.randrange(len(_RANKS))
            if frozenset(numbers) not in seen:
                seen.add(frozenset(numbers))
                yield "Which is the {}: {}, {}, {} or {}?".format(_RANKS[rank], *numbers), str(sorted(numbers)[rank])

    def make_teacher(self, folder, held_out):
        fresh = islice((own for own in self.problems() if own[0] not in held_out), _TEACHERS_PAIRS)
        pairs = (
            {"problem": asked, "answer": f"The {asked[13:].partition(':')[0]} is {gold}."} for asked, gold in fresh
        )
        (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        own = f"model={_TEACHER}", f"sft.before={folder / 'pairs.jsonl'}", "sft.lr=5e-5", "data.eval=[]"
        settings = load_settings("demo", [*self.settings(folder, "test"), *own])
        with Session(open_store(folder / "teachers-store"), Silent()).opened(settings, "run") as (setup, cache):
            tuned = fine_tune(setup, cache, read_inputs(setup, cache).pairs_before, setup.base)
            copytree(tuned.folder(cache.shelf), folder / "draft", dirs_exist_ok=True)
        rmtree(folder / "teachers-store")


RANKS = Ranks(
    splits={"train": 192, "validation": 0, "test": 128},
    budget=8e12,
    rates=(2e-5,),
    saving=2,
    taught_saving=3,
    seeds=range(3),
    overrides=("sampling.max_tokens=16",),
)
