"""What a strategy is expected to sample and train on, and how long its answers are expected to be."""

import polars as pl
import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.evidence import Evidence, Measurement, Stored, expected_answers
from sgpo_core.estimate.published import MODELS
from sgpo_core.estimate.workload import Models, build_workload

MODEL = Models(read_architecture(MODELS["Qwen/Qwen2.5-Math-7B"]))


def workload(*overrides, rate=0.25, problems=6400):
    """Of problems that all have this pass rate."""
    settings = load_settings(Settings(), overrides)
    table = pl.DataFrame({"problem_id": list(map(str, range(problems)))})
    table = table.with_columns(successes=round(rate * 10**6), samples=10**6, prompt_tokens=10)
    return build_workload(settings, MODEL, Evidence(table, expected_answers(settings, Stored([]))))


def rollouts(phase):
    return phase.steps * phase.rounds * phase.sampled.rollouts


def test_only_mixed_groups_are_trained_on():
    [phase] = workload("plan.strategy=grpo", "plan.group_size=4").phases
    assert (phase.steps, phase.sampled.rollouts) == (100, pytest.approx(256))
    assert phase.trained.rollouts == pytest.approx(256 * (1 - 0.25**4 - 0.75**4), rel=0.03)


def test_dapo_samples_until_its_batch_is_full():
    [phase] = workload("plan.strategy=dapo", "plan.group_size=2").phases
    # 37.5% of the groups are mixed, so a step needs 2.67 batches.
    assert (phase.rounds, phase.trained.prompts) == pytest.approx((3, 64), rel=0.07)
    assert rollouts(phase) == pytest.approx(2 * 6400)


def test_online_profiles_an_eighth_and_trains_on_one_answer_and_later_on_two():
    found = workload("plan.strategy=online", "plan.epochs=3")
    assert [batch.rollouts for batch in found.profiles] == [6400 // 8 * 8]
    assert [rollouts(phase) for phase in found.phases] == pytest.approx([4 * 6400] * 3)
    assert [phase.trained.group for phase in found.phases] == [1, 2, 2]


def test_frugal_needs_no_profile_and_imitates_one_answer():
    found = workload("plan.strategy=frugal")
    assert not found.profiles and [phase.trained.group for phase in found.phases] == [1]


def test_greso_remembers_which_problems_to_skip():
    first, second = workload("plan.strategy=greso", "plan.epochs=2", rate=0).phases
    assert rollouts(second) == pytest.approx(rollouts(first) / 2, rel=0.05)
    assert len(workload("plan.strategy=greso", "plan.epochs=20", rate=0, problems=1).phases) < 20


@pytest.mark.parametrize(("limit", "steps"), [(5, [5]), (90, [90]), (130, [100, 30])])
def test_a_step_limit_cuts_the_plan_short(limit, steps):
    phases = workload("plan.strategy=grpo", "plan.epochs=2", f"train.max_steps={limit}").phases
    assert [(phase.steps, round(rollouts(phase))) for phase in phases] == [(count, count * 512) for count in steps]


def test_stored_lengths_of_the_same_problems_come_first():
    def expected(*measurements, limit=1024):
        answers = expected_answers(
            load_settings(Settings(), [f"sampling.max_tokens={limit}"]), Stored(list(measurements))
        )
        return round(answers.lengths.mean), answers.source, answers.is_certain

    alike, other = load_settings(Settings(), []), load_settings(Settings(), ["data.train=other.jsonl"])
    held_out, profile = Measurement("evaluations", alike, 100, True), Measurement("profile", alike, 200, False)
    assert expected() == (512, "a guess: half of sampling.max_tokens", False)
    assert expected(held_out) == (100, "from a stored run's evaluations of other problems", False)
    assert expected(Measurement("profile", other, 50, False), profile) == (200, "from a stored run's profile", True)
    all_cut_off = profile._replace(mean=1024)
    assert expected(all_cut_off, limit=4096) == (2560, "from a stored run's profile, with a limit of 1,024", False)
