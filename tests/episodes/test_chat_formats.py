"""Published chat templates, as TRL carries them: their calls are read, and their results are written."""

import json
import runpy
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sgpo_core.episodes.chat_format import Call, ChatFormat
from sgpo_core.episodes.tools import checked, schema_of
from sgpo_core.errors import InputError

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
REPORTED = Path(__file__).parents[3] / "shared/data/reported"
QUESTION = [{"role": "user", "content": "Run it."}]
ARGUMENTS = {"code": 'def f():\n    return {"a": "b"}', "times": 3}
END = "<|im_end|>"
STOPS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano"], END),
    **{"llama3_1": "<|eot_id|>", "glm4moe": "<|observation|>", "glm4_7": "<|observation|>", "gptoss": "<|call|>"},
    **{"gemma4": "<|tool_response>", "mistral_medium_3_5": "</s>"},
}


def run(code: str, times: int):
    """Runs code.

    Args:
        code: What to run
        times: How often
    """


TOOLS = [schema_of("run", run)]


def chat_for(name, stop):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = name and (TEMPLATES / f"{name}.jinja").read_text()
    own = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=stop, bos_token="<s>", chat_template=template)
    return ChatFormat(own, TOOLS, {}, [own.eos_token_id])


@pytest.mark.parametrize(("name", "stop"), STOPS.items())
def test_a_call_is_read_and_its_result_is_written_as_the_template_does(name, stop):
    chat = chat_for(name, stop)
    call = {"type": "function", "id": "call00000", "function": {"name": "run", "arguments": ARGUMENTS}}
    result = {"role": "tool", "name": "run", "tool_call_id": "call00000", "content": 'a "b"\nc'}
    whole = chat.tokenizer.decode(
        chat.prompt([*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
    )
    observation = chat.tokenizer.decode(chat.results([("run", result["content"])], turn_has_ended=True))
    assert whole.endswith(stop + observation)
    assert chat.tokenizer.decode(chat.results([("run", result["content"])], turn_has_ended=False)) == stop + observation
    [read] = chat.calls_in(whole.partition("Run it.")[2].removesuffix(stop + observation))
    assert (read.name, checked(run, read.arguments).arguments) == ("run", ARGUMENTS)
    assert chat.calls_in("The answer is {7}.") == []


def save(text: str, folder: str | None = "inbox", days: int | None = 7, tags: list[str] | None = None):
    """Saves a note."""


@pytest.mark.parametrize(("name", "stop"), STOPS.items())
def test_arguments_come_back_as_the_template_was_given_them(name, stop):
    chat = chat_for(name, stop)
    for arguments in (
        {"text": "None", "folder": None, "days": None, "tags": None},
        {"text": "strip </think> from logs", "tags": ["a", "b"]},
        {"text": "<think></think>", "folder": "</think>", "days": 2},
    ):
        call = {"type": "function", "id": "call00000", "function": {"name": "run", "arguments": arguments}}
        result = {"role": "tool", "name": "run", "tool_call_id": "call00000", "content": "saved"}
        whole = chat.tokenizer.decode(
            chat.prompt([*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
        )
        turn = whole.partition("Run it.")[2].removesuffix(
            chat.tokenizer.decode(chat.results([("run", "saved")], False))
        )
        [read] = chat.calls_in(turn)
        assert checked(save, read.arguments).arguments == arguments
        assert chat.message(turn, [read])["tool_calls"][0]["function"]["arguments"]["text"] == arguments["text"]


@pytest.mark.skipif(not REPORTED.exists(), reason="needs ../shared/data")
def test_the_reported_calls_arrive_with_their_arguments():
    chat, notes = chat_for("qwen3_coder", END), runpy.run_path(REPORTED / "notes.py")["Notes"]()
    for source in tomllib.loads((REPORTED / "calls.toml").read_text())["data"]["eval"]:
        notes.reset(**json.loads((REPORTED / source["path"]).read_text()))
        [call] = chat.calls_in(source["prompt"]["prefill"])
        notes.save(**checked(notes.save, call.arguments).arguments)
        assert notes.seen == [notes.wanted]


def test_the_word_none_stays_text_in_json_and_a_call_within_thinking_is_none():
    chat, call = chat_for("qwen3", END), '<tool_call>{"name": "run", "arguments": %s}</tool_call>'
    [read] = chat.calls_in(call % '{"text": "a", "folder": "None"}')
    assert checked(save, read.arguments).arguments["folder"] == "None"
    assert chat.calls_in(f"{call % '{}'}</think>No need.") == []
    assert len(chat.calls_in(call % '{"text": "</think>"}' + call % "{}")) == 2


@pytest.mark.parametrize(
    ("name", "stop"), [("smollm2", END), ("gemma3", "<end_of_turn>"), ("phi3", "<|end|>"), (None, END)]
)
def test_a_template_without_tools_gets_them_in_plain_messages(name, stop):
    chat = chat_for(name, stop)
    assert "How often" in chat.tokenizer.decode(chat.prompt(QUESTION))
    assert chat.calls_in('<tool_call>{"name": "run", "arguments": {}}</tool_call>') == [Call("run", {})]
    observation = chat.tokenizer.decode(chat.results([("run", "7")], turn_has_ended=True))
    assert "<tool_response>7</tool_response>" in observation and not observation.startswith(stop)


def test_a_format_that_cannot_be_used_is_refused():
    with pytest.raises(InputError, match="response_template"):
        chat_for("lfm2_2_5", END)
    with pytest.raises(InputError, match=r"Add it to sampling\.stop"):
        chat_for("qwen3", "<|endoftext|>")
