"""The recipe `svamp` beside a control that is paid only for finishing with a number.

    python benchmarks/svamp/run.py SVAMP.json STORE

It takes about an hour, and the same command goes on after an interruption.
"""

import sys
from pathlib import Path

from sgpo_core.commands.session import Session
from sgpo_core.commands.terminal import TerminalEvents
from sgpo_core.config.load import load_settings
from sgpo_core.evaluation.gain import gain
from sgpo_core.pipeline import scoring
from sgpo_core.pipeline.reading import read_benchmarks
from sgpo_core.pipeline.run import run as run_pipeline
from sgpo_core.store.migrations import open_store

# Under the control's verifier nearly every problem would be profiled as trivial, so it trains on all of them.
CONTROL = [
    f"reward.verifier={Path(__file__).with_name('control.py')}:has_a_number",
    "plan.strategy=grpo",
    "plan.group_size=4",
]


def finished_run(session, overrides):
    """Its results and its final weights."""
    with session.opened(load_settings("svamp", overrides), "run", trains=True) as (setup, cache):
        weights = run_pipeline(setup, cache)
        return session.results(setup, cache), weights


def with_interval(value, interval):
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


if __name__ == "__main__":
    data, session = f"data.train={sys.argv[1]}", Session(open_store(Path(sys.argv[2])), TerminalEvents())
    run, _ = finished_run(session, [data])
    steps = run.phases[-1].facts["last_step"]
    control, weights = finished_run(session, [data, *CONTROL, f"train.max_steps={steps}"])
    # The control's stored samples, under the real verifier.
    with session.opened(run.settings, "evaluate") as (setup, cache):
        scoring.score(setup, cache, read_benchmarks(setup, cache), weights, "control", steps)
        evaluations = {each.policy: each for each in (*run.evaluations, *session.results(setup, cache).evaluations)}
    print(f"{steps} steps; rollouts:", [sum(phase.cost.rollouts for phase in each.phases) for each in (run, control)])
    for policy, evaluation in evaluations.items():
        score = evaluation.score
        rest = ", ".join(f"{name} {score[name]:.3f}" for name in ("majority", "cut_off", "avg_finished"))
        print(f"{policy}: avg {with_interval(score['avg'], score['interval'])}, {rest}, pass@k {score['pass_at']}")
    for later, earlier in (("final", "control"), ("final", "base"), ("control", "base")):
        parts = gain(evaluations[earlier].grades, evaluations[later].grades)
        shown = (f"{name} {with_interval(*parts[name].values())}" for name in ("total", "format", "skill"))
        print(f"{later} - {earlier}:", ", ".join(shown))
