"""Rewrites the many spellings of the same mathematics as one. Nothing here changes a value.

Words that were set as text come out between “curly quotes”, which tells a unit from a product of variables.
"""

import re
import unicodedata

from sgpo_core.rewards.math.brackets import closing

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑", "-"),
        **dict.fromkeys('“”"`\u200b\ufeff', ""),
        **dict.fromkeys("×·⋅∙", r"\cdot "),
        **dict.fromkeys("、;；", ","),
        **dict.fromkeys("≤⩽", r"\le "),
        **dict.fromkeys("≥⩾", r"\ge "),
        **{"≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∓": r"\mp ", "÷": "/", "√": r"\sqrt ", "∛": r"\sqrt[3]"},
        **{"∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\{\}", "∀": r"\forall "},
        **{"π": r"\pi ", "θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda ", "∠": r"\angle "},
        **{"⟨": "(", "⟩": ")", "º": "°", "。": ".", "或": " or ", "和": " and "},
    }
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_TEXT = r"text(?:rm|bf|it|sf|tt|up|normal)?|mbox|math(?:rm|it|sf)|emph"
_WRAPPER = re.compile(rf"\\(?:({_TEXT})|mathbf|boldsymbol|bm|boxed|fbox|underline|operatorname) ?\{{")
_WORDS = re.compile(r"(?<![\\\w])(?:and|or)\b|\\[a-zA-Z]+|([^\W\d_]+(?:[.'][^\W\d_]+)*)")
_FUNCTIONS = "sqrt|pi|ln|log|exp|(?:arc)?(?:sin|cos|tan|cot|sec(?= ?\\()|csc)"
_END = "(?![a-zA-Z])"
_ATOM = r"\\[a-zA-Z]+|[a-zA-Z]"


