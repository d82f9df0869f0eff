"""Templates, answer instructions, token ids, and what `sgpo data` shows of them."""

import io
import json

import pytest
from rich.console import Console

from sgpo_core.commands.data import inspect, shown
from sgpo_core.commands.terminal import print_all
from sgpo_core.config.data import DataSettings
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, messages_for, with_prompts

Q = "What is 6 * 7?"
CHAT = "<s> {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
WORDS = ["?", "<s>", "</s>", "system", "user", "assistant", "brief", "one", "two"]


def tokenizer(chat_template=None, adds="<s> $A </s>"):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@pytest.mark.parametrize(
    ("chat_template", "adds", "prompt", "tokens"),
    [
        (CHAT, "<s> $A", {"template": "{problem} two", "system": "brief"}, "<s> system brief user one two assistant"),
        (None, "<s> $A </s>", {"template": "{problem}", "system": "brief"}, "<s> brief one"),
        (None, "<s> $A", {"template": "<s> {problem}"}, "<s> one"),
        (None, "$A", {"template": "{problem}"}, "one"),
    ],
)
def test_token_ids_have_at_most_one_bos(chat_template, adds, prompt, tokens, save, load):
    found = load(save([{"problem": "one", "answer": 1}]))
    problems = with_prompts(found, tokenizer(chat_template, adds), PromptSettings(**prompt), 99).problems
    assert " ".join(WORDS[index] for index in problems["prompt_ids"][0]) == tokens


def test_long_prompts_are_dropped(save, load):
    found = load(save([{"problem": "one " * count, "answer": 1} for count in (2, 3, 1)]))
    found = with_prompts(found, tokenizer(), PromptSettings(template="{problem}"), 3)
    assert found.problems["prompt"].to_list() == ["one one", "one"]
    assert found.dropped.select("row", "reason").rows() == [(2, "prompt too long")]
    with pytest.raises(InputError, match="limit of 1 tokens; the shortest has 2"):
        with_prompts(found, tokenizer(), PromptSettings(template="{problem}"), 1)


def test_a_chat_template_s_refusal_is_explained(save, load):
    strict = tokenizer("{{ raise_exception('System role not supported') }}")
    with pytest.raises(InputError, match="System role not supported"):
        with_prompts(load(save([{"problem": "one", "answer": 1}])), strict, PromptSettings(system="brief"), 99)


def test_braces_are_plain_text():
    prompt = PromptSettings(template="\\frac{a}{b} {0} {problem}")
    assert messages_for("{problem} {x}", None, prompt)[0]["content"] == "\\frac{a}{b} {0} {problem} {x}"


@pytest.mark.parametrize(
    "wrapper",
    [
        "Solve the following math problem step by step. The last line of your response should be of the form "
        'Answer: $Answer (without quotes).\n\n{}\n\nRemember to put your answer on its own line after "Answer:".',
        '{} Let\'s think step by step and output the final answer after "####".',
        "{}\nPlease reason step by step, and put your final answer within \\boxed{}.",
        "Return your final response within \\boxed{}. {}",
        "{} Give the answer in <answer> </answer> tags.",
        '{} End your reply with "The answer is N".',
        "{} Your final answer must be in \\boxed{}.",
        "{}\n请逐步推理，并将最终答案放在\\boxed{}中。",
    ],
)
def test_a_problem_s_own_instruction_is_kept_alone_or_stripped(wrapper, save, pairs):
    wrapped = wrapper.replace("{}", Q, 1) if wrapper.startswith("{}") else Q.join(wrapper.rsplit("{}", 1))
    assert messages_for(wrapped, None, PromptSettings()) == [{"role": "user", "content": wrapped}]
    assert pairs(save([{"problem": wrapped, "answer": 42}]), strip=True) == [(Q, "42")]


@pytest.mark.parametrize(
    "problem",
    [
        "Find x. Express your answer as a common fraction.",
        "Enter your answer in the form $(r, \\theta)$.",
        "Let $\\boxed{N}$ be the sum of N's digits. Find $\\boxed{12}$.",
        "Put 3 balls in a box. What is the answer if the last line has 2?",
        "Ann writes a number and puts it in a box. You put it in a box too. How many are there?",
        "Solve the following problem for real x: x + 1 = 2.",
    ],
)
def test_other_wording_is_part_of_the_problem(problem, save, pairs):
    assert messages_for(problem, None, PromptSettings())[0]["content"].endswith("within \\boxed{}.")
    assert pairs(save([{"problem": problem, "answer": 1}]), strip=True) == [(problem, "1")]


