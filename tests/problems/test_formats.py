"""Every format gives back what was written, however it was saved; what cannot be read says where and why."""

import csv
import datetime
import gzip
import io
import json

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.config.data import DataSettings, Source
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, fingerprint, load_problems
from sgpo_core.problems.formats.rows import MAX_ROW_SIZE

ROWS = [("Janet’s café; 3 pies, €2 each?", "6"), ('A "half"\nof 5?', "2.5"), ("Pad it.", "025"), ("Big?", "9" * 25)]
HEADER = ("problem", "answer")
GOOD = '{"problem": "1 + 1?", "answer": 2}\n'


def table(rows, delimiter=",", newline="\n"):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator=newline).writerows([HEADER, *rows])
    return stream.getvalue()


def records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records(rows))


def workbook(**sheets):
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, {"strings_to_formulas": False, "default_date_format": "d-mmm"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return stream.getvalue()


def columnar(frame, method="write_parquet"):
    stream = io.BytesIO()
    getattr(frame, method)(stream)
    return stream.getvalue()


WRITERS = {
    "a.jsonl": json_lines,
    "a.json": lambda rows: json.dumps(records(rows), indent=1),
    "a.csv": table,
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.xlsx": lambda rows: workbook(Sheet=[HEADER, *rows]),
    "a.parquet": lambda rows: columnar(pl.DataFrame(records(rows))),
    "a.arrow": lambda rows: columnar(pl.DataFrame(records(rows)), "write_ipc"),
    "a.jsonl.gz": lambda rows: gzip.compress(json_lines(rows).encode()),
    "a.csv.gz": lambda rows: gzip.compress(table(rows, ";", "\r\n").encode("utf-16")),
}
TEXTS = st.text(st.sampled_from(list("ab7 ,;|\t\n\"'\\{}[]$é中\f\u2028")), max_size=12)


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(drawn=st.lists(st.tuples(TEXTS, st.integers(-(10**30), 10**30)), min_size=1, max_size=5))
def test_any_rows_come_back_as_written(name, drawn, tmp_path_factory, pairs):
    rows = [(f"{index}: {text}?", str(gold)) for index, (text, gold) in enumerate(drawn)]
    content = WRITERS[name](rows)
    file = tmp_path_factory.getbasetemp() / name
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    assert pairs(file) == rows


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(where=st.floats(0, 1), junk=st.binary(max_size=4), cut=st.booleans())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(name, where, junk, cut, tmp_path_factory, load):
    content = WRITERS[name](ROWS)
    content = content.encode() if isinstance(content, str) else content
    at = int(where * len(content))
    file = tmp_path_factory.getbasetemp() / name
    file.write_bytes(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))
    try:
        assert load(file).problems.height >= 1
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_encodings_and_line_ends(name, newline, encoding, save, pairs):
    assert pairs(save(WRITERS[name](ROWS).replace("\n", newline).encode(encoding), name)) == ROWS


