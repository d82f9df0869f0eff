"""Windows-1252 is read however little of it there is, and other code pages never pass for it without a word."""

import pytest

from sgpo_core.errors import InputError

WESTERN = [
    *("3 µm + 2 µm?", "Ça fait 2+2?", "½ + ¼", "2² × 3³", "ƒ(x) = 2", "a—b", "Škoda", "¼×½÷¾", "5 Å² at 3°"),
    *("«\xa0été\xa0»", "„Größe“ und ‚Übung‘", "ângulo Â = 30°", "“IRMÃ”", "Þú átt þrjú", "çà et là", "“Café…”"),
    *("ÅÅ-MM-DD", "öö"),
]
OTHERS = {
    "cp932": ["三足す四は？", "りんごはいくつ", "リンゴ 3", "2 と 3 の和"],
    "gbk": ["三加四等于多少？"],
    "cp1251": ["Сколько будет?", "5 см + 3 см"],
    "cp1253": ["Πόσο κάνει;"],
    "big5": ["三加四等於多少"],
    "cp949": ["3 더하기 4"],
}
# A repeated row costs little to read. This many fill more than one block.
PLAIN = "What is 2 + 2?,4\n" * 8000


@pytest.mark.parametrize("around", ["", PLAIN], ids=["alone", "among thousands"])
@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read(text, around, save, pairs):
    assert (text, "4") in pairs(save(f"problem,answer\n{around}{text},4\n{around}".encode("cp1252"), "a.csv"))


@pytest.mark.parametrize("before", ["", PLAIN], ids=["alone", "late"])
@pytest.mark.parametrize(("encoding", "text"), [(name, text) for name, texts in OTHERS.items() for text in texts])
def test_other_code_pages_are_refused(encoding, text, before, save, load):
    content = f"problem,answer\n{before}".encode("cp1252") + f"{text},4\n".encode(encoding)
    with pytest.raises(InputError, match=r"line \d+.*data\.encoding"):
        load(save(content, "a.csv"))


@pytest.mark.parametrize("text", ["Un café?", "Janet’s", "2π", "x ≤ 2", "三加四"])
def test_utf_8_with_a_damaged_byte_is_refused_at_that_line(text, save, load):
    with pytest.raises(InputError, match=r"line 3.*data\.encoding"):
        load(save(f"problem,answer\n{text},1\n".encode() + b"a \xe9,2\n", "a.csv"))


@pytest.mark.parametrize(
    ("text", "encoding", "misread"),
    [("x и y?", "cp1251", "x è y?"), ("Janet’s ducks", "mac-roman", "JanetÕs ducks"), ("Ile jabłek?", "cp1250", "³ek")],
)
def test_the_note_shows_text_that_could_be_in_another_code_page(text, encoding, misread, save, load, pairs):
    file = save(f"problem,answer\n{text},4\n".encode(encoding), "a.csv")
    (note,) = load(file).notes
    assert "data.encoding" in note
    assert misread in note
    assert pairs(file, encoding=encoding) == [(text, "4")]
