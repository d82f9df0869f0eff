"""Kills a tiny run at seeded random moments, restarts it, and checks that it ends on the same weights.

    python tests/stages/kill_at_random.py --kills 50

A moment is a short random delay after a random event: a sample, a step, the end of a phase or an epoch, or the
publishing of an artifact. Each attempt is a forked process, which spares importing torch every time.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers.models.llama.modeling_llama  # noqa: F401

import sgpo_core.engines.local  # noqa: F401
from sgpo_core.stages.log import TRAINING
from sgpo_core.store import upkeep
from sgpo_core.store.store import Store
from support.runs import run
from support.tiny import save_recipe

SETTINGS = ["plan.epochs=2", "resources.shard_problems=16", "checkpoints.every_seconds=0", "eval.limit=8"]
MOMENTS = {"phase-end": 2, "epoch-end": 1, "step": 4, "sample": 300, "publish": 12}
"""Each kind of event, and the most of them to let pass."""


class Reporter:
    def __init__(self, pipe):
        self.pipe = pipe

    def tell(self, event):
        os.write(self.pipe, f"{event}\n".encode())

    def say(self, message):
        pass

    def progress(self, stage, done, total, note=""):
        if stage == TRAINING:
            return
        if not stage.startswith("train"):
            self.tell("sample")
        elif note:
            self.tell(note.partition(":")[0])
            if done == total:
                self.tell("epoch-end" if stage.endswith("g8") else "phase-end")


def in_child(work):
    """Returns the child's id, and its events."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, os.fdopen(reading)
    try:
        work(Reporter(writing))
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def attempt(recipe, store, kill=None):
    """Returns whether the run finished, and the steps that it took."""

    def work(reporter):
        publish = Store.publish
        Store.publish = lambda *arguments: (reporter.tell("publish"), publish(*arguments))[1]
        (store.parent / f"{store.name}.model").write_text(run(recipe, store, *SETTINGS, events=reporter)["model"])

    child, events = in_child(work)
    seen, steps = Counter(), []
    with events:
        for line in events:
            kind, _, number = line.strip().partition(" ")
            seen[kind] += 1
            steps += [int(number)] if number else []
            if kill and (kind, seen[kind]) == kill[:2]:
                time.sleep(kill[2])
                os.kill(child, kill[3])
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0 or (kill and status in (-kill[3], 130)), f"the run ended with {status}"
    return status == 0, steps


def final_weights(store):
    return (Path((store.parent / f"{store.name}.model").read_text()) / "model-00001.safetensors").read_bytes()


def main(kills, seed, folder):
    child, _ = in_child(lambda _: save_recipe(folder))
    os.waitpid(child, 0)
    recipe, rng, landed, runs = folder / "tiny.toml", random.Random(seed), Counter(), 0
    attempt(recipe, folder / "undisturbed")
    while landed.total() < kills:
        runs += 1
        store, finished, reached, may_repeat = folder / f"store{runs}", False, 0, 0
        while not finished:
            kind = list(MOMENTS)[landed.total() % len(MOMENTS)]
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            kill = (kind, rng.randint(1, MOMENTS[kind]), rng.uniform(0, 0.03), number)
            finished, steps = attempt(recipe, store, kill if landed.total() < kills else None)
            assert not any(fault for _, fault in upkeep.damage(Store(store))), "the store is damaged"
            if steps:
                assert steps[0] > reached - may_repeat, f"went back from step {reached} to {steps[0]}"
                # SIGKILL loses the last step, and the one before if that is still being written. The others save first.
                reached, may_repeat = steps[-1], 2 if number == signal.SIGKILL else 0
            if not finished:
                landed[kind, number.name] += 1
        assert final_weights(store) == final_weights(folder / "undisturbed"), "the weights differ"
    for (kind, name), count in sorted(landed.items()):
        print(f"{name} after {kind}: {count}")
    print(f"{landed.total()} kills in {runs} runs, which all ended on the undisturbed run's weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.kills, arguments.seed, Path(scratch))
