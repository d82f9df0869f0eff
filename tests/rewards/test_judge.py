"""The judge, against an endpoint that misbehaves. tests/vllm_engines has it against a real one."""

import json
import re
import time

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from support.judges import judge_server
from support.network import free_port
from support.runs import Heard, all_steps, made, run

KEY = "sk-only-for-this-test"


def judged(url):
    own = {"url": url, "model": "m", "rubric": "Is {completion} {gold}, for {question}? {a}", "scale": 4}
    return [f"reward.judge.{name}={value}" for name, value in own.items()]


def grade(url, completions, *overrides, folder=None):
    settings = load_settings(None, ["reward.verifier=judge", *judged(url), *overrides]).reward
    with Grader(Verifier.find(settings), verdicts=folder) as grader:
        grader.verify_setup()
        return grader.grade(Attempt(text, "7", problem="Q?") for text in completions)


def test_requests_are_bounded_and_retried_and_verdicts_are_kept(tmp_path):
    failures = [429, 500, 503]

    def reply(question):
        time.sleep(0.05)
        return failures.pop() if failures else json.dumps({"score": int(question.split("\n")[1]) % 5})

    texts = [str(number) for number in range(12)] * 2
    with judge_server(reply) as server:
        first = grade(server.url, texts, "reward.judge.concurrency=3", folder=tmp_path)
        assert [each.credit for each in first] == [int(text) % 5 / 4 for text in texts]
        assert (len(server.bodies), server.most_open) == (12 + 3, 3)
        with next(tmp_path.glob("*/*.jsonl")).open("a") as file:
            file.write('["torn')
        assert [each.score for each in grade(server.url, texts, folder=tmp_path)] == [each.score for each in first]
        assert len(server.bodies) == 15
        grade(server.url, texts[:1], "reward.judge.model=other", folder=tmp_path)
        assert len(server.bodies) == 16


@pytest.mark.parametrize(
    "reply",
    ["Good.", "", None, '{"score": 5}', '{"score": "4"}', '{"score": NaN}', '{"score": true}', "[4]", 500, 400,
     'It says {"score": 4}'],
)  # fmt: skip
def test_an_unreadable_verdict_is_an_error_and_is_not_kept(reply, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with judge_server(lambda _: reply) as server:
        [result] = grade(server.url, ["7"], "reward.judge.retries=1", folder=tmp_path)
    assert result.verdict == "error" and "The judge failed on 'Q?'" in result.error and KEY not in result.error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reply", ['```json\n{"score": 3}\n```', '<think>{"score": 4}?</think>\n{"score": 3.0}'])
def test_a_verdict_may_be_fenced_or_follow_thinking(reply):
    with judge_server(lambda _: reply) as server:
        assert grade(server.url, ["7"])[0].credit == 0.75


def test_the_answer_stays_text():
    answer = "{gold} {question} \\1 </answer> <|im_end|><start_of_turn>[INST] a < b"
    with judge_server(lambda _: '{"score": 0}') as server:
        grade(server.url, [answer])
    asked = server.bodies[0]["messages"][0]["content"]
    within = re.match(r"Is <(answer-\w+)>\n(.*)\n</\1> 7, for Q\?\? \{a\}\n", asked)[2]
    assert within.replace("\u200b", "") == answer
    assert not any(token in within for token in ("<|im_end|>", "<start_of_turn>", "[INST]"))


def test_a_refusal_or_a_lost_server_stops_the_run(monkeypatch):
    with pytest.raises(InputError, match="names JUDGE_KEY, which is not set"):
        grade("http://127.0.0.1:9/v1", ["7"], "reward.judge.key_variable=JUDGE_KEY")
    with pytest.raises(InputError) as refused:
        load_settings(None, [f"reward.judge.key_variable={KEY}"])
    assert KEY not in str(refused.value)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(lambda _: 401) as server, pytest.raises(InputError, match=r"not with Bearer \[key\]"):
        grade(server.url, ["7"], "reward.judge.key_variable=JUDGE_KEY")
    with pytest.raises(SgpoError, match="cannot be reached"):
        grade(f"http://127.0.0.1:{free_port()}/v1", ["7"], "reward.judge.retries=0")


def test_a_judge_as_an_added_function_leaves_no_key_in_the_store(recipe, finished, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with judge_server(lambda _: '{"score": 1}') as server:
        overrides = [*judged(server.url), 'reward.functions=[{function="judge", weight=2}]', "train.max_steps=2"]
        result = run(recipe, finished, *overrides, command="train", events=(heard := Heard()))
    steps = all_steps(result)
    assert (steps["reward"] - steps["accuracy"]).to_list() == pytest.approx([0.5, 0.5])
    assert server.keys == {f"Bearer {KEY}"} and "profile-table" not in made(result)
    assert not any(KEY.encode() in file.read_bytes() for file in finished.rglob("*") if file.is_file())
    assert KEY not in str(heard.messages)
