"""Merging a tuned model with its origin."""

import json
from pathlib import Path

import pytest
import torch

from sgpo_core.errors import InputError
from sgpo_core.stages.merge import largest_passing
from support.plain import plain_model
from support.runs import made, run, sgpo_json
from support.tiny import save_model


def merge(recipe, store, *overrides):
    return run(recipe, store, "eval.samples=2", *overrides, command="merge")


def assert_on_the_line(merged, untuned, tuned, alpha):
    own, start, end = (plain_model(folder).state_dict() for folder in (merged, untuned, tuned))
    torch.testing.assert_close(own, {name: start[name] + alpha * (end[name] - start[name]) for name in start})
    assert not torch.equal(start["model.norm.weight"], end["model.norm.weight"])


@pytest.mark.parametrize(("edge", "found"), [(-1, 0), (0.001, 0), (0.3, 19 / 64), (0.999, 63 / 64), (1, 1)])
def test_bisection_ends_on_a_value_that_passed(edge, found):
    assert largest_passing(lambda alpha: alpha <= edge) == found


def test_the_command_extrapolates_a_runs_training(recipe, finished, prefect_api):
    result = sgpo_json("merge", recipe, "--alpha", 2, "--store", finished, env=prefect_api)
    assert_on_the_line(result["model"], recipe.with_name("model"), run(recipe, finished)["model"], 2)
    assert [score["policy"] for score in result["scores"]] == ["untuned", "tuned", "merged"]
    assert made(result) == {"merge", "evaluate-merged-test-samples", "evaluate-merged-test"}


def test_the_search_keeps_the_answers_that_tuning_took_away(recipe, finished, tmp_path):
    """The tiny model's trace is a digit, and it is tuned to begin with a plus."""
    rows = (json.dumps({"prompt": f"?{n}", "completion": "+"}) for n in range(101, 400, 11))
    (pairs := tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    tuning = [short := "train.max_steps=1", f"sft.after={pairs}", "sft.lr=3e-3", "sft.epochs=20"]
    own = [*tuning, r"merge.trace='^\d'", "merge.max_tokens=1"]
    result = merge(recipe, finished, *own)
    alpha, shares = result["merge"]["alpha"], {row["alpha"]: row["trace_share"] for row in result["merge"]["tried"]}
    assert 0 < alpha < 1 and shares[1] < 0.1 and shares[alpha] >= 0.9 > shares[alpha + 1 / 64]
    assert_on_the_line(result["model"], *(run(recipe, finished, *each)["model"] for each in ([short], tuning)), alpha)
    assert not made(merge(recipe, finished, *own))
    for change in ("merge.trace='^[0-9]'", "merge.trace_share=0.5", "merge.max_tokens=2"):
        assert "merge" in made(merge(recipe, finished, *own, change))


def test_a_model_that_was_tuned_elsewhere_needs_no_training(recipe, finished, tmp_path):
    tuned = run(recipe, finished)["model"]
    result = merge(recipe, tmp_path / "store", f"merge.tuned={tuned}", "merge.alpha=0.25", "data.eval=[]")
    assert made(result) == {"problems-train", "merge"} and Path(result["model"], "tokenizer.json").is_file()
    assert_on_the_line(result["model"], recipe.with_name("model"), tuned, 0.25)


def test_what_cannot_be_merged_is_named(recipe, finished, tmp_path):
    with pytest.raises(InputError, match=r"Even before tuning, merge\.trace is found in only 0% .* One begins '\d"):
        merge(recipe, finished)
    with pytest.raises(InputError, match=r"differ in model\.layers\.2"):
        merge(recipe, finished, f"merge.tuned={save_model(tmp_path / 'deep', num_hidden_layers=3)}", "merge.alpha=1")
    with pytest.raises(InputError, match=r"merge\.trace: this is no regular expression"):
        merge(recipe, finished, "merge.trace=(")