def _rules(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_LAYOUT = _rules(
    (r"\s+", " "),
    (r"\\\\(?:\[[\d.]+[a-z]{2}\])?", " ; "),  # a matrix's row break, out of the way of the rules below
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\, ?)(?=\d{3}(?!\d))", ""),
    (r"\{,\}", ","),
    (rf"\\(?:left|right|[bB]igg?[lr]?){_END}\.?|\\(?:displaystyle|textstyle|rm|bf){_END}|\\!", ""),
    (rf"\\[,: ]|\\q?quad{_END}|~|\\[()\[\]]|(?<!\\)\$", " "),
    (r"(?<=[\w)}]) ?\*\* ?(?=-?[\d(])", "^"),
    (r"\*\*|^\*|\*\.?$", ""),
)
_SPELLINGS = _rules(
    (r" +", " "),
    (r"” ?“", " "),
    (r"(?i)(^|[=,(] ?)“?(?:negative|minus|负|零下)”? ?(?=[\d\\.]|square|根)", r"\1-"),
    (r"(?:(?:the )?square root of |根号)(\d+)$", r"\\sqrt{\1}"),
    (r"\\begin\{cases\}([^&]*?)[ ;]*\\end\{cases\}", r"(\1)"),
    (r"&(?=.*\\end\{align)|\\(?:begin|end)\{(?:align|gather)[a-z*]*\}", ""),
    (rf"\\(?:lor|vee){_END}|∨", " or "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (rf"\\(le|ge|ne)q(?:slant)?{_END}", r"\\\1"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (rf"\\lt{_END}", "<"),
    (rf"\\gt{_END}", ">"),
    (r"\\times|\*|(?<=\d) ?x ?(?=10\^)", r"\\cdot "),
    (r"\\div", "/"),
    (rf"\\lg{_END}", r"\\log_{10}"),
    (r"\+/-", r"\\pm "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (rf"\\[lr]?vert{_END}|\\mid{_END}", "|"),
    (r"\\emptyset|\\varnothing", r"\\{\\}"),
    (r"\^ ?\\circ|\^ ?\{ ?\\circ ?\}|\\(?:text)?degree|\{\}(?=\^ ?\{?\\circ)", "°"),
    (r"°+", "°"),
    (r"\\%", "%"),
    (r"\\(?:textdollar|\$)", "$"),
    (r"\\pounds", "£"),
    (r"\\euro", "€"),
    (r"(?i)(?<![\\a-z])“?(?:inf(?:inity)?|oo)\b”?", r"\\infty "),
    (r"\+ ?\\infty", r"\\infty"),
    (r"(?i)\\mathbb ?\{?R\}?|“?all real numbers”?", r"(-\\infty,\\infty)"),
    (rf"(?<![\\a-zA-Z“])({_FUNCTIONS}){_END}(?![a-zA-Z ]*”)|“({_FUNCTIONS})”", r"\\\1\2 "),
    (r"(?<![\d.,])([1-9]\d{0,2}) (\d{3})(?: (\d{3}))?(?: (\d{3}))?(?: (\d{3}))?(?![\d/]| \d)", r"\1\2\3\4\5"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d)\.(?![\d.]|\\(?:overline|bar|dot)|\(\d+\))", ""),
    (r"\{([^{}]+?) ?\\over (?=[^{}]+\})", r"\\frac{\1}{"),
    (r"\{([^{}]+?) ?\\choose (?=[^{}]+\})", r"\\binom{\1}{"),
    # Arguments get their braces. A run of digits is one root or exponent, as its writer meant.
    (rf"\\(frac|binom) ?(\d|{_ATOM})", r"\\\1{\2}"),
    (rf"(\\(?:frac|binom) ?\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}) ?(\d|{_ATOM})", r"\1{\2}"),
    (rf"(\\sqrt(?:\[\d+\])?|\^) ?(-?\d+(?:\.\d+)?|{_ATOM})(?!(?<=frac)|(?<=sqrt)|(?<=\\[a-z])[a-z])", r"\1{\2}"),
    (r"\\log_(\d)(?=\d)", r"\\log_{\1}"),
    (r"_ ?(\d+|[a-zA-Z])", r"_{\1}"),
    (r"\bC\(([\w+-]+), ?([\w+-]+)\)(?! ?=)|\bC_\{([\w+-]+)\}\^\{([\w+-]+)\}", r"\\binom{\1\3}{\2\4}"),
    (r"(?:^|\{\})[_^]\{([\w+-]+)\} ?C_\{([\w+-]+)\}", r"\\binom{\1}{\2}"),
)
_ROUND_ARGUMENT = re.compile(r"(?:\\sqrt(?:\[\d+\])?|\^) ?\(")
_NEEDLESS_SPACE = re.compile(r"(\\[a-zA-Z]+ (?=[a-zA-Z])|\d (?=\d))| ")


def tidy(text: str) -> str:
    if text.isascii() and text.isdigit():
        return text
    text = _plain_characters(text.replace(r"\;", " "))
    # Backslashes that were escaped once too often. In a matrix, two of them end a row.
    if not re.search(r"(?<!\\)\\begin", text):
        text = text.replace("\\\\", "\\")
    for pattern, replacement in _LAYOUT:
        text = pattern.sub(replacement, text)
    text = _unwrap(text).strip()
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    # `sqrt(x+1)` and `2^(n-1)` are how answers are typed without LaTeX.
    for match in _ROUND_ARGUMENT.finditer(text):
        if end := closing(text, match.end() - 1, "()"):
            text = f"{text[: match.end() - 1]}{{{text[match.end() : end]}}}{text[end + 1 :]}"
    return text.strip(" ,").removesuffix(".").strip()


def squeeze(text: str) -> str:
    """Drops the marks of text and every space that means nothing."""
    return _NEEDLESS_SPACE.sub(r"\1", " ".join(unquote(text).split()))


def unquote(text: str) -> str:
    return text.replace("“", " ").replace("”", " ").strip()


def _plain_characters(text: str) -> str:
    if not text.isascii():
        # After an option's letter, 、 is a full stop and no comma.
        text = re.sub(r"^([A-J])、(?! ?[A-J](?![a-zA-Z]))", r"\1. ", text)
        # NFKC alone would turn 2³ into 23, and 1½ into 11⁄2.
        text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
        text = _SUBSCRIPT.sub(r"_{\g<0>}", text)
        text = _VULGAR_FRACTION.sub(r"\\frac{\g<0>}", text)
        text = unicodedata.normalize("NFKC", text.replace("⁄", "/").translate(_SIGNS)).replace("⁄", "}{")
    return text.translate(_SIGNS)


def _unwrap(text: str) -> str:
    """Removes fonts and boxes, the innermost first."""
    for match in reversed(list(_WRAPPER.finditer(text))):
        if end := closing(text, match.end() - 1):
            content = text[match.end() : end]
            if match[1]:
                content = _WORDS.sub(_quote, content.replace("“", "").replace("”", ""))
            text = f"{text[: match.start()]} {content} {text[end + 1 :]}"
    return text


def _quote(word: re.Match[str]) -> str:
    return f"“{word[0]}”" if word[1] else word[0]
