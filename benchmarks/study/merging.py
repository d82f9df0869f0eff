"""Tunes the model of `totals` on bare results, so that it stops writing its totals, and merges it with the original."""

import sys
from pathlib import Path

from arithmetic import TOTALS

from sgpo_core.commands.merge import merge
from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.training import fine_tune
from sgpo_core.stages.log import Silent
from sgpo_core.store.migrations import open_store


def main(study="build/study"):
    TOTALS.prepare(folder := Path(study).absolute() / "totals")
    settings, session = TOTALS.settings(folder, "test"), Session(open_store(folder / "store"), Silent())
    tuning = f"sft.before={folder / 'train.jsonl'}", "sft.lr=1e-4", "sft.batch_pairs=16"
    with session.opened(load_settings("demo", [*settings, *tuning]), "train") as (setup, cache):
        tuned = fine_tune(setup, cache, read_inputs(setup, cache).pairs_before, setup.base).folder(cache.shelf)
    result = merge(session, load_settings("demo", [*settings, f"merge.tuned={tuned}", r"merge.trace='^\d+\|'"]))
    print(result["merge"], {own["policy"]: (own["avg"], own["mean_tokens"]) for own in result["scores"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
