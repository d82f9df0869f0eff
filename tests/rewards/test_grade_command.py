"""How `sgpo grade` reads a file and reports on it."""

import json

import pytest
from rich.console import Console

from sgpo_core.commands.grade import grade_file, shown
from sgpo_core.commands.terminal import print_all
from sgpo_core.config.data import Reading
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import RewardSettings
from sgpo_core.errors import InputError
from support.programs import needs_sandbox

ROWS = """{"answer": 18.0, "completion": "Café’s total.\u2028\\nAnswer: 18", "correct": true}

{"answer": 123456789012345678.5, "completion": "Answer: 123456789012345678.5", "correct": false}
{"answer": [2, 7], "completion": "Answer: 7, 2", "finished": false}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "rows.jsonl").write_text(ROWS, encoding=encoding, newline=newline)
    result = grade_file(str(tmp_path / "rows.jsonl"), RewardSettings())
    assert result["verdicts"] == [True, True, False]
    assert result["counts"]["cut_off"] == 1
    assert result["agreement"] == {"labelled": 2, "agreed": 1, "accepted_wrong_lines": [3], "refused_right_lines": []}

    console = Console(record=True, width=100)
    print_all(shown(result | {"first_error": "[red]\x1b[2J"}), console)
    assert "'[red]\\x1b[2J'\nAgrees with 1 of 2 labels" in console.export_text()


@pytest.mark.parametrize(
    ("column", "paid"),
    [
        ({"problem": "What is 8 - 4?"}, False),
        ({"Problem": [{"role": "system", "content": "Hi."}, {"role": "user", "content": "What is 8 - 4?"}]}, False),
        ({"problem": None}, True),
    ],
)
def test_a_row_may_carry_its_problem(tmp_path, column, paid):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"answer": 4, "completion": "What is 8 - 4?"} | column))
    assert grade_file(str(tmp_path / "rows.jsonl"), RewardSettings(extract="lenient"))["verdicts"] == [paid]


@pytest.mark.parametrize("line", ["{oops", "[1]", '{"answer": "1"}', '{"answer": null, "completion": ""}'])
def test_a_malformed_line_is_named(tmp_path, line):
    (tmp_path / "rows.jsonl").write_text(ROWS + line, encoding="utf-8")
    with pytest.raises(InputError, match="line 5"):
        grade_file(str(tmp_path / "rows.jsonl"), RewardSettings())


SPY = """
import json
def spy(prompts, completions, question, gold, messages, columns, **kwargs):
    with open(__file__ + ".seen", "a") as file:
        print(json.dumps([prompts, completions, question, gold, messages, columns]), file=file)
    return [len(completions)] * len(completions)
def length(completions, completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]
"""


def test_a_function_gets_each_row_as_a_run_reads_it_and_an_added_one_gets_groups(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    chat = {"prompt": [{"role": "user", "content": "2+2?"}], "answer": "So.\n#### 4"}
    rows = [chat | {"completion": "4"}, {"query": "1+1?", "answer": 2, "completion": "2"}, chat | {"completion": "5"}]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    settings = RewardSettings(functions=[f"{tmp_path / 'spy.py'}:spy"])
    prompt = PromptSettings(template="Q: {problem}", system="Hi.")
    assert grade_file(str(tmp_path / "rows.jsonl"), settings, prompt)["functions"] == {"spy": [2, 1, 2]}
    text, group = sorted(map(json.loads, (tmp_path / "spy.py.seen").read_text().splitlines()), key=lambda c: len(c[0]))
    asked = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Q: 2+2?"}]
    replies = [[{"role": "assistant", "content": each}] for each in "45"]
    assert group == [[asked] * 2, replies, ["2+2?"] * 2, ["4"] * 2, [asked] * 2, [chat | {"query": None}] * 2]
    assert text[:4] == [["1+1?"], ["2"], ["1+1?"], ["2"]]


def test_token_ids_come_from_the_row_and_are_never_made_up(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    (tmp_path / "rows.jsonl").write_text('{"completion": "a b", "completion_ids": [1, 2]}\n{"completion": "a b"}')
    result = grade_file(str(tmp_path / "rows.jsonl"), RewardSettings(verifier=f"{tmp_path / 'spy.py'}:length"))
    assert result["scores"] == [2, None] and result["counts"]["error"] == 1


def test_a_row_without_a_problem_keeps_its_own_gold(tmp_path):
    (tmp_path / "same.py").write_text("def f(completion, gold): return completion == gold")
    rows = [{"answer": "1", "completion": "1"}, {"problem": "1+1?", "answer": "2", "completion": "2"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = grade_file(str(tmp_path / "rows.jsonl"), RewardSettings(verifier=f"{tmp_path / 'same.py'}:f"))
    assert result["verdicts"] == [True, True]


def saved(tmp_path, *rows):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(file)


@pytest.mark.parametrize("parameters", ["completion, gold", "*, completion, gold"])
def test_every_function_that_asks_for_the_gold_gets_its_decimal_point(tmp_path, parameters):
    (tmp_path / "same.py").write_text(f"def f({parameters}): return completion == gold")
    rows = [
        {"problem": f"Half of {n}?", "answer": gold, "completion": f"{n / 2:g}"} for n, gold in ((15, "7,5"), (8, 4))
    ]
    settings = RewardSettings(verifier=f"{tmp_path / 'same.py'}:f")
    assert grade_file(saved(tmp_path, *rows), settings)["verdicts"] == [True, True]


@pytest.mark.parametrize(
    ("verifier", "row", "right", "wrong"),
    [
        ("math", {"answer": "73+16=89\n#### 89"}, "89", "88"),
        ("math", {"question": "What is 73 + 16?", "answer": "73+16=89\n#### 89"}, "89", "73+16"),
        ("choice", {"question": "Which?", "choices": ["red", "blue"], "answer": "blue"}, "B", "A"),
    ],
)
def test_a_built_in_verifier_gets_each_row_as_a_run_reads_it(tmp_path, verifier, row, right, wrong):
    file = saved(tmp_path, *(row | {"completion": f"\\boxed{{{answer}}}"} for answer in (right, wrong)))
    assert grade_file(file, RewardSettings(verifier=verifier))["verdicts"] == [True, False]


@needs_sandbox
def test_a_statement_and_its_tests_are_found_where_a_run_finds_them(tmp_path):
    chat = [{"role": "user", "content": "Print YES. You may print each letter in any case."}]
    statements = {"prompt": chat}, {"responses_create_params": {"input": chat}}, {"instruction": chat[0]["content"]}
    row = {"checks": [{"input": "", "output": "YES"}], "completion": "```python\nprint('yes')\n```"}
    file = saved(tmp_path, *(row | own for own in statements), row | {"problem": "Print YES."})
    result = grade_file(file, RewardSettings(verifier="code"), reading=Reading(answer_column="checks"))
    assert result["verdicts"] == [True, True, True, False]


def test_a_row_that_training_would_drop_is_named(tmp_path):
    row = {"question": "Which?", "choices": ["red", "blue"], "answer": "green", "completion": "B"}
    with pytest.raises(InputError, match="line 1: gold is not one of the options"):
        grade_file(saved(tmp_path, row), RewardSettings(verifier="choice"))
