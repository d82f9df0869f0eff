"""How much signal each strategy's choice of problems finds in a real run's pass rates.

`python benchmarks/selection.py pass_rates_1.5b.json` takes `data/acc_step_500.json` of the repository
ypwang61/One-Shot-RLVR, which has the pass rate of 8 rollouts at each visit of each problem. The first visit is the
profile, and each draw of a problem gets its next recorded visit. It prints the mean p(1 - p) over two epochs.
"""

import json
import sys
from itertools import chain, repeat
from pathlib import Path
from random import Random
from statistics import fmean

import polars as pl

from sgpo_core.config.plan import PlanSettings
from sgpo_core.curriculum.plan import make_plan, with_pass_rates
from sgpo_core.training.groups import Completion, Group

RECORDED, BATCH_PROMPTS, SEEDS = 8, 64, range(5)


def replay(trace, strategy, whole_profile, seed):
    settings, rng = PlanSettings(strategy=strategy, epochs=2), Random(seed)
    table = pl.DataFrame({"problem_id": list(trace), "successes": [own[0] for own in trace.values()]})
    table = table.with_columns(samples=RECORDED)
    profile = table if whole_profile else table.sample(settings.method.profiled(len(table)), seed=seed)
    plan = with_pass_rates(make_plan(table, settings, seed), profile, settings.threshold).rows
    visits, signal, state = {name: chain(own[1:], repeat(own[-1])) for name, own in trace.items()}, [], {}
    for rows in plan.partition_by("epoch"):
        arguments = settings.model_dump(include={*settings.method.arguments})
        source = settings.method.source_class.of(rows.to_dict(as_series=False), BATCH_PROMPTS, **arguments, **state)
        while draws := source.next():
            groups = []
            for draw in draws:
                right = next(visits[draw.problem_id])
                # The unbiased estimate from 8 rollouts.
                signal += [right * (RECORDED - right) / (RECORDED * (RECORDED - 1))] * draw.size
                verdicts = rng.sample([True, False], draw.size, counts=[right, RECORDED - right])
                answers = [Completion((index,), ()) for index in draw.indices]
                groups.append(Group(draw.problem_id, (), answers, [*map(float, verdicts)], verdicts))
            source.observe(groups)
        state = source.state | {"position": 0}
    return fmean(signal)


def main(file):
    rates = json.loads(Path(file).read_bytes())
    trace = {name: [round(rate * RECORDED) for rate in own] for name, own in rates.items()}
    print("| strategy | profiled | mean p(1 - p) |")
    for strategy, whole in (("grpo", True), ("sgpo", True), ("online", True), ("online", False)):
        signal = fmean(replay(trace, strategy, whole, seed) for seed in SEEDS)
        print(f"| {strategy} | {'all' if whole else 'an eighth'} | {signal:.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
