"""The study: `python benchmarks/study/run.py TASK PART...`, by the protocol in README.md. Runs go side by side."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from math import sqrt
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev

from arithmetic import TASKS
from runs import Run, merged
from scipy.special import stdtrit

from sgpo_core.evaluation.comparison import flops_to_reach

STRATEGIES = {
    "dapo": ("plan.strategy=dapo",),
    "frugal": ("plan.strategy=frugal",),
    "dapo, cool": ("plan.strategy=dapo", "sampling.temperature=0.7", "plan.group_size=4"),
    "grpo, G = 8": ("plan.strategy=grpo",),
    "grpo, G = 2": ("plan.strategy=grpo", "plan.group_size=2"),
    "sgpo": ("plan.strategy=sgpo",),
    "adaptive": ("plan.strategy=adaptive",),
    "knapsack": ("plan.strategy=knapsack",),
    "greso": ("plan.strategy=greso",),
}
ABLATIONS = {
    "any right answer": (),
    "all-right groups too": (),
    "no cooling": ("plan.cooling=1",),
    "G = 8": ("plan.group_size=8",),
    "nothing profiled": ("plan.profiled=0",),
    "all profiled": ("plan.profiled=9999",),
}
STEPS = dict(zip(STRATEGIES, (64, 192, 96, 96, 288, 192, 96, 96, 64), strict=True))
"""About how many a run on 1,024 problems takes, so that tuning scores each strategy about four times."""
EARLIER_SCORES = {"dapo": 0, "frugal": 6}
"""Before the last, where they are a factor of √2 apart. The other strategies have two."""
RATES = (2.5e-5, 5e-5, 1e-4, 2e-4)
TUNING_SEED, SEEDS = 100, range(5)


class Study:
    def __init__(self, task, folder, pool):
        self._folder, self._pool = folder / task, pool
        if task in TASKS:
            TASKS[task].prepare(self._folder)
        self._task = task

    def strategies(self, names):
        self._show({name: self._test(name, ()) for name in dict.fromkeys(["dapo", *names]) if name in STRATEGIES})

    def ablations(self, names):
        """Of `frugal`, at its tuned rate and for half of its budget."""
        half = f"train.max_flops={self._budget() / 2}"
        runs = {
            name: self._test("frugal", (*own, half), not own and name)
            for name, own in ABLATIONS.items()
            if name in names
        }
        self._show({"dapo": self._test("dapo", ()), "frugal": self._test("frugal", (half,))} | runs)

    def objectives(self, names):
        """Kim's weights of a right and a wrong answer, on uniform groups of 8 and at their tuned rate."""
        name, others = "grpo, G = 8", ("masked_grpo", "pos_neg", "rft")
        rate, length = f"train.lr={self._tuned(name)[0]}", self._length(name)
        shared = (*self._settings("test"), *STRATEGIES[name], *length, rate)
        runs = {own: self._seeds((*shared, f"train.objective={own}")) for own in others}
        self._show({"dapo": self._test(name, ())} | runs)

    def merge(self, names):
        """Tuning on bare results makes the base model stop writing its totals."""
        print(self._pool.submit(merged, self._folder, self._settings("test")).result())

    def schedules(self, names):
        """Lock-step against both schedules at a staleness of 8, with and without M2PO's clipping."""
        stale = [("train.max_staleness=8", *more) for more in ((), ("train.continuous=true",))]
        for name, epochs in {"grpo, G = 2": 4, "sgpo": 3}.items():
            shared = (*self._settings("test"), *STRATEGIES[name], f"plan.epochs={epochs}", "train.lr=5e-5")
            variants = [(), *stale, *((*own, "train.objective=m2po") for own in stale)]
            runs = {" ".join([name, *own]): self._seeds((*shared, "resources.samplers=0", *own)) for own in variants}
            self._show(runs)

    def confirm(self, names):
        """On the 135M model's `quickstart` task, at the recipe's rate, with groups of 8 and three seeds."""
        dapo = self._seeds((*STRATEGIES["dapo"], "eval.every=4"), range(3))
        budget = f"train.max_flops={fmean(run.result()[-1]['flops'] for run in dapo) * 0.75}"
        frugal = self._seeds(
            (*STRATEGIES["frugal"], "plan.group_size=8", "plan.epochs=99", budget, "eval.every=8"), range(3)
        )
        self._show({"dapo": dapo, "frugal": frugal})

    def _settings(self, split):
        folder, verifier = self._folder, Path(__file__).with_name("verifier.py")
        return (
            *(f"model={folder / 'model'}", f"data.train={folder / 'train.jsonl'}", f"data.eval={folder / split}.jsonl"),
            *("data.limit=none", "eval.limit=none", "eval.samples=8", "prompt.system=none", "train.batch_prompts=16"),
            *(f"sampling.max_tokens={TASKS[self._task].max_tokens}", f"reward.verifier={verifier}:last_number"),
            *TASKS[self._task].settings,
        )

    def _length(self, name):
        return ("plan.epochs=2",) if name == "dapo" else ("plan.epochs=30", f"train.max_flops={self._budget()}")

    def _budget(self):
        return self._tuned("dapo")[1][-1]["flops"] * TASKS[self._task].budget_share

    @cache  # noqa: B019
    def _tuned(self, name):
        """The best rate, and its run."""
        shared = (*self._settings("validation"), *STRATEGIES[name], *self._length(name))
        every = f"eval.every={max(1, TASKS[self._task].splits['train'] * STEPS[name] // 1024 // 4)}"
        runs = [self._seeds((*shared, f"train.lr={rate}", every), [TUNING_SEED])[0] for rate in RATES]
        curves = [run.result() for run in runs]
        scores = [fmean(point["avg"] for point in curve[-2 if name == "dapo" else 1 :]) for curve in curves]
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)
        return RATES[best := scores.index(max(scores))], curves[best]

    def _test(self, name, more, patched=False):
        rate, curve = self._tuned(name)
        own = (*self._settings("test"), *STRATEGIES[name], *self._length(name), f"train.lr={rate}")
        steps, evaluations = curve[-1]["step"], TASKS[self._task].evaluations
        if evaluations:
            return self._seeds((*own, f"eval.every={max(1, round(steps / evaluations))}", *more), SEEDS, patched)
        scored = tuple(round(steps / sqrt(2) ** power) for power in range(1, EARLIER_SCORES.get(name, 2) + 1))
        return self._seeds((*own, *more), SEEDS, patched, scored)

    def _seeds(self, settings, seeds=SEEDS, *more):
        recipe = "demo" if self._task in TASKS else self._task
        return [self._pool.submit(Run(self._folder, recipe, settings, seed, *more).record) for seed in seeds]

    def _show(self, runs):
        """The first is the baseline."""
        curves = {name: [run.result() for run in own] for name, own in runs.items()}
        baseline = [curve[-1] for curve in next(iter(curves.values()))]
        target, spent = (fmean(point[field] for point in baseline) for field in ("avg", "flops"))
        print(f"Before training: {next(iter(curves.values()))[0][0]}")
        print("| | GFLOPs | score | against the first | pass@k | tokens | to its score | saving | passes | pass@k |")
        for name, own in curves.items():
            gains = [curve[-1]["avg"] - other["avg"] for curve, other in zip(own, baseline, strict=True)]
            margin = stdtrit(len(gains) - 1, 0.975) * stdev(gains) / sqrt(len(gains))
            end, there = _mean_at(own, float("inf")), "never | | |"
            if reached := flops_to_reach([[(p["flops"], p["avg"]) for p in curve] for curve in own], target):
                at = _mean_at(own, reached)
                there = f"{reached / 1e9:,.0f} | {spent / reached:.2f} | {at['passes']:,.0f} | {at['pass_at_k']:.3f}"
            score = f"{end['avg']:.3f} | {fmean(gains):+.3f} ± {margin:.3f} | {end['pass_at_k']:.3f}"
            print(f"| {name} | {end['flops'] / 1e9:,.0f} | {score} | {end['tokens']:.1f} | {there} |", flush=True)
        print(f"The first took {fmean(point['passes'] for point in baseline):,.0f} passes.")


def _mean_at(curves, flops):
    latest = [[point for point in curve if point["flops"] <= flops][-1] for curve in curves]
    return {field: fmean(point[field] for point in latest) for field in latest[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "quickstart"])
    parts = ["strategies", "ablations", "objectives", "merge", "schedules", "confirm"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--folder", type=Path, default=Path("build/study"))
    names = [*STRATEGIES, *ABLATIONS]
    parser.add_argument("--only", nargs="+", default=names, choices=names, metavar="STRATEGY or ABLATION")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        study = Study(arguments.task, arguments.folder.absolute(), pool)
        for part in arguments.parts:
            getattr(study, part)(arguments.only)
