from pathlib import Path
from statistics import fmean

import pytest

from sgpo_core.commands.compare import Comparison
from sgpo_core.errors import InputError
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import load_variants
from sgpo_core.stages.cache import directly
from support.runs import Heard, made, session

SMALL = ["data.limit=40", "eval.limit=8", "eval.samples=4", "train.max_steps=2"]


def compare(recipe, store, strategies=None, sweeps=(), seeds=1, target=None, heard=None, overrides=()):
    heard, variants = heard or Heard(), load_variants(str(recipe), [*SMALL, *overrides], strategies, sweeps, seeds)
    with Comparison(session(store, heard), variants, target) as comparison:
        ran = [comparison.run(name, settings, heard, directly) for name, settings in comparison.schedule()]
        return comparison.finish(), ran


def test_runs_share_workers_a_profile_and_base_scores(recipe, tmp_path):
    heard = Heard()
    result, ran = compare(recipe, tmp_path, "sgpo,grpo:plan.group_size=2", seeds=2, heard=heard)
    assert [(run["strategy"], run["seed"]) for run in result["runs"]] == [
        (s, n) for s in ("sgpo", "grpo") for n in (0, 1)
    ]
    assert sum(message.startswith("Engines") for message in heard.messages) == 1
    for shared in ("profile-samples", "evaluate-base-test-samples"):
        assert [shared in made(run) for run in ran] == [True, False, False, False]

    # The second seed found its profile cached, and is charged for it all the same.
    second, profile = result["runs"][1], ran[2]["ledger"][0]
    assert (profile["rollouts"], profile["new"]["rollouts"]) == (320, 0)
    assert second["profiling"] == {"paper": profile["paper"], "executed": profile["executed"]}
    assert [point["step"] for point in second["curve"]] == [0, 1, 2]
    spent = [point["flops"]["executed"] for point in second["curve"]]
    assert 0 == spent[0] < profile["executed"] < spent[1] < spent[2] == second["flops"]["executed"]

    finals = [run["avg"] for run in result["runs"]]
    assert result["target"] == pytest.approx(fmean(finals[:2]))
    assert result["differences"][0]["difference"] == pytest.approx(fmean(finals[2:]) - fmean(finals[:2]))
    assert result["variants"][0]["to_target"] is not None
    assert "grpo plan.group_size=2" in Path(result["report"]).read_text()

    again, _ = compare(recipe, tmp_path, "sgpo,grpo:plan.group_size=2", seeds=2)
    assert (made(again), again["report"]) == (set(), result["report"])


def test_other_resources_really_run_and_a_missed_target_says_so(recipe, tmp_path):
    result, ran = compare(recipe, tmp_path, "grpo", ["resources.max_samples=16,256"], target=1.0)
    assert all("train-epoch1-g8" in made(run) for run in ran)
    assert [variant["to_target"] for variant in result["variants"]] == [None, None]
    assert comparison_tables(result)[-2].rows[0][1:] == ("never reached", "never reached", "-", "0 of 1")


def test_a_missing_file_in_the_last_variant_stops_the_first(recipe, tmp_path):
    with pytest.raises(InputError, match=r"missing\.jsonl"):
        compare(recipe, tmp_path, sweeps=[f"data.train={recipe.parent / 'train.jsonl'},{tmp_path / 'missing.jsonl'}"])
    assert not (tmp_path / "shard").exists()


def test_the_curve_is_charged_for_supervised_training(recipe, tmp_path):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("prompt,completion\n" + "".join(f"?{n},{n % 10}\n" for n in range(101, 200)))
    result, _ = compare(recipe, tmp_path / "store", f"grpo,grpo:sft.before={pairs},grpo:sft.after={pairs}")
    assert [run["curve"][0]["flops"]["executed"] > 0 for run in result["runs"]] == [False, True, False]
    assert [run["curve"][-1]["flops"] for run in result["runs"]] == [run["flops"] for run in result["runs"]]
