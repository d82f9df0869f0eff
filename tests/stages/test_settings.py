import re
from pathlib import Path

import pytest

from sgpo_core.config.load import builtin_recipes, load_settings, setting_fields
from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines import hardware
from sgpo_core.errors import InputError
from sgpo_core.estimate.published import MODELS


def test_overrides_are_toml_values_or_bare_strings():
    settings = load_settings(
        "demo", ["plan.alpha=0.25", "model=2026", 'data.eval=["a", "b"]', "prompt.system=Say: x = 1", "data.limit=none"]
    )
    assert (settings.plan.alpha, settings.model, settings.data.eval) == (0.25, "2026", ("a", "b"))
    assert (settings.prompt.system, settings.data.limit, settings.train.lr) == ("Say: x = 1", None, 2e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("plan.alhpa=1", "Unknown setting plan.alhpa. Did you mean plan.alpha?"),
        ("trian.lr=1", "Did you mean train.lr?"),
        ("alpha=1", "Did you mean plan.alpha?"),
        ("plan.alpha=2", "plan.alpha = 2: Input should be less than or equal to 1"),
        ("train.lr=nan", "train.lr"),
        ("train.lr=fast", "train.lr = 'fast'"),
        ("plan.strategy=best", "'sgpo'"),
        ("resources.gpus=-1", "resources.gpus"),
        ("plan", "KEY=VALUE"),
        ("train.gae_lambda=0.5", 'only applies to train.objective="ppo"'),
        ("plan={strategy='grpo', group_size=1}", "nothing is learned"),
        ("plan={strategy='online', group_size=1}", "nothing is learned"),
        ("reward.length_weight=1", "or being wrong would pay"),
        ("reward.length_by_ease=true", "needs reward.length_weight"),
        ("reward.model_weight=2", "needs reward.model"),
        ("reward.verifier_weight=0", "nothing to earn"),
        ("reward.overlong_tokens=17", "cannot be more than sampling.max_tokens"),
        ("resources.server=localhost:8000", "must be a URL"),
        ("resources.server=http://127.0.0.1/?key=secret", "VLLM_API_KEY"),
        ("resources={server='http://127.0.0.1', samplers=1}", "does not apply with resources.server"),
        ("resources.vllm.hf_token=abc", "HF_TOKEN"),
        ("data.train=https://me:secret@localhost/a", "token or a password"),
    ],
)
def test_bad_settings_name_their_cause(override, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        load_settings("demo", [override])
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file_extends_another(tmp_path, encoding):
    (tmp_path / "mine.toml").write_text('extends = "demo"\r\n[train]\r\nlr = 1e-4\r\n', encoding)
    settings = load_settings(str(tmp_path / "mine.toml"))
    assert (settings.train.lr, settings.train.batch_prompts) == (1e-4, 8)


@pytest.mark.parametrize(("text", "message"), [("lr = ", "as TOML"), ('extends = "mine.toml"', "extends itself")])
def test_a_bad_recipe_file(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize("name", builtin_recipes())
def test_built_in_recipes_fit_their_models_positions(name):
    settings = load_settings(name)
    assert (
        settings.sampling.max_tokens + (settings.data.max_prompt_tokens or 1024)
        <= MODELS[settings.model]["max_position_embeddings"]
    )
    assert (
        name in ("demo", "quickstart", "svamp", "mbpp")
        or "\\boxed{}" in f"{settings.prompt.system}{settings.prompt.template}"
    )


def test_the_docs_list_every_setting_as_it_is():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    page = page[page.index("## General") :]
    documented = dict(re.findall(r"^\| `([a-z_.]+)` \| .*? \| (.*) \|$", page, re.MULTILINE))
    assert documented == {key: field.description for key, field in setting_fields()}


@pytest.mark.parametrize(
    ("installed", "devices", "resources", "expected"),
    [
        (True, 0, {}, "torch sampler and torch learner on CPU, in float32"),
        (False, 1, {}, "torch sampler and torch learner on GPU 0, in bfloat16"),
        (True, 1, {}, "vLLM sampler and torch learner on GPU 0, in bfloat16"),
        (True, 8, {"gpus": [2, 5]}, "vLLM sampler and DeepSpeed ZeRO-2 learner on GPU 2, 5, 2 ranks, in bfloat16"),
        (True, 8, {"gpus": 0}, "torch sampler and torch learner on CPU, in float32"),
        (True, 2, {"gpus": 8}, "2 CUDA devices are visible"),
        (True, 4, {"samplers": 3}, "vLLM sampler and torch learner on GPU 0, 1, 2, 3, 4 ranks of which 3 only sample"),
        (True, 2, {"samplers": 2}, "leaves none of the 2 devices for the learner"),
        (False, 0, {"server": "http://127.0.0.1:1"}, "a vLLM server and torch learner on CPU"),
        (True, 3, {"tensor_parallel": 2}, "must divide the 3 ranks"),
    ],
)
def test_engines_are_chosen_from_the_hardware(installed, devices, resources, expected):
    try:
        outcome = str(hardware.choose_layout(ResourceSettings(**resources), devices, has_mps=False, has_vllm=installed))
    except InputError as error:
        outcome = str(error)
    assert expected in outcome


def test_the_default_group_size_follows_the_strategy():
    given = (["plan.strategy=grpo"], [], ["plan.group_size=8"])
    assert [load_settings(load_settings("quickstart"), own).plan.group_size for own in given] == [8, 4, 8]
