"""The study: `python benchmarks/study/run.py TASK [VARIANT...]`, by the protocol in README.md."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from math import sqrt
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev

from catalogue import TASKS
from runs import Run
from scipy.special import stdtrit


def same_weight(self, problem_id):
    return 1.0


STRATEGIES = {
    "online": ("plan.strategy=online",),
    "dapo": ("plan.strategy=dapo",),
    "grpo": ("plan.strategy=grpo",),
    "rft": ("plan.strategy=grpo", "train.objective=rft"),
    "frugal": ("plan.strategy=frugal",),
    "sgpo": ("plan.strategy=sgpo",),
    "knapsack": ("plan.strategy=knapsack",),
    "greso": ("plan.strategy=greso",),
}
_TAUGHT = "teacher.model=TEACHER"
TAUGHT = {
    "teacher": (_TAUGHT,),
    "teacher-and-online": (_TAUGHT, "plan.strategy=online"),
    "teacher-where-unsolved": (_TAUGHT, "teacher.problems=unsolved"),
}
"""All have the rate of the first, which is tuned for the task's saving with a teacher."""
STRATEGIES |= TAUGHT
_ONLINE = "sgpo_core.rl.strategies.online.Online"
ABLATIONS = {
    "no-table": ((), (f"{_ONLINE}._weight", same_weight)),
    "no-wrong-answers": ((), (f"{_ONLINE}._imitates", True)),
    "no-imitation": ((), (f"{_ONLINE}._imitates", False)),
    "no-growth": ((), ("sgpo_core.rl.strategies.online._MOST_GROWTH", 1)),
    "no-cooling": (("plan.cooling=1",), ()),
    "stale": (("train.max_staleness=8", "resources.samplers=0"), ()),
}
"""Of `online`, at its rate: further settings, and a patch."""
WHOLE_BUDGET = ("dapo", "rft")
"""These are tuned for it."""
TUNING_SEED = 100


class Study:
    def __init__(self, name, folder, pool):
        self._name, self._task, self._folder, self._pool = name, TASKS[name], folder / name, pool
        self._task.prepare(self._folder)

    def measure(self, variant, savings):
        """Its rate, and for each saving the seeds' scores at that many times fewer FLOPs than DAPO's."""
        strategy = "online" if variant in ABLATIONS else variant
        more, patched = ABLATIONS.get(variant, ((), ()))
        if strategy in TAUGHT:
            rate = self._tuned("teacher", self._task.taught_saving)
        else:
            rate = self._tuned(strategy, 1 if strategy in WHOLE_BUDGET else self._task.saving)
        overrides = (*STRATEGIES[strategy], *more, f"train.lr={rate}")
        budgets = {saving: self._task.budget / saving for saving in savings}
        runs = [self._start("test", overrides, seed, budgets.values(), patched) for seed in self._task.seeds]
        return rate, {saving: [run.result()[budget] for run in runs] for saving, budget in budgets.items()}

    def _tuned(self, strategy, saving):
        rates, budget = self._task.rates, self._task.budget / saving
        if len(rates) == 1:
            return rates[0]
        tried = ((*STRATEGIES[strategy], f"train.lr={rate}") for rate in rates)
        runs = [self._start("validation", overrides, TUNING_SEED, [budget]) for overrides in tried]
        scores = {rate: run.result()[budget]["avg"] for rate, run in zip(rates, runs, strict=True)}
        print(f"Tuning {strategy}:", ", ".join(f"{score:.3f} at {rate:g}" for rate, score in scores.items()))
        return max(scores, key=scores.get)

    def _start(self, split, overrides, seed, budgets, patched=()):
        return self._pool.submit(Run(self._name, self._folder, split, overrides, seed, patched).scores, [*budgets])


def show(measured):
    [baseline] = measured["dapo"][1].values()
    print("Before training: avg@8 {avg:.3f}, pass@8 {pass:.3f}".format_map(baseline[0]["base"]))
    print("| | rate | GFLOPs | avg@8 | against DAPO | pass@8 | against DAPO | passes | profile's GFLOPs | solved |")
    for variant, (rate, by_saving) in measured.items():
        for seeds in by_saving.values():
            flops, passes, profile = (fmean(own[field] for own in seeds) for field in ("flops", "passes", "profile"))
            scores = " | ".join(_compared(seeds, baseline, field) for field in ("avg", "pass"))
            solved = f"{fmean(own['solved'][0] for own in seeds):.0f} of {seeds[0]['solved'][1]}"
            rest = f"{passes:,.0f} | {profile / 1e9:,.0f} | {solved}"
            print(f"| {variant} | {rate:g} | {flops / 1e9:,.0f} | {scores} | {rest} |")


def _compared(seeds, baseline, field):
    gains = [own[field] - other[field] for own, other in zip(seeds, baseline, strict=True)]
    margin = stdtrit(len(gains) - 1, 0.975) * stdev(gains) / sqrt(len(gains))
    return f"{fmean(own[field] for own in seeds):.3f} | {fmean(gains):+.3f} ± {margin:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("variants", nargs="*", metavar="VARIANT[@SAVING,...]", help=", ".join(STRATEGIES | ABLATIONS))
    parser.add_argument("--folder", type=Path, default=Path("build/study"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    named = (own.partition("@") for own in ("dapo@1", *arguments.variants))
    task = TASKS[arguments.task]
    savings = {
        variant: [*map(float, given.split(","))]
        if given
        else [task.taught_saving if variant in TAUGHT else task.saving]
        for variant, _, given in named
    }
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool, ThreadPoolExecutor(len(savings)) as waiting:
        study = Study(arguments.task, arguments.folder.absolute(), pool)
        if savings.keys() & TAUGHT:
            task.prepare_teacher(arguments.folder.absolute() / arguments.task)
        show(dict(zip(savings, waiting.map(study.measure, savings, savings.values()), strict=True)))


if __name__ == "__main__":
    main()
