"""Templates that name columns, prefills, and the variables of a chat template."""

import polars as pl
import pytest

from sgpo_core.config.data import Source
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, load_problems, messages_for, with_prompts
from sgpo_core.rewards.grade import Attempt, Origin
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from support.tiny import tokenizer

NUMBERS = PromptSettings(template="Make {target} of {nums} in \\boxed{} {other}", columns=["nums", "target"])


def read(path, prompt):
    return load_problems(Source(path=str(path)), 0, lambda golds: [True] * len(golds), None, Needs(prompt))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_columns_alone_make_a_problem(tmp_path, suffix):
    rows = pl.DataFrame({"nums": [[1, 2], [1, 3], [1, 3], None], "target": [3, 3, 3, 5], "other": "x"})
    rows = rows.with_columns(nums=pl.Series(["[1, 2]", "[1, 3]", "[1, 3]", None])) if suffix == "csv" else rows
    getattr(rows, f"write_{suffix.replace('jsonl', 'ndjson')}")(path := tmp_path / f"rows.{suffix}")
    found = read(path, NUMBERS)
    asked = [messages_for(problem, None, NUMBERS)[0]["content"] for problem in found.problems["problem"]]
    assert asked == [f"Make 3 of {nums} in \\boxed{{}} {{other}}" for nums in ([1, 2], [1, 3])]
    assert (found.reasons, found.duplicates, found.warnings) == ({"empty nums, which prompt.columns names": 1}, 1, ())


def test_a_column_tells_problems_apart_stands_once_and_stays_text(save):
    prompt = PromptSettings(template="{problem} / {context}", columns=["context"])
    rows = [{"question": "Sum {context}?", "context": text, "answer": len(text)} for text in ("1 {problem}", "2")]
    assert read(save(rows), prompt).problems["problem"].to_list() == [
        "Sum {context}? / 1 {problem}",
        "Sum {context}? / 2",
    ]
    with pytest.raises(InputError, match="there is no column 'nums'"):
        read(save(rows), NUMBERS)


def test_a_prefill_and_variables_reach_the_prompt(save, load):
    chatty = tokenizer()
    chatty.chat_template = "{{ messages[-1].content }}|{% if enable_thinking is false %}plain|{% endif %}"
    begun = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "Let me think:"}]
    found = load(save([{"prompt": "a", "answer": 1}, {"prompt": begun, "answer": 1}]))
    prompt = PromptSettings(template="{problem}", prefill="So ", template_args={"enable_thinking": False, "typo": 1})
    rendered = with_prompts(found, chatty, prompt, 99)
    assert rendered.problems["prompt"].to_list() == ["a|plain|So ", "b|plain|Let me think:"]
    assert [warning.split()[0] for warning in rendered.warnings] == ["prompt.template_args.typo"]


def test_the_built_in_verifiers_read_the_prefill_as_part_of_the_answer():
    for verifier, gold in {"math": "4", "choice": "B"}.items():
        with Grader(Verifier.find(VerifierSettings(verifier=verifier))) as grader:
            attempts = (
                Attempt(f"{gold}}} as we saw.", gold, origin=Origin(prefill=own)) for own in ("It is \\boxed{", "")
            )
            assert [grade.reward for grade in grader.grade(attempts)] == [1, 0]
