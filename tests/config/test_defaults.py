"""Defaults that follow the data and the verifier."""

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings


@pytest.mark.parametrize("recipe", [None, "demo", "quickstart", "empty.toml", "extending.toml"])
def test_ones_own_data_gets_neither_the_demos_benchmark_nor_its_limits(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.toml").write_text("")
    (tmp_path / "extending.toml").write_text('extends = "demo"')
    settings = load_settings(recipe, ["data.train=mine.jsonl"])
    assert (settings.data.eval, settings.data.limit, settings.sampling.max_tokens) == (("holdout:0.1",), None, 1024)
    given = load_settings(recipe, ["data.train=mine.jsonl", "data.eval=[]", "data.limit=256", "sampling.max_tokens=16"])
    assert (given.data.eval, given.data.limit, given.sampling.max_tokens) == ((), 256, 16)


def test_no_recipe_is_the_demo_only_on_built_in_data_and_other_recipes_keep_their_limits():
    assert load_settings(None, ["seed=1"]) == load_settings("demo", ["seed=1"])
    assert load_settings(None, ["data.train=mine.jsonl"]).prompt == Settings().prompt
    assert load_settings("long-32b", ["data.train=mine.jsonl"]).sampling.max_tokens == 31744


def test_a_generated_task_is_scored_on_more_of_its_own():
    assert load_settings("demo").data.eval == ("builtin:arithmetic-test",)
    assert load_settings("quickstart").data.eval == ("builtin:extremes-test",)
    [source] = load_settings(None, ["data.train=gym:chain_sum", "data.gym={size=9, seed=1, max_terms=2}"]).data.eval
    assert (source.path, source.gym) == ("gym:chain_sum", {"max_terms": 2})


@pytest.mark.parametrize(
    ("overrides", "verifier", "request_"),
    [
        ([], "math", "boxed"),
        (["reward.verifier=mine.py:f"], "mine.py:f", None),
        (
            ["reward={verifier='judge', judge={url='http://localhost', model='m', rubric='{completion}'}}"],
            "judge",
            None,
        ),
        (["reward.verifier=mine.py:f", f"prompt.template={Settings().prompt.template}"], "mine.py:f", "boxed"),
        (["environment.factory=mine.py:Game"], "math", None),
        (["environment.factory=mine.py:Game", "reward.verifier=math"], "math", "boxed"),
        (["reward.verifier=code"], "code", "Python code"),
        (["data.train=gym:chain_sum"], "gym", "<answer>"),
        (["data.train=gym:chain_sum", "reward.verifier=math"], "math", "boxed"),
        (["data.train=[{path='gym:chain_sum', reward.verifier='math'}]"], "math", "boxed"),
    ],
)
def test_the_prompt_follows_the_verifier_and_a_choice_survives_saving(overrides, verifier, request_):
    loaded = load_settings(None, ["data.train=mine.jsonl", *overrides])
    for settings in (loaded, Settings.model_validate_json(loaded.model_dump_json()), load_settings(loaded, ["seed=1"])):
        for source in (*settings.data.train_sources(), *settings.data.eval_sources()):
            template = settings.prompt_for(source).template
            assert settings.verifier_for(source).verifier == verifier
            assert request_ in template if request_ else template == "{problem}"
