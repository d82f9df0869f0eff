"""Agents, MCP servers and OpenEnv, with real clients and servers on loopback."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.tools import Bare, typed
from sgpo_core.errors import InputError
from sgpo_core.rl.trajectory import group_of
from support.episodes import playing
from support.network import free_port
from support.runs import wait_until
from support.said import TOKENIZER, Says, call, play, told

CLIENTS, CHECKOUT = Path(__file__).with_name("clients"), Path(__file__).parents[2]
BARE, MCP = CLIENTS / "bare.py", f"{sys.executable} {CLIENTS / 'mcp_server.py'}"


def python_of(package):
    if not (python := CHECKOUT / f".venv-{package}/bin/python").exists():
        pytest.skip(f"`make test` installs {package} in an environment of its own")
    return python


@contextmanager
def serving(python, script):
    def is_up():
        assert server.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([python, CLIENTS / script, str(port := free_port())]) as server:
        try:
            wait_until(is_up, script)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def contexts(trajectory):
    """Each sequence's whole text, and the part of it that is trained on."""
    group = group_of([trajectory])
    return [
        (
            TOKENIZER.decode([*prompt, *own.tokens]),
            TOKENIZER.decode([t for t, m in zip(own.tokens, own.mask, strict=True) if m]),
        )
        for prompt, own in group.rollouts[0].contexts(group.prompt)
    ]


@pytest.mark.parametrize("client", ["with_openai", "with_framework"])
def test_an_agents_calls_that_continue_one_another_are_one_sequence(client, isolated):
    calls = call("look", text="?3") + call("look", text="?7")
    trajectory, _ = play(calls, "7", agent=f"{CLIENTS / client}.py:looks")
    assert trajectory.episode.outcome is None and trajectory.right and trajectory.episode.tool_calls == 2
    whole = f"[look]<user>?7<eos><assistant>{calls}<eos><tool>3<eos><tool>7<eos><assistant>7<eos>"
    assert contexts(trajectory) == [(whole, f"{calls}<eos>7<eos>")]
    assert [own["role"] for own in trajectory.episode.messages] == ["assistant", "tool", "tool", "assistant"]


def test_a_rewritten_context_starts_a_sequence_and_its_copy_of_a_turn_is_not_trained_on():
    """The template drops earlier thinking."""
    first = f"<think>hm</think>{call('look', text='?7')}"
    [(_, thought), (whole, answer)] = contexts(play(first, "7", agent=f"{CLIENTS}/with_openai.py:looks")[0])
    assert (thought, answer) == (f"{first}<eos>", "7<eos>") and "hm" not in whole and '"look"' in whole


def test_parallel_calls_have_their_own_limits():
    trajectory, says = play(*["abc!d"] * 3, agent=f"{CLIENTS}/with_openai.py:limits_its_calls")
    assert json.loads(trajectory.text) == [["ab", "length"], ["abc", "length"], ["ab", "stop"]]
    assert len(set(says.seeds)) == len(contexts(trajectory)) == 3