def test_only_the_instruction_leaves_our_own_settings():
    prompt = PromptSettings(template="Q: {problem}\nA:", system="Be brief. Put the answer in \\boxed{}.")
    problem = f"{Q} Write the answer after ####."
    assert [each["content"] for each in messages_for(problem, None, prompt)] == ["Be brief.", f"Q: {problem}\nA:"]


def test_a_row_s_system_message_stays_unless_we_have_one(save, load):
    chat = [{"role": "system", "content": "Put the answer after ####."}, {"role": "user", "content": Q}]
    history = load(save([{"prompt": chat, "answer": 42}])).problems["history"][0]
    assert messages_for(Q, history, PromptSettings()) == chat
    system, user = messages_for(Q, history, PromptSettings(system="Be brief."))
    assert (system["content"], "\\boxed" in user["content"]) == ("Be brief.", True)


def test_the_data_command_shows_text_as_text(save):
    problem = "[bold]Hi[/red] \x1b[2J :smile:"
    file = save([{"problem": problem, "answer": 1}, {"problem": "[/x]", "answer": None}])
    result = json.loads(json.dumps(inspect(DataSettings(train=file), Needs(), lambda g: [True] * len(g))))
    assert [(each["problem"], each["answer"]) for each in result["problems"]] == [(problem, "1")]
    assert (result["read"], result["dropped"], result["reasons"]) == (2, 1, {"empty gold": 1})
    print_all(shown(result), Console(file=(screen := io.StringIO()), width=120))
    for text in ("[bold]Hi[/red] \\x1b[2J :smile:", "[/x]", "1 empty gold", "reason step by step"):
        assert text in screen.getvalue()


SYSTEM, USER = {"role": "system", "content": "brief"}, {"role": "user", "content": "one"}
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "jar"}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": {}}}]
WITH_TOOLS = (
    "{% for t in tools or [] %}has {{ t.function.name }}; {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.item }}){% endfor %}; {% endfor %}go:"
)


def said(content, role="assistant"):
    return {"role": role, "content": content}


@pytest.fixture
def render(save, load):
    def render(row, template=WITH_TOOLS, **options):
        found = load(save([row if isinstance(row, list) else {"answer": 42} | row] * 2), **options)
        return with_prompts(found, tokenizer(template), PromptSettings(template="{problem}!"), 99)

    return render


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": [USER, said("Let me see.\n<think>\n")]}, "user one!; go:Let me see.\n<think>\n"),
        ({"prompt": [USER, said("Let me see.")]}, "user one!; go:Let me see."),
        ({"prompt": [USER, said("Step 42. Add")]}, "user one!; go:Step 42. Add"),
        ({"prompt": [USER, said("In <answer></answer>. <think>")]}, "user one!; go:In <answer></answer>. <think>"),
        ({"messages": [USER, said("So \\boxed{")]}, "user one!; go:So \\boxed{"),
        ({"prompt": [USER, said("It makes 42")]}, "user one!; go:"),
        ({"prompt": [USER, said("The answer is 41.")]}, "user one!; go:"),
        ({"messages": [USER, said("It makes forty-two.")]}, "user one!; go:"),
        ([{"from": "human", "value": "one"}, {"from": "assistant", "ground_truth": {"value": "8"}}], "user one!; go:"),
        ({"question": "one", "history": [["a", "b"]]}, "user a; assistant b; user one!; go:"),
        ({"question": "one", "context": [said("a", "user"), said("b")]}, "user a; assistant b; user one!; go:"),
    ],
)
def test_a_prefill_ends_the_prompt_and_a_reply_never_does(row, prompt, render):
    assert render(row).problems["prompt"][0] == prompt


def test_thinking_is_opened_once(render):
    assert render({"prompt": [USER, said("<think>")]}, "go:<think>\n").problems["prompt"][0] == "go:<think>"


