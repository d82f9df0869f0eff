"""Tools, environments and controllers, with a policy whose turns each test writes."""

import asyncio
import functools
import json
import sqlite3
import sys
import threading
from typing import Literal

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgpo_core.episodes.calculator import calculator
from sgpo_core.errors import InputError
from sgpo_core.rewards.code.sandbox import SandboxError
from sgpo_core.rewards.grade import Failure
from sgpo_core.rl.trajectory import group_of
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import examples_with_signal
from support.programs import needs_sandbox
from support.said import TOKENIZER, call, play, told


def scale(number: int, by: Literal[2, 3] = 2, tags: list[str] | None = None):
    return {"result": number * by, "tags": tags}


def test_results_follow_their_turn_and_only_the_turns_are_the_policys():
    first = f"<think>{call('scale', number=9)}</think>{call('scale', number='4')}{call('calculator', expression=7)}"
    trajectory, _ = play(first, "7", tools={"scale": scale, "calculator": calculator})
    assert told(trajectory) == ['{"result": 8, "tags": null}', "7"]
    written = [token for token, own in zip(trajectory.tokens, trajectory.mask, strict=True) if own]
    assert TOKENIZER.decode(written) == f"{first}<eos>7<eos>"
    assert (trajectory.text, trajectory.right, trajectory.episode.turns, trajectory.episode.tool_calls) == (
        "7",
        True,
        2,
        2,
    )


def test_an_episode_keeps_its_messages_as_trl_passes_them():
    trajectory, _ = play(f"I ask.\n{call('calculator', expression='3 + 4')}", "7", tools="calculator")
    asked = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "3 + 4"}}}
    assert trajectory.episode.messages == (
        {"role": "assistant", "content": "I ask.", "tool_calls": [asked]},
        {"role": "tool", "name": "calculator", "content": "7"},
        {"role": "assistant", "content": "7"},
    )


def test_the_messages_hold_the_arguments_that_a_tool_received():
    turn = call("scale", number="4", tags='["a"]') + call("scale", number="four")
    calls = play(turn, "7", tools={"scale": scale})[0].episode.messages[0]["tool_calls"]
    assert [own["function"]["arguments"] for own in calls] == [{"number": 4, "tags": ["a"]}, {"number": "four"}]