SAVED = {
    "title.csv": 'My "best" problems, 2024\n\n' + table(ROWS),
    "bracket-title.csv": "[Draft];\n;\n" + table(ROWS, ";") + ";\n\n",
    "hint.csv": "sep=;\n" + table(ROWS, ";"),
    "joined.csv": "\ufeff" + table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "blank.jsonl": "\n" + json_lines(ROWS).replace("}\n", "}\n \n"),
    "array.jsonl": json.dumps(records(ROWS)),
    "lines.txt": json_lines(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in records(ROWS)),
    "wrapped.json": json.dumps({"version": 1, "examples": records(ROWS)}),
    "by-id.json": json.dumps({f"p{index}": row for index, row in enumerate(records(ROWS))}),
    "columns.json": json.dumps(pl.DataFrame(records(ROWS)).to_dict(as_series=False)),
    "notes.xlsx": workbook(About=[["Read me"]], Data=[["Title"], [], [None, *HEADER], [], *([None, *r] for r in ROWS)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, save, pairs):
    assert pairs(save(SAVED[name], name)) == ROWS


def test_quotes_are_plain_characters_in_a_script_s_tsv(save, pairs):
    file = save('problem\tanswer\n"Half" of 8?\t4\n"Open\t5\n', "a.tsv")
    assert pairs(file) == [('"Half" of 8?', "4"), ('"Open', "5")]


def golds_in(name, cells, save, pairs, question="How much?", **options):
    rows = [(f"{index}. {question if cell == '7,5' else 'How much?'}", cell) for index, cell in enumerate(cells)]
    rows = [(text, str(cell)) for text, cell in rows] if name in ("a.parquet", "a.arrow") else rows
    return [gold for _, gold in pairs(save(WRITERS[name](rows), name), **options)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_comma_is_a_decimal_sign_in_a_column_of_numbers(name, save, pairs):
    cells = [2.5, 6, "1/2", "7,5", "-0,25", "7,0", "1.250,5", "1.234.000", "7,5 kg", "12,5%", "x = 7,5", "7,5 (cups)"]
    golds = ["2.5", "6", "1/2", "7.5", "-0.25", "7", "1250.5", "1234000", "7.5 kg", "12.5%", "x = 7.5", "7.5"]
    assert golds_in(name, cells, save, pairs) == golds


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("cells", "question"),
    [
        (["Paris", "7,5"], "How much?"),
        (["1, 2", "7,5"], "How much?"),
        (["7,5"], "How much?"),
        ([6, "7,5"], "Find all roots."),
        ([6, "7,5"], "Which of the statements are true?"),
        ([6, "7,5"], "Solve x^2 + 35 = 12x."),
        ([2.5, "7,5", "3,125"], "How much?"),
    ],
)
def test_an_unclear_comma_stops_reading_until_it_is_settled(cells, question, name, save, pairs):
    number = len(cells) + (name in ("a.xlsx", "a.csv"))
    with pytest.raises(InputError, match=rf"{name}, (row|line) {number}: .*{cells[-1]} .*data\.decimal_comma"):
        golds_in(name, cells, save, pairs, question)
    assert golds_in(name, cells, save, pairs, question, decimal_comma=False)[-1] == cells[-1]
    assert golds_in(name, cells, save, pairs, question, decimal_comma=True)[-1] == cells[-1].replace(",", ".")


@pytest.mark.parametrize(
    "gold", ["7,5cm", "7,5 m2", "7,5 cm²", "7,5zł", "R$ 7,5", "EUR 7,5", "7{,}5", "7,5.", "7,5·10^3", r"7,5\text{ kg}"]
)
def test_a_decimal_comma_is_found_whatever_stands_around_it(gold, save, pairs):
    point = gold.rstrip(".").replace("{,}", ".").replace(",", ".")
    assert golds_in("a.jsonl", [4, "2 m2", gold], save, pairs)[-1] == point
    with pytest.raises(InputError, match=r"line 2: .*decimal_comma"):
        golds_in("a.jsonl", ["Paris", gold], save, pairs)


@pytest.mark.parametrize("gold", [r"2,3\sqrt{2}", "about 7,5", "1,5/2"])
def test_a_comma_in_an_expression_is_in_doubt_only_among_numbers(gold, save, pairs):
    assert golds_in("a.jsonl", ["Paris", gold], save, pairs)[-1] == gold
    with pytest.raises(InputError, match=r"line 2: .*decimal_comma"):
        golds_in("a.jsonl", [4, gold], save, pairs)


def test_thousands_stay_whatever_stands_around_them(save, pairs):
    cells = ["4", "10{,}000", "1,250 m2", "1.250cm", r"1,000\pi", "1,250.", "1,000,000 km", "2.5.", "(1,2)", "3.14 m2"]
    assert golds_in("a.jsonl", cells, save, pairs) == cells


@pytest.mark.parametrize(
    ("content", "setting", "value"),
    [("problem,answer\nIle łyżek?,2\n", "encoding", "cp1250"), ('problem,answer\nIle?,"7,5"\n', "decimal_comma", True)],
)
def test_a_benchmark_is_told_to_take_a_setting_in_its_own_table(content, setting, value, tmp_path):
    def read(benchmark):
        [source] = DataSettings(eval=[benchmark]).eval_sources()
        return load_problems(source, 0, lambda golds: [True] * len(golds)).problems

    (file := tmp_path / "data.encoding.csv").write_text(content, encoding="cp1250")
    with pytest.raises(InputError, match=rf"`{setting}`") as error:
        read(str(file))
    assert str(error.value).startswith(str(file)) and f'{{path = "{file}", {setting} = …}}' in str(error.value)
    assert len(read({"path": file, setting: value})) == 1


def test_only_an_export_loses_the_apostrophe_before_a_formula(save, pairs):
    assert pairs(save("problem_id,problem,answer,data_source\n1,''=a,'-3/4,b\n", "a.csv")) == [("'=a", "-3/4")]
    assert pairs(save("problem,answer\nWhich string?,'+'\n", "b.csv")) == [("Which string?", "'+'")]


def test_three_digits_after_a_comma_follow_the_column(save, pairs):
    assert golds_in("a.xlsx", [6, "7,5", "3,125"], save, pairs) == ["6", "7.5", "3.125"]
    with pytest.raises(InputError, match=r"row 3: .*58,500"):
        golds_in("a.xlsx", ["7,5", "58,500", "1,200"], save, pairs)


def test_lists_and_thousands_stay(save, pairs):
    cells = ["\\sqrt{2}", "7,5", "58,500", "1,2,3"]
    assert golds_in("a.jsonl", cells, save, pairs, "Enter the roots, separated by commas.") == cells


@pytest.mark.parametrize("options", [{}, {"decimal_comma": True}])
def test_the_point_of_a_typed_number_never_separates_thousands(options, save, pairs):
    assert golds_in("a.xlsx", [1.125, "7,5"], save, pairs, **options) == ["1.125", "7.5"]


def test_semicolons_show_a_decimal_comma(save, load, pairs):
    german = load(save("problem;answer\na;0,5\nb;1.234,75\nc;1,250\nd;1.250\ne;Ulm\n", "a.csv"))
    assert german.problems["answer"].to_list() == ["0.5", "1234.75", "1.250", "1250", "Ulm"]
    assert "0,5 is 0.5" in german.notes[0]
    file = save("problem;answer\na;4\nb;3,125\n", "a.csv")
    with pytest.raises(InputError, match=r"line 3: .*3,125 .*data\.decimal_comma"):
        load(file)
    assert pairs(file, decimal_comma=True)[1] == ("b", "3.125")


def test_a_verifier_that_reads_rows_gets_the_comma(save):
    source = Source(path=save(json_lines([("a", "Paris"), ("b", "7,5")])))
    found = load_problems(source, 0, lambda golds: [True] * len(golds), None, Needs(gold=False))
    assert found.problems["answer"].to_list() == ["Paris", "7,5"]


def test_json_numbers_keep_their_digits(save, pairs):
    golds = ["12345678901234567890123", "0.12345678901234567890123", "12345678901234567890.0", "1e-7", "7" * 5000]
    file = save("".join(f'{{"problem": "p{index}", "answer": {gold}}}\n' for index, gold in enumerate(golds)))
    assert [gold for _, gold in pairs(file)] == [*golds[:2], "12345678901234567890", "0.0000001", golds[4]]


def test_an_array_s_rows_go_by_position(save, load):
    assert load(save(json.dumps(records(ROWS)), "a.json")).problems["row"].to_list() == [1, 2, 3, 4]


def test_float32_golds_stay_short(save, pairs):
    frame = pl.DataFrame({"problem": ["a", "b"], "answer": pl.Series([0.1, 3], dtype=pl.Float32)})
    assert pairs(save(columnar(frame), "a.parquet")) == [("a", "0.1"), ("b", "3")]


def test_golds_that_excel_changed_are_dropped(save, load):
    rows = [HEADER, ("a", datetime.date(2024, 1, 2)), ("b", 123456789012345678), ("c", 0.1 + 0.2)]
    found = load(save(workbook(Sheet=rows), "a.xlsx"))
    assert found.problems.select("row", "answer").rows() == [(4, "0.3")]
    assert [(row, reason[:14]) for row, reason in found.dropped.select("row", "reason").rows()] == [
        (2, "gold is a date"),
        (3, "gold lost digi"),
    ]


def test_sheets_are_splits(save, pairs):
    file = save(workbook(train=[HEADER, ROWS[0]], test=[HEADER, ROWS[1]]), "a.xlsx")
    data = DataSettings(train=file, eval=str(file))
    train, test = data.train_sources()[0], data.eval_sources()[0]
    assert (pairs(train), pairs(test), pairs(file, split="test")) == ([ROWS[0]], [ROWS[1]], [ROWS[1]])
    assert fingerprint(train, 0) != fingerprint(test, 0)
    with pytest.raises(InputError, match="one of: train, test"):
        pairs(file)


REFUSED = {
    "cut.jsonl": (GOOD + '\n{"problem": "a", \n' + GOOD, "line 3: not valid JSON"),
    "first.jsonl": ('{"problem": "a"\n' + GOOD, "line 1: not valid JSON"),
    "list.jsonl": (GOOD * 2 + "[1, 2]\n", "line 3: a row must be a JSON object"),
    "escape.jsonl": (GOOD + '{"problem": "\\sqrt 4", "answer": 2}', "line 2.*backslash"),
    "fence.json": (f"```json\n[{GOOD}]\n```", "line 1.*Markdown fence"),
    "comment.jsonl": (f"{GOOD}{GOOD}// more\n", "line 3.*Remove the comment"),
    "twice.jsonl": (GOOD + '{"problem": "a", "answer": 1, "answer": 2}', "line 2.*'answer' has two values"),
    "cut.json": (f"[\n{GOOD},{GOOD},", "line 4.*does not end"),
    "comma.json": (f"[\n{GOOD}{GOOD}]", "line 2.*expected ','"),
    "bytes.jsonl": ('{"problem": "é²", "answer": 2}\n'.encode() + b'{"problem": "\xff"}\n', "line 2.*UTF-8"),
    "cyrillic.csv": ("problem,answer\nСколько будет?,4\n".encode("cp1251"), "line 2.*Save it as UTF-8"),
    "wide.csv": ('problem,answer\n"a\nb",1\nAdd 1, 2,3\n', "line 4: the header has 2 cells, and this row has 3"),
    "shifted.csv": ("problem,answer,note\na,1,\nAdd 1, 2,3,\n", "line 3: the header has 3 cells"),
    "narrow.csv": ("problem,answer\na,1\nb\n", "line 3: the header has 2 cells"),
    "quote.csv": ('problem,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
    "same.csv": ("problem,answer,answer\na,1,2\n", "two columns named 'answer'"),
    "huge.jsonl": (lambda: GOOD * 2 + "x" * (MAX_ROW_SIZE + 1), "line 3.*8 MiB"),
    "deep.jsonl": (GOOD + '{"problem": "a", "answer": 1, "x": ' + "[" * 40 + "]" * 40 + "}", "line 2.*32 levels"),
    "deeper.jsonl": (GOOD + '{"x": ' + "[" * 100_000, "line 2.*32 levels"),
    "empty.csv": ("", "no usable problem"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 50)[:-12], "Cannot read"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_files_are_refused_with_the_place_and_cause(name, save, load):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{message}|{message}.*{name}"):
        load(save(content() if callable(content) else content, name))
