"""No setting holds a secret."""

import pytest

from sgpo_core.commands.arguments import Launch
from sgpo_core.config.judge import JudgeSettings
from sgpo_core.config.load import builtin_recipes, holds_secret, load_settings, settings_from, with_overrides
from sgpo_core.config.reward import RewardSettings
from sgpo_core.config.secrets import without_secrets
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError


@pytest.mark.parametrize(
    ("override", "route"),
    [
        ("reward.judge.options.api_key=hush", "key_variable"),
        ("reward.judge.options={extra_headers={X-Own='hush'}}", "key_variable"),
        ("reward.judge.options={litellm={accessToken='hush'}}", "key_variable"),
        ("reward.judge.options={'api_key': 'hush'}", "key_variable"),
        (f"reward.judge.options.user=sk-{'hush1' * 5}", "key_variable"),
        ("reward.judge.options.api_keys=['hush']", "key_variable"),
        ("reward.judge.options.extra_body.api_key_2=hush", "key_variable"),
        ("reward.judge.options.jwt=hush", "key_variable"),
        ("reward.judge.options.pwd=hush", "key_variable"),
        ("reward.judge.options.user=Bearer hush-hush", "key_variable"),
        (f"reward.judge.options.any=['{'hush1' * 5}']", "key_variable"),
        ("reward.judge.key_variable=AKIAHUSH123456789012", "key_variable"),
        ("reward.sandbox.command=docker run -e API_KEY=hush image python", "leave it out"),
        ("reward.sandbox.command=docker run --env=MY_TOKEN='hush' image python", "leave it out"),
        ("reward.code.run=./main --password hush", "leave it out"),
        ("reward.judge.api_key=hush", "key_variable"),
        ("reward.judge.key_variable=hush", "key_variable"),
        ("reward.judge.url=http://me:hush@localhost/v1", "key_variable"),
        ("reward.judge.url=http://localhost/v1?code=hush", "key_variable"),
        ("data.train=[{path='a', reward.judge.options.key='hush'}]", "key_variable"),
        ("resources.server=http://me:a/hush@localhost:8000", "VLLM_API_KEY"),
        ("resources.vllm.hf_token=hush", "HF_TOKEN"),
        ("model=https://hush@localhost/a", "HF_TOKEN"),
        ("data.eval=['https://me:a/hush@localhost/a']", "HF_TOKEN"),
        ("data.train=https://localhost/a.jsonl?v=1&X-Amz-Signature=hush", "HF_TOKEN"),
    ],
)
def test_a_secret_is_refused_unrepeated_and_can_be_removed(override, route):
    with pytest.raises(InputError, match=route) as error:
        load_settings(None, [override])
    assert "hush" not in str(error.value).lower() and holds_secret(override)
    assert "hush" not in settings_from(without_secrets(with_overrides({}, [override]))).model_dump_json().lower()


@pytest.mark.parametrize(
    "override",
    [
        "reward.judge.options={max_tokens=9, prompt_cache_key='a', stop_token_ids=[1], add_eos_token=true}",
        "reward.judge.options.response_format.json_schema.schema.properties.key={type='string'}",
        "reward.judge.key_variable=JUDGE_KEY",
        "reward.judge.key_variable=OPENROUTER_GPT4O_API_KEY_2",
        f"reward.sandbox.command=docker run -i --network=none -e TZ=UTC image@sha256:{'a1' * 32} python",
        "reward.judge.rubric=The key: {gold}. {completion}",
        "prompt.system=Write to http://localhost:8000/@me or me@localhost",
        "data.where.password=weak",
        "model=owner/task-specific-model-of-2026-and-later@main",
    ],
)
def test_other_settings_are_no_secrets(override):
    values = load_settings(None, [override]).model_dump(mode="json")
    assert not holds_secret(override) and without_secrets(values) == values


def test_the_built_in_recipes_hold_none():
    for values in (load_settings(name).model_dump(mode="json") for name in builtin_recipes()):
        assert without_secrets(values) == values


def test_any_text_and_settings_made_in_python_are_checked():
    assert holds_secret("https://me:hush@localhost/model") and not holds_secret("my run")
    with pytest.raises(InputError, match="key_variable"):
        Settings(reward=RewardSettings(judge=JudgeSettings(options={"api_key": "hush"})))


@pytest.mark.parametrize(
    "given", [{"model": "https://me:hush@localhost/m"}, {"sweeps": ["resources.vllm.hf_token=hush"]}]
)
def test_no_flow_starts_with_a_secret_among_its_parameters(given):
    with pytest.raises(InputError, match="Prefect would save") as error:
        Launch("evaluate", given)
    assert "hush" not in str(error.value)
