"""Text is UTF-8, unless a byte-order mark or the settings say otherwise. Nothing is guessed."""

import polars as pl
import pytest

from sgpo_core.config.data import DataSettings
from sgpo_core.errors import InputError

TEXTS = {
    "cp1250": "Ile to łyżki?",
    "cp1252": "Ça fait 2² µm?",
    "mac-roman": "Janet’s ducks",
    "cp1251": "x и y?",
    "gbk": "三加四等于多少？",
    "cp932": "りんごはいくつ",
}
WRITERS = {
    "a.csv": lambda texts: "problem,answer\n" + "".join(f"{text},4\n" for text in texts),
    "a.jsonl": lambda texts: "\n" + "".join(f'{{"problem": "{text}", "answer": 4}}\n' for text in texts),
    "a.json": lambda texts: "[\n" + ",\n".join(f'{{"problem": "{text}", "answer": 4}}' for text in texts) + "]",
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("encoding", "text"), TEXTS.items())
def test_a_code_page_is_refused_at_its_line_until_it_is_named(encoding, text, name, save, load, pairs):
    # Past the first block that is decoded.
    file = save(WRITERS[name](["a" * 999] * 20 + [text]).encode(encoding), name)
    with pytest.raises(InputError, match=rf"{name}, line 22: .*data\.encoding"):
        load(file)
    assert pairs(file, encoding=encoding)[-1] == (text, "4")


@pytest.mark.parametrize("named", [None, "cp1250"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides(encoding, named, save, pairs):
    file = save(("\ufeff" + WRITERS["a.csv"](TEXTS.values())).encode(encoding), "a.csv")
    assert pairs(file, encoding=named) == [(text, "4") for text in TEXTS.values()]


def test_utf_16_without_its_mark_must_be_named(save, load, pairs):
    file = save(WRITERS["a.csv"](["łyżki"]).encode("utf-16-le"), "a.csv")
    with pytest.raises(InputError, match=r"line 1: .*data\.encoding"):
        load(file)
    assert pairs(file, encoding="utf-16-le") == [("łyżki", "4")]


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16", b"\x00\xd8")])
def test_a_damaged_character_is_refused_at_its_line(encoding, damage, save, load):
    with pytest.raises(InputError, match=r"line 3: .*damaged"):
        load(save(WRITERS["a.csv"](["Un café?"]).encode(encoding) + damage, "a.csv"))


def test_text_that_parquet_holds_as_bytes(tmp_path, load, pairs):
    file = tmp_path / "a.parquet"
    pl.DataFrame({"problem": [b"a", "łyżki".encode("cp1250")], "answer": [1, 2]}).write_parquet(file)
    with pytest.raises(InputError, match=r"row 2: .*data\.encoding"):
        load(file)
    assert pairs(file, encoding="cp1250") == [("a", "1"), ("łyżki", "2")]


def test_an_unknown_encoding_is_refused():
    with pytest.raises(ValueError, match="no text encoding 'hex'"):
        DataSettings(encoding="hex")
