"""The study, part by part: `python benchmarks/study/run.py designs tune test alpha schedules demo`.

README.md has the protocol. Every run is cached in the folder, so a part that was stopped goes on, and `--only`
lets two processes share one.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from arithmetic import TASKS

from sgpo.flows.terminal import plain_console, print_all
from sgpo_core.commands.compare import Comparison
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import load_variants
from sgpo_core.rl.strategies import adaptive
from sgpo_core.rl.strategies.adaptive import AdaptiveSampling
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store

# The strategy, its epochs, and the steps between evaluations.
ARMS = {
    "dapo": ("dapo", 2, 6),
    "g8": ("grpo", 2, 10),
    "g2": ("grpo:plan.group_size=2", 4, 24),
    "sgpo": ("sgpo", 3, 16),
    "adaptive": ("adaptive", 2, 10),
}
DESIGNS = {
    "up to 8": (8, {}),
    "up to 32": (32, {}),
    "whole groups": (32, {"to_train_on": lambda self, group: group}),
    "no top-up": (32, {"sizes": lambda self, last_visit, most: (8, 8)}),
    "no memory": (32, {"sizes": lambda self, last_visit, most: (8, 32)}),
}
RATES = (2.5e-5, 5e-5, 1e-4, 2e-4)
LOCK_STEP_RATE = 5e-5
"""What tuning chose for sGPO and for uniform G = 2."""
TUNING_SEED = 100
NEVER = "eval.every=100000"


class Quiet:
    def say(self, message):
        pass

    def progress(self, stage, done, total, note=""):
        pass


def compare(folder, strategies, settings, seeds, recipe="demo", store="store"):
    variants = load_variants(recipe, settings, ",".join(strategies), (), seeds)
    with Comparison(variants, Store(folder / store), Quiet()) as comparison:
        for name, own in comparison.schedule():
            comparison.run(name, own, Quiet(), make)
            print(f"done: {name}, seed {own.seed}", flush=True)
        return comparison.finish(make)


def task_settings(folder, split):
    TASKS["totals"].prepare(folder)
    return [
        *(f"model={folder / 'model'}", f"data.train={folder / 'train.jsonl'}", f"data.eval={folder / split}.jsonl"),
        *("data.limit=none", "eval.limit=none", "prompt.system=none", "sampling.max_tokens=20"),
        "train.batch_prompts=16",
    ]


def arm(name, lr, *more):
    strategy, epochs, every = ARMS[name]
    return ":".join([strategy, f"plan.epochs={epochs}", f"train.lr={lr}", *(more or [f"eval.every={every}"])])


def tune(folder, names):
    """Each strategy's best rate."""
    best = {}
    for name in names:
        saved = folder / f"tuning-{name}.json"
        if not saved.exists():
            settings = [*task_settings(folder, "validation"), f"seed={TUNING_SEED}"]
            every = f"eval.every={4 * ARMS[name][2]}"
            runs = compare(folder, [arm(name, lr, every) for lr in RATES], settings, 1)["runs"]
            saved.write_text(json.dumps(runs))
        runs = json.loads(saved.read_text())
        scores = [fmean(point["avg"] for point in run["curve"][-2:]) for run in runs]
        best[name] = RATES[scores.index(max(scores))]
        print(f"{name}: {[round(score, 3) for score in scores]} at {runs[0]['flops']['executed']:.3g} FLOPs")
    return best


def designs(folder, names):
    """Variants of `adaptive` on the validation problems. Each gets a store, since the cache cannot tell them apart."""
    settings = [*task_settings(folder, "validation"), f"seed={TUNING_SEED}", "plan.epochs=2", "train.lr=1e-4"]
    for name, (most, changes) in DESIGNS.items():
        own = [f"adaptive:plan.group_size={most}:eval.every=32"]
        with patch.object(adaptive, "AdaptiveSampling", type("Design", (AdaptiveSampling,), changes)):
            result = compare(folder, own, settings, 2, store=f"design-{name.replace(' ', '-')}")
        curves = zip(*(run["curve"][1:] for run in result["runs"]), strict=True)
        points = [(fmean(p["flops"]["executed"] for p in same), fmean(p["avg"] for p in same)) for same in curves]
        print(f"{name}: " + ", ".join(f"{score:.3f} at {flops / 1e9:.0f} GF" for flops, score in points), flush=True)


def test(folder, names):
    arms = [arm(name, lr) for name, lr in tune(folder, names).items()]
    return compare(folder, arms, task_settings(folder, "test"), 5)


def alpha(folder, names):
    lr = tune(folder, ["sgpo"])["sgpo"]
    arms = [arm("sgpo", lr, f"plan.alpha={share}", NEVER) for share in (0.1, 0, 0.25)]
    return compare(folder, arms, task_settings(folder, "test"), 5)


def schedules(folder, names):
    """Lock-step against both schedules at a staleness of 8, with and without M2PO's clipping."""
    blocks = ("train.max_staleness=8",)
    stale = [(*blocks, *more) for more in ((), ("train.continuous=true",))]
    own = [(), *((*each, "train.objective=m2po") for each in stale), *stale]
    arms = [arm(name, LOCK_STEP_RATE, NEVER, *each) for name in ("g2", "sgpo") if name in names for each in own]
    return compare(folder, arms, [*task_settings(folder, "test"), "resources.samplers=0"], 5)


def demo(folder, names):
    settings = ["data.limit=128", "eval.limit=32", NEVER]
    return compare(folder, [ARMS[name][0] for name in names], settings, 3, store="demo-store")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (designs, tune, test, alpha, schedules, demo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--folder", type=Path, default=Path("build/study"))
    parser.add_argument("--only", default=",".join(ARMS), metavar="A,B")
    arguments = parser.parse_args()
    for part in arguments.parts:
        result = parts[part](arguments.folder.absolute(), arguments.only.split(","))
        if part not in ("designs", "tune"):
            (arguments.folder / f"{part}.json").write_text(json.dumps(result))
            print_all(comparison_tables(result), plain_console())
            print("Report:", result["report"])
