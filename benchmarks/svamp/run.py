"""The recipe `svamp` beside a control that is paid only for finishing with a number.

    python benchmarks/svamp/run.py SVAMP.json STORE

It takes about an hour, and the same command goes on after an interruption.
"""

import sys
from pathlib import Path

from sgpo.flows.terminal import TerminalEvents
from sgpo_core.config.load import load_settings
from sgpo_core.evaluation.gain import gain
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_grades, read_score
from sgpo_core.store.store import Store

# Under the control's verifier nearly every problem would be profiled as trivial, so it trains on all of them.
CONTROL = [
    f"reward.verifier={Path(__file__).with_name('control.py')}:has_a_number",
    "plan.strategy=grpo",
    "plan.group_size=4",
]


def finished_run(store, overrides):
    pipeline = Pipeline(load_settings("svamp", overrides), store, TerminalEvents())
    with pipeline.workspace.opened("run"):
        pipeline.everything()
    return pipeline


def with_interval(value, interval):
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


if __name__ == "__main__":
    data, store = f"data.train={sys.argv[1]}", Store(Path(sys.argv[2]))
    run = finished_run(store, [data])
    steps = run.phases[-1].facts["last_step"]
    control = finished_run(store, [data, *CONTROL, f"train.max_steps={steps}"])
    # The control's stored samples, under the real verifier.
    judge = Pipeline(run.settings, store, TerminalEvents())
    with judge.workspace.opened("evaluate"):
        judge.score("control", steps, control.final())
    evaluations = {each.stage.policy: each for each in (*run.evaluations, *judge.evaluations)}
    print(f"{steps} steps; rollouts:", [sum(phase.cost.rollouts for phase in each.phases) for each in (run, control)])
    for policy, evaluation in evaluations.items():
        score = read_score(evaluation)
        rest = ", ".join(f"{name} {score[name]:.3f}" for name in ("majority", "cut_off", "avg_finished"))
        print(f"{policy}: avg {with_interval(score['avg'], score['interval'])}, {rest}, pass@k {score['pass_at']}")
    for later, earlier in (("final", "control"), ("final", "base"), ("control", "base")):
        parts = gain(read_grades(evaluations[earlier]), read_grades(evaluations[later]))
        shown = (f"{name} {with_interval(*parts[name].values())}" for name in ("total", "format", "skill"))
        print(f"{later} - {earlier}:", ", ".join(shown))
