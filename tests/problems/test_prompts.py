"""Templates, answer instructions, token ids, and what `sgpo data` shows of them."""

import io
import json

import pytest
from rich.console import Console

from sgpo.flows.commands.data import inspect, show
from sgpo_core.config.data import DataSettings, PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for, with_prompts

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
    result = json.loads(json.dumps(inspect(str(file), DataSettings(), PromptSettings(), lambda g: [True] * len(g))))
    assert [(each["problem"], each["answer"]) for each in result["problems"]] == [(problem, "1")]
    assert (result["read"], result["dropped"], result["reasons"]) == (2, 1, {"empty gold": 1})
    show(result, Console(file=(screen := io.StringIO()), width=120))
    for shown in ("[bold]Hi[/red] \\x1b[2J :smile:", "[/x]", "1 empty gold", "reason step by step"):
        assert shown in screen.getvalue()
