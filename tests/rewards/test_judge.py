"""The judge, against an endpoint that misbehaves. tests/vllm_engines has it against a real one."""

import json
import re
import time

import pytest

from sgpo_core.config.judge import JudgeSettings
from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Attempt, Origin
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.judge import key_variable
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.store.verdicts import damaged_lines
from support.judges import judge_server
from support.network import free_port
from support.runs import Heard, all_steps, made, run, wait_until

KEY, NAMED = "sk-only-for-this-test", "reward.judge.key_variable=JUDGE_KEY"


def judged(url):
    own = {"url": url, "model": "m", "rubric": "Is {completion} {gold}, for {question}? {a}", "scale": 4}
    return [f"reward.judge.{name}={value}" for name, value in own.items()]


def grade(url, completions, *overrides, folder=None, origin=Origin()):  # noqa: B008
    settings = load_settings(None, ["reward.verifier=judge", *judged(url), *overrides]).reward
    with Grader(Verifier.find(settings), verdicts=folder) as grader:
        grader.verify_setup()
        return grader.grade(Attempt(text, "7", problem="Q?", origin=origin) for text in completions)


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
        [file] = tmp_path.glob("*/*.jsonl")
        assert damaged_lines(file) == 0
        damage = [b"\xff\0", b"7", b'["a", "b"]', b'["a", 9.0]', b"[" * 10**5, b'{"a": 1, "b": 2}']
        file.write_bytes(b"\n".join([*damage, file.read_bytes()]) + b'["torn')
        assert damaged_lines(file) == 7
        assert [each.score for each in grade(server.url, texts, folder=tmp_path)] == [each.score for each in first]
        assert len(server.bodies) == 15
        grade(server.url, texts[:1], "reward.judge.model=other", folder=tmp_path)
        assert len(server.bodies) == 16


@pytest.mark.parametrize(
    "reply",
    ["Good.", "", None, '{"score": 5}', '{"score": "4"}', '{"score": NaN}', '{"score": true}', "[4]", 500, 400, 429,
     'It says {"score": 4}'],
)  # fmt: skip
def test_an_unreadable_verdict_is_an_error_and_is_not_kept(reply, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(lambda _: reply) as server:
        [result] = grade(server.url, ["7"], "reward.judge.retries=1", NAMED, folder=tmp_path)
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
    with pytest.raises(InputError, match="from JUDGE_KEY, which is not set"):
        grade(f"http://127.0.0.1:{free_port()}/v1", ["7"], NAMED)
    with pytest.raises(InputError) as refused:
        load_settings(None, [f"reward.judge.key_variable={KEY}"])
    assert KEY not in str(refused.value)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(lambda _: 401) as server, pytest.raises(InputError, match=r"not with Bearer \[key\]"):
        grade(server.url, ["7"], "reward.judge.key_variable=JUDGE_KEY")
    with pytest.raises(SgpoError, match="cannot be reached"):
        grade(f"http://127.0.0.1:{free_port()}/v1", ["7"], "reward.judge.retries=0")


def trickle(_):
    while True:
        yield b" "
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (trickle, "timeout_seconds"),
        (lambda _: iter([b'{"choices": ' + b"[" * 10**5]), "nested too deeply"),
        (lambda _: "[" * 10**5, "no JSON object"),
        (lambda _: iter([b"<html>"]), "The judge failed"),
    ],
)
def test_an_endless_or_deeply_nested_reply_is_an_error_and_is_not_kept(reply, cause, tmp_path):
    limit = ["reward.judge.timeout_seconds=0.5"] * (reply is trickle)
    with judge_server(reply) as server:
        [result] = grade(server.url, ["7"], *limit, folder=tmp_path)
    assert result.verdict == "error" and cause in result.error and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("reply", "most"), [(trickle, 6), (lambda _: 503, 6), (lambda _: "Good.", 67)])
def test_a_dead_judge_stops_the_run_after_a_few_requests(reply, most):
    overrides = ["reward.judge.retries=0", "reward.judge.concurrency=3"]
    overrides += ["reward.judge.timeout_seconds=0.3"] * (reply is trickle)
    with judge_server(reply) as server, pytest.raises(SgpoError, match="times in a row"):
        grade(server.url, map(str, range(200)), *overrides)
    assert len(server.bodies) <= most


def test_closing_does_not_wait_for_open_requests():
    with judge_server(trickle) as server:
        with Grader(
            Verifier.find(load_settings(None, ["reward.verifier=judge", *judged(server.url)]).reward)
        ) as grader:
            [score] = grader.scores([Attempt("7", "7")])
            wait_until(lambda: server.bodies, "the request")
        assert score.cancelled()


def test_openais_key_and_headers_go_only_to_openai(monkeypatch):
    own = {
        "OPENAI_API_KEY": KEY,
        "OPENAI_ORG_ID": KEY,
        "OPENAI_CUSTOM_HEADERS": f"api-key: {KEY}\nauthorization: {KEY}",
    }
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    with judge_server(lambda _: '{"score": 4}') as server:
        assert grade(server.url, ["7"])[0].credit == 1 and KEY not in str(server.headers)
        grade(server.url, ["7"], "reward.judge.key_variable=OPENAI_API_KEY")
        assert f"Bearer {KEY}" in server.keys
    monkeypatch.setenv("JUDGE_KEY", "another-key")
    with judge_server(lambda _: '{"score": 4}') as server:
        grade(server.url, ["7"], NAMED)
        assert "Bearer another-key" in server.keys and KEY not in str(server.headers)
    # These addresses are only parsed.
    theirs = ["https://api.openai.com/v1", "https://eu.api.openai.com/v1"]
    others = ["http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://example/api.openai.com"]
    assert [url for url in theirs + others if key_variable(JudgeSettings(url=url))] == theirs


@pytest.mark.parametrize("dummy", ["0", "4", "score"])
def test_a_dummy_key_changes_no_reply(monkeypatch, dummy):
    monkeypatch.setenv("JUDGE_KEY", dummy)
    with judge_server(lambda _: '{"score": 4.0}') as server:
        assert grade(server.url, ["7"], NAMED)[0].credit == 1


def test_the_judge_sees_no_thinking():
    with judge_server(lambda question: json.dumps({"score": 4 * ("seven" in question)})) as server:
        texts = ["<think>seven?</think>six", "<think>seven, but", "<think>six?</think>seven"]
        assert [each.credit for each in grade(server.url, texts)] == [0, 0, 1]
        assert len(server.bodies) == 2
        opened = grade(server.url, ["seven?", "six?</think>seven"], origin=Origin(opens_thinking=True))
        assert [each.credit for each in opened] == [0, 1]


def test_a_judge_as_an_added_function_leaves_no_key_in_the_store(recipe, finished, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(lambda _: '{"score": 1}') as server:
        overrides = [*judged(server.url), NAMED, 'reward.functions=[{function="judge", weight=2}]', "train.max_steps=2"]
        result = run(recipe, finished, *overrides, command="train", events=(heard := Heard()))
    steps = all_steps(result)
    assert (steps["reward"] - steps["accuracy"]).to_list() == pytest.approx([0.5, 0.5])
    assert server.keys == {f"Bearer {KEY}"} and "profile-table" not in made(result)
    assert not any(KEY.encode() in file.read_bytes() for file in finished.rglob("*") if file.is_file())
    assert KEY not in str(heard.messages)
