"""A real vLLM server as the judge."""

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast
from vllm_engines.servers import vllm_server

from sgpo_core.errors import InputError, SgpoError
from support.runs import all_steps, run
from support.tiny import save_model

KEY = "a-key-for-the-judge"


def save_judge(folder):
    """Its weights are random, so only the server's grammar makes it write a verdict."""
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([""], vocab_size=257, special_tokens=["<eos>"], show_progress=False)
    save_model(folder, vocab_size=257, eos_token_id=0, intermediate_size=128, max_position_embeddings=1024)
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<eos>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_judged_run(recipe, tmp_path, monkeypatch, isolated):
    options = ("--api-key", KEY, "--served-model-name", "judge")
    compact = ("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}')
    with vllm_server(save_judge(tmp_path / "judge"), tmp_path / "log", *options, *compact) as (url, _):
        judge = f"url='{url}/v1', model='judge', rubric='{{question}} {{completion}}', scale=4, reasons=false"
        overrides = [f"reward.judge={{{judge}, options={{temperature=1.0}}}}", "reward.verifier=judge"]
        overrides += ["data.limit=8", "eval.limit=2", "plan.strategy=grpo", "resources.sampler=torch"]
        with pytest.raises(InputError, match="refused"):
            run(recipe, tmp_path / "store", *overrides)
        monkeypatch.setenv("JUDGE_KEY", KEY)
        overrides += ["reward.judge.key_variable=JUDGE_KEY"]
        [step] = all_steps(run(recipe, tmp_path / "store", *overrides)).to_dicts()
        with pytest.raises(SgpoError, match="cut off"):
            run(recipe, tmp_path / "store", *overrides, "reward.judge.options.max_tokens=3")
    assert 0 < step["accuracy"] < 1 and step["mixed_groups"] > 0 and step["grading_failures"] == 0
