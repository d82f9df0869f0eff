"""How `sgpo grade` reads a file and reports on it."""

import json

import pytest
from rich.console import Console

from sgpo.flows.subcommands.grade import grade_file, shown
from sgpo.flows.terminal import print_all
from sgpo_core.config.reward import RewardSettings
from sgpo_core.errors import InputError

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
