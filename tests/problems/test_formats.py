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

from sgpo_core.config.data import DataSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import fingerprint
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_encodings_and_line_ends(name, newline, encoding, save, pairs):
    assert pairs(save(WRITERS[name](ROWS).replace("\n", newline).encode(encoding), name)) == ROWS


@pytest.mark.parametrize(("text", "encoding"), [("Сколько будет?", "cp1251"), ("三加四等于多少？", "gbk")])
def test_other_encodings_need_the_setting_and_say_so(text, encoding, save, load, pairs):
    file = save(table([("1 + 3", "4"), (text, "4")]).encode(encoding), "a.csv")
    assert pairs(file, encoding=encoding)[1] == (text, "4")
    with pytest.raises(InputError, match=r"line 3.*data\.encoding"):
        load(file)


def test_an_unknown_encoding_is_refused():
    with pytest.raises(ValueError, match="no text encoding 'hex'"):
        DataSettings(encoding="hex")


@pytest.mark.parametrize(
    "text",
    ["A cube holds 8 cm³. How long is its edge?", "3 · 4", "É par?", "It costs £5", "½ of 8", "Größe", "“Two” – one"],
)
def test_windows_1252_is_read_and_never_without_a_note(text, save, load):
    file = save(table([(text, "4")]).encode("cp1252"), "a.csv")
    found = load(file)
    assert found.problems["problem"].to_list() == [text]
    assert "data.encoding" in found.notes[0]
    assert load(file, encoding="cp1252").notes == ()


def test_a_utf_8_file_with_lines_in_another_encoding_is_refused(save, load):
    content = b"problem,answer\n" + b"".join("Un café?,1\n".encode(each) for each in ("utf-8", "cp1252"))
    with pytest.raises(InputError, match=r"line 3.*data\.encoding"):
        load(save(content, "a.csv"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", [2**17 - 1, 2**17, 2**19])
def test_the_first_accent_may_come_late(start, encoding, save, pairs):
    top = table([("a" * 999, "1")] * (start // 1002 - 1))
    text = "Janet".rjust(start - len(top), "a") + "’s ducks"
    assert pairs(save(f"{top}{text},2\n".encode(encoding), "a.csv"))[-1] == (text, "2")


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


def test_commas_are_decimal_signs_only_where_the_file_shows_it(save, load):
    german = load(save("problem;answer\na;0,5\nb;1.234,75\nc;1,250\n", "a.csv"))
    assert german.problems["answer"].to_list() == ["0.5", "1234.75", "1.250"]
    assert "0,5 were read as decimal" in german.notes[0]
    lists = load(save("problem;answer\na;3,5\nb;0.5\n", "a.csv"))
    assert lists.problems["answer"].to_list() == ["3,5", "0.5"]
    assert "3,5 were left as written" in lists.notes[0]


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