def test_a_misbehaving_agent_is_an_error_of_its_episode_and_leaves_no_process(tmp_path):
    faults = [
        ("raises", {}, "ZeroDivisionError"),
        ("dies", {}, "its process ended"),
        ("hangs", {}, "silent for environment.tool_timeout_seconds"),
        ("forgets", {}, "must return its answer as text"),
        ("never calls", {}, "never called the model"),
        ("sends too much", {}, "may have 4 MiB"),
        ("asks", {"route": "responses"}, "not /v1/responses"),
        ("asks", {"temperature": 0}, "temperature=0 would bias"),
        ("asks", {"top_p": 0.9}, "top_p=0.9 would bias"),
        ("asks", {"tool_choice": "required"}, "tool_choice='required' would bias"),
        ("asks", {"response_format": {"type": "json_object"}}, "response_format="),
        ("asks", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("asks", {"max_tokens": 0}, "max_tokens"),
    ]
    fine = [
        ("asks", {"temperature": 1, "top_k": -1, "seed": 5}, 0.0),
        ("never stops", {}, None),
        ("retries for ever", {}, None),
    ]
    cases = {json.dumps([how, own, str(tmp_path / str(n))]): why for n, (how, own, why) in enumerate(faults + fine)}
    own = {"agent": f"{BARE}:misbehaves", "tool_timeout_seconds": 8, "max_turns": 3, "context": 4000}
    for trajectory in playing(Says(*"7" * 99), TOKENIZER, cases, **own):
        outcome, expected = trajectory.episode.outcome, cases.pop(trajectory.problem.id)
        assert expected in outcome.message if isinstance(expected, str) else outcome == expected
        assert trajectory.finished == (expected == 0.0)
        *processes, base_url, _ = json.loads(Path(json.loads(trajectory.problem.id)[2]).read_text())
        assert not any(map(psutil.pid_exists, processes)) and base_url.startswith("http://127.0.0.1:")
    assert not cases and not [own for own in psutil.Process().children(True) if "agent_host" in str(own.cmdline())]


def test_an_answer_that_fills_its_callers_own_limit_is_whole():
    assert play("77", agent=f"{BARE}:asks_for_one_token")[0].finished
    assert not play("77", agent=f"{BARE}:answers", max_tokens=1)[0].finished


def test_an_agent_that_gives_up_on_a_busy_sampler_earns_no_reward_of_0(tmp_path):
    class Busy(Says):
        def submit(self, requests, decoding):
            wait_until((tmp_path / "gave up").exists, "the agent to give up")
            return super().submit(requests, decoding)

    [played] = playing(Busy("7"), TOKENIZER, [str(tmp_path / "gave up")], agent=f"{BARE}:is_impatient")
    assert "did not wait" in played.episode.outcome.message


def test_each_agent_draws_its_own_random_numbers(tmp_path):
    source = "import numpy.random\nfrom bare import answers\n\ndef draws(*own):\n"
    (tmp_path / "bare.py").write_text(BARE.read_text())
    (tmp_path / "own.py").write_text(f"{source}    return answers(*own) + str(numpy.random.random())\n")
    played = playing(Says(*"77"), TOKENIZER, ["?7"], samples=2, agent=f"{tmp_path / 'own.py'}:draws")
    assert len({each.text for each in played}) == 2


def test_an_mcp_server_is_known_by_its_scripts_or_its_address_and_not_by_its_state(tmp_path, monkeypatch):
    def servers():
        named = ("./own.py", "python -m own --db own.db", f"node own.py {'x' * 300}", "http://127.0.0.1:9/a")
        return EnvironmentSpec.find(EnvironmentSettings(mcp=named), VerifierSettings()).servers

    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text("1")
    first = servers()
    Path("own.db").write_text("1")
    assert servers() == first and first[-1] == ["http://127.0.0.1:9/a"]
    Path("own.py").write_text("2")
    assert [old == new for old, new in zip(first, servers(), strict=True)] == [False, False, False, True]


def test_a_key_dies_with_its_episode(tmp_path):
    own = {"agent": f"{BARE}:uses_its_last_key", "max_agents": 1}
    played = playing(Says(*"777"), TOKENIZER, [str(tmp_path / "key")], samples=2, **own)
    assert [each.text for each in played] == ["200", "401"]


def test_an_agent_that_cannot_be_called_is_refused():
    with pytest.raises(InputError, match=r"cannot load lacking\(base_url, api_key, row\)"):
        play(agent=f"{BARE}:lacking")


def test_an_environment_of_verifiers_in_a_python_of_its_own(isolated, tmp_path, monkeypatch):
    python_of("verifiers")
    monkeypatch.setenv("HOME", str(tmp_path))
    played = playing(Says(*"77"), TOKENIZER, ["?7", "?8"], agent=f"{BARE}:runs_verifiers", tool_timeout_seconds=300)
    assert {each.problem.id: (each.episode.outcome, each.length) for each in played} == {"?7": (1, 2), "?8": (0, 2)}


def test_an_mcp_server_that_a_command_starts_answers_and_is_ended():
    trajectory, says = play(call("look", text="pid") + call("look", text="") + call("look"), "7", mcp=MCP)
    process, empty, lacking = told(trajectory)
    assert says.prompts[0].startswith("[look]") and not psutil.pid_exists(int(process))
    assert "there is no digit" in empty and "text" in lacking and len(trajectory.episode.tool_errors) == 2
    assert "the MCP server failed" in play(call("look", text="leave"), "7", mcp=MCP)[0].episode.outcome.message
    with pytest.raises(InputError, match="gave no tools"):
        play(mcp=f"{sys.executable} -c pass")


def test_an_mcp_server_at_an_address():
    with serving(sys.executable, "mcp_server.py") as url:
        assert told(play(call("look", text="?7"), "7", mcp=f"{url}/mcp")[0]) == ["7"]


def test_arguments_without_quotes_get_the_types_of_their_schema():
    kinds = {"word": {"type": "string"}, "maybe": {"anyOf": [{"type": "string"}]}, "count": {"type": "integer"}}
    written = {"word": Bare("1"), "maybe": Bare("2"), "count": Bare("3"), "more": Bare("['a', None]")}
    schema = {"function": {"parameters": {"properties": kinds}}}
    assert typed(written, schema) == {"word": "1", "maybe": "2", "count": 3, "more": ["a", None]}


def test_episodes_queue_for_an_openenv_server(isolated):
    with serving(python_of("openenv"), "openenv_server.py") as url:
        says = Says(*["seven", "3", "7"] * 3)
        played = list(playing(says, TOKENIZER, ["?7"], samples=3, factory=url))
    assert [(each.episode.outcome, each.episode.turns) for each in played] == [(1, 3)] * 3
    assert "Guess.<eos><assistant>seven<eos><user>Error: Input should be a valid integer" in says.prompts[1]
    assert says.prompts[2].endswith("<assistant>3<eos><user>higher<eos><assistant>")
    with pytest.raises(InputError, match="gave no schema"):
        play(factory=url)