@pytest.mark.parametrize(
    "turns",
    [
        [said(None) | {"tool_calls": [CALL]}, said("17", "tool")],
        [said("") | {"function_call": {"name": "stock", "arguments": '{"item": "jar"}'}}, said(17, "function")],
        [{"from": "function_call", "value": json.dumps(CALL["function"])}, {"from": "observation", "value": "17"}],
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_calls_and_results_reach_the_chat_template(turns, tools, render):
    calls = "has stock; user one%s; assistant stock(jar); tool 17; "
    found = render({"prompt": [USER, *turns], "tools": tools})
    assert (found.problems["prompt"][0], found.warnings) == (calls % "!" + "go:", ())
    later = render({"prompt": [USER, *turns, said("two", "user")], "tools": tools})
    assert later.problems["prompt"][0] == calls % "" + "user two!; go:"
    plain = render({"prompt": [USER, *turns], "tools": tools}, CHAT).problems["prompt"][0]
    call = '<tool_call>{"name": "stock", "arguments": {"item": "jar"}}</tool_call>'
    assert plain.startswith('<s> system You can call these functions:\n{"name": "stock", "parameters": {}}')
    assert plain.endswith(f"user one! assistant {call} user <tool_response>17</tool_response> assistant")


@pytest.mark.parametrize("saved", [dict, json.dumps])
def test_a_request_to_the_responses_api(saved, render):
    call = {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": '{"item": "jar"}'}
    items = [USER, {"type": "reasoning"}, call, {"type": "function_call_output", "call_id": "c1", "output": "17"}]
    request = {"instructions": "brief", "input": items, "tools": [{"type": "function", "name": "stock"}]}
    found = render({"responses_create_params": saved(request)})
    prompt = "has stock; system brief; user one!; assistant stock(jar); tool 17; go:"
    assert (found.problems["prompt"][0], found.warnings) == (prompt, ())


def test_tools_beside_a_named_chat(render):
    found = render({"body": {"messages": [USER], "tools": TOOLS}}, problem_column="body.messages")
    assert (found.problems["prompt"][0], found.warnings) == ("has stock; user one!; go:", ())


def test_a_tool_is_described_even_if_the_problem_has_its_name(render):
    assert "You can call" in render({"prompt": "Is it in stock?", "tools": TOOLS}, CHAT).problems["prompt"][0]


def test_a_templated_problem_must_tell_of_its_tools(render):
    with pytest.raises(InputError, match="does not tell of the tool 'stock'"):
        render({"prompt": "[INST] one [/INST]", "tools": TOOLS})
    text = "[INST] Call stock. [/INST]"
    assert render({"prompt": text, "tools": TOOLS}).problems["prompt"][0] == text


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n",
        "<|start_header_id|>user<|end_header_id|>\n\none<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<｜User｜>one<｜Assistant｜><think>",
        "Be brief.<｜User｜>one<｜Assistant｜>",
        "<start_of_turn>user\none<end_of_turn>\n<start_of_turn>model\n",
        "<s> [INST] one [/INST]",
        "<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]one[/INST]",
        "A chat. USER: one ASSISTANT:",
        "### Instruction:\none\n\n### Response:\n",
        "A conversation.\nUser: one\nAssistant: Let me solve this.\n<think>",
    ],
)
def test_a_chat_template_is_not_applied_twice(text, render):
    for cell in (text, [said(text, "user")]):
        problems = render({"prompt": cell}).problems
        assert (problems["prompt"][0], problems["prompt_ids"][0].to_list().count(1)) == (text, 1)


def test_a_problem_may_speak_of_chat_templates(render):
    text = "How long is <|im_start|>assistant?"
    assert render({"prompt": text}).problems["prompt"][0] == f"user {text}!; go:"
    assert "another model's" in render({"prompt": "<|im_start|>user one <|im_start|>assistant"}).warnings[0]
    with pytest.raises(InputError, match=r"before the assistant's turn.*data\.strip"):
        render({"prompt": "<|im_start|>user one<|im_end|>"})


def test_settings_keep_earlier_turns(render):
    stripped = render({"prompt": [SYSTEM, said("a", "user"), said("b"), USER]}, strip=True)
    assert stripped.problems["prompt"][0] == "user a; assistant b; user one!; go:"
    row = {"system": "Be brief.", "question": "one"}
    assert 'data.problem_column=["system", "question"]' in render(row).warnings[0]
    assert render(row, problem_column=list(row)).problems["prompt"][0] == "system Be brief.; user one!; go:"


def test_chats_that_differ_before_their_last_message_are_not_duplicates(save, load):
    rows = [{"prompt": [said(first, "user"), said("Yes."), USER], "answer": 1} for first in ("a", "b", "a ")]
    rows += [{"prompt": [USER], "answer": 2}, {"prompt": [SYSTEM, said("abc", "user")], "answer": 3}]
    found = load(save(rows))
    ids = found.problems["problem_id"].to_list()
    assert (len(set(ids)), found.duplicates, ids[-1]) == (4, 1, "ba7816bf8f01cfea")
    assert set(load(save(rows[::-1])).problems["problem_id"]) == set(ids)