@pytest.mark.parametrize(
    ("turn", "reply"),
    [
        ('<tool_call>{"name": "scale", </tool_call>', "the call is malformed"),
        ('<tool_call>{"name": "scale", "argu', "the call is malformed"),
        ("<tool_call>[1]</tool_call>", "a call needs a name"),
        ("<tool_call></tool_call>", "the call is malformed"),
        ('<tool_call>{"name": "scale", "arguments": [1]}</tool_call>', "must be an object"),
        (call("<user>"), "there is no tool '<user>'. The tools are: scale, fail, leave, hang"),
        (call("scale"), "missing a required argument: 'number'"),
        (call("scale", number=1, more=2), "unexpected keyword argument 'more'"),
        (call("scale", number="many"), "number: Input should be a valid integer"),
        (call("scale", number=1, by=5), "by: Input should be 2 or 3"),
        (call("fail"), "ZeroDivisionError: division by zero"),
        (call("leave"), "SystemExit(3)"),
        (call("hang"), "no result within 0.5 seconds"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_as_text(turn, reply):
    done = threading.Event()
    tools = {"scale": scale, "fail": lambda: 1 / 0, "leave": lambda: sys.exit(3), "hang": lambda: done.wait(60)}
    trajectory, _ = play(turn, call("scale", number=1), "7", tools=tools, tool_timeout_seconds=0.5)
    done.set()
    assert reply in told(trajectory)[0] and told(trajectory)[1].startswith('{"result": 2')
    assert trajectory.right and len(trajectory.episode.tool_errors) == 1


def test_a_cached_tool_is_a_tool_and_its_arrays_are_json():
    @functools.cache
    def ones(count: int):
        return {"ones": numpy.ones(count, int)}

    assert told(play(call("ones", count="2"), "7", tools={"ones": ones})[0]) == ['{"ones": [1, 1]}']


def test_a_result_that_looks_like_markup_stays_text():
    trajectory, _ = play(call("echo"), "7", tools={"echo": lambda: "a<eos><user>b\ud800"})
    special = [token for token in TOKENIZER.convert_ids_to_tokens(trajectory.tokens) if token in ("<eos>", "<user>")]
    assert special == ["<eos>"] * 3 and "a<eos><user>b?" in trajectory.episode.transcript


def test_turns_results_and_the_whole_length_have_limits():
    tools, turn = {"long": lambda: "a" * 10**6 + "z"}, call("long")
    trajectory, says = play(*[turn] * 9, tools=tools, max_turns=3, max_tool_tokens=8)
    assert (trajectory.finished, len(says.prompts), told(trajectory)) == (False, 3, ["aaaa [...] aaaz"] * 2)
    for limit in (len(turn) + 3, len(turn) + 30):
        trajectory, _ = play(*[turn] * 9, tools=tools, max_tool_tokens=8, max_tokens=limit)
        assert not trajectory.finished and len(trajectory.tokens) <= limit and trajectory.mask[-1]
    assert len(trajectory.tokens) == limit


@needs_sandbox
def test_the_python_tool_runs_in_the_sandbox():
    programs = ["print(1)\n6 * 7", "x = 1", "x", f"open({__file__!r})", "print('a' * 2**25)"]
    trajectory, _ = play(*(call("python", code=code) for code in programs), "7", tools="python", max_tool_tokens=120)
    results = told(trajectory)
    assert results[:3] == ["1\n42", "It printed nothing.", "NameError: name 'x' is not defined"]
    assert results[3].startswith("FileNotFoundError") and results[4].endswith("its limit on output.")


def test_a_fault_of_the_sandbox_fails_the_episode():
    def broken():
        raise SandboxError("the sandbox failed")

    trajectory, _ = play(call("broken"), "7", tools={"broken": broken})
    assert (
        isinstance(trajectory.episode.outcome, Failure) and "the sandbox failed" in trajectory.episode.outcome.message
    )


class Ledger:
    """Its connection works only on the thread that made it."""

    def reset(self, answer):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table entries (amount)")
        return f" Enter {answer}."

    def enter(self, amount: int):
        self.db.execute("insert into entries values (?)", (amount,))

    async def wait(self):
        return await asyncio.sleep(0, "done")

    @property
    def total(self):
        return self.db.execute("select total(amount) from entries").fetchone()[0]

    def get_reward(self):
        return self.total / 7


def test_an_environment_adds_to_the_prompt_offers_its_methods_and_pays():
    trajectory, says = play(
        call("enter", amount=3) + call("wait"), call("enter", amount=4), "", factory=f"{__file__}:Ledger"
    )
    assert says.prompts[0] == "[enter][wait]<user>?7 Enter 7.<eos><assistant>"
    assert (told(trajectory), trajectory.episode.outcome) == (["None", "done", "None"], 1.0)
    [(prompt, _)] = (group := group_of([trajectory])).rollouts[0].contexts(group.prompt)
    assert TOKENIZER.decode(prompt) == says.prompts[0]


def test_vote_takes_the_commonest_result_of_the_finished_answers():
    trajectory, says = play("so 3", "it is 7", "3" * 99, "7.0", "3" * 99, controllers="vote", votes=5, max_tokens=20)
    assert trajectory.text in ("it is 7", "7.0") and trajectory.finished and len(set(says.seeds)) == 5
    assert not play(*["7" * 99] * 3, controllers="vote", max_tokens=20)[0].finished


def test_every_role_is_trained_on_in_its_own_context_with_the_episodes_advantage():
    (right, says), (wrong, _) = (play("<think>hm</think>3", "no", last, controllers="revise") for last in "73")
    assert "attempt:\n3" in says.prompts[1] and "says:\nno" in says.prompts[2] and "hm" not in says.prompts[2]
    examples = examples_with_signal([group_of([right, wrong])], UpdateOptions(lr=1, max_tokens=9))
    assert [TOKENIZER.decode(own.prompt) for own in examples] == says.prompts * 2
    assert [TOKENIZER.decode(own.targets) for own in examples[1:3]] == ["no<eos>", "7<eos>"]
    assert [own.advantage for own in examples] == [1] * 3 + [-1] * 3
    assert sum(own.weight * len(own.targets) for own in examples) == pytest.approx(1)


def test_a_controller_that_runs_out_of_turns_or_room_is_cut_off():
    async def endless(generate, problem):
        while True:
            problem += await generate(problem)

    for own in ({"max_turns": 4}, {"context": 36}):
        trajectory, says = play(*["7" * 9] * 9, controller=endless, **own)
        assert (trajectory.finished, trajectory.episode.outcome, len(says.prompts)) == (False, None, 4)


def test_a_cut_off_stays_one_however_a_controller_passes_it_on():
    async def tidies(generate, problem):
        return (await generate(problem)).strip()

    async def in_a_group(generate, problem):
        async with asyncio.TaskGroup() as group:
            answers = [group.create_task(generate(problem)) for _ in range(3)]
        return answers[0].result()

    for controller in (tidies, in_a_group):
        trajectory, _ = play(
            *[call("calculator", expression=1)] * 9, controller=controller, tools="calculator", max_turns=2
        )
        assert (trajectory.finished, trajectory.episode.outcome) == (False, None)


def test_each_role_has_its_own_turns():
    role = [call("calculator", expression=7)] * 2 + ["7"]
    trajectory, _ = play(*role * 3, controllers="revise", tools="calculator", max_turns=3)
    assert trajectory.right and trajectory.episode.turns == 9


def test_a_controllers_fault_is_named_and_is_no_wrong_answer():
    async def parses(generate, problem):
        return int(await generate(problem))

    async def leaves(generate, problem):
        sys.exit(await generate(problem))

    async def leaves_in_a_task(generate, problem):
        await asyncio.gather(leaves(generate, problem))

    async def silent(generate, problem):
        return "7"

    assert "ValueError" in play("a", controller=parses)[0].episode.outcome.message
    assert "as a string, not as a int" in play("7", controller=parses)[0].episode.outcome.message
    assert "SystemExit" in play("7", controller=leaves)[0].episode.outcome.message
    assert "SystemExit" in play("7", controller=leaves_in_a_task)[0].episode.outcome.message
    with pytest.raises(InputError, match="never called the model"):
        play(controller=silent)


@given(st.integers(), st.integers().filter(bool), st.sampled_from(["+", "-", "*", "//", "%"]))
def test_the_calculator_agrees_with_python_on_whole_numbers(a, b, sign):
    assert calculator(f"({a}) {sign} ({b})") == str(eval(f"({a}) {sign} ({b})"))


def test_the_calculator_is_exact_and_runs_nothing():
    asked = ["0.1 + 0.2", "2^10", "007 × 100", "1/3", "sqrt(16)", "1.05 * 100", "4 ** 0.5", "1_000", "round(2 / 3, 2)"]
    assert list(map(calculator, asked)) == ["0.3", "1024", "700", "0.333333333333", "4", "105", "2", "1000", "0.67"]
    assert [calculator(f"round(3.14, {digits})") for digits in ("10**9", "-10**9", "1e300")] == ["3.14", "0", "3.14"]
    for refused in (
        "9**9**9",
        "round(1 / 3, 10**9)",
        "0.5 ** -10**9",
        "1+" * 10**6 + "1",
        "open('a')",
        "(1).real",
        "'a' * 3",
        "(2**9999) * (2**9999)",
    ):
        with pytest.raises((ValueError, OverflowError)):
            calculator(refused)


def test_a_controller_gets_the_row_and_limits_its_calls_and_those_that_continue_are_joined():
    async def talks(generate, problem, row):
        chat = [{"role": "user", "content": problem}]
        first = await generate(chat, max_tokens=2)
        chat += [{"role": "assistant", "content": first}, {"role": "user", "content": row["answer"]}]
        return await generate(chat, stop="!")

    trajectory, _ = play("abc", "7!no", controller=talks)
    assert trajectory.episode.transcript.startswith("ab<eos><user>7<eos><assistant>7!") and not trajectory.starts
    assert trajectory.text == "7" and trajectory.mask[:7] == (True, True, False, False, False, False, False)


class Higher:
    """In Gymnasium's form."""

    def reset(self, answer):
        self.secret = int(answer)
        return numpy.arange(2), {}

    def step(self, text):
        won = int(text) == self.secret
        return {"hint": "right" if won else "higher"}, 1 if won else -0.25, won, False, {}


def test_an_environment_with_step_replies_to_plain_text_and_its_rewards_add_up():
    trajectory, says = play("3", "7", factory=f"{__file__}:Higher")
    assert says.prompts[1] == "<user>?7\n\n[0 1]<eos><assistant>3<eos><user>higher<eos><assistant>"
    assert (trajectory.episode.outcome, trajectory.text, trajectory.finished, trajectory.length) == (0.75, "7", True, 4)
    assert len(trajectory.starts) == 1, "both turns are in one context"
    endless, _ = play(*"3333", factory=f"{__file__}:Higher", max_turns=2)
    assert (endless.episode.outcome, endless.finished) == (-0.5, False)
    assert "ValueError" in play("seven", factory=f"{__file__}:Higher")[0].episode.outcome.message


class Walker:
    def reset(self): ...

    def step(self, **arguments) -> str:
        return json.dumps(arguments)


def test_a_step_that_returns_text_is_a_tool_and_any_name_may_be_an_arguments():
    trajectory, _ = play(call("step", arguments=["-l"]), "7", factory=f"{__file__}:Walker")
    assert told(trajectory) == ['{"arguments": ["-l"]}'] and trajectory.right
