"""The result that a sentence states: "She has 18 apples, because 9 * 2 = 18" states 18 apples."""

import re

from sgpo_core.rewards.math.brackets import split_outside
from sgpo_core.rewards.math.words import NUMBER_WORD

_MATH = r"\$(?=\S)[^$\n]+(?<=\S)\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_SIGN = r"(?:(?<![a-zA-Z\d_)}α-ω])[-−])?"
_SCALE = r" (?:[mb]illion|trillion|thousand|hundred|dozen|squared|cubed|and a half)|[万亿]"
_NUMBER = rf"{_SIGN}(?:\\?\$-?)?{_DIGITS}(?:[eE][+-]?\d+|/\d+|:\d\d| \d+/\d+)?(?: ?\\?%|{_SCALE})?"
# A formula is taken whole, so that the last number of 2\sqrt{3} is not 3. Chinese sets no space before it.
_GLUED = r"[^\s一-鿿，：。]"
_FORMULA = rf"(?<!{_GLUED})(?={_GLUED}*(?:\\[a-zA-Z]|[\^√π]))(?={_GLUED}*\d)(?:(?!=){_GLUED})++(?!=)"
# Words that change a number are part of it. After a noun, "minus" is no sign, so the noun is kept too.
_OPERATOR = (
    r"\b(?i:negative|(?:(?!(?:is|are|be|was|equals|of|to|gets?) )[a-z]+ )?minus|twice|double|triple|half|root"
    r"|(?:half|root|(?:square|cube) root|square|cube|third|quarter|reciprocal|inverse|opposite|factorial|log\w*"
    r"|(?:co)?sine|tangent)s? of) (?:the )?|负|零下|\d{0,9}根号|\d{1,9}分之"
)
QUANTITY = re.compile(rf"(?:{_OPERATOR}){{0,3}}(?:{_MATH}|{_FORMULA}|{_NUMBER})")
PROSE = re.compile(r"(?<![\\\w{])[a-zA-Z']{2,},? +[a-zA-Z']{2,}\b|^\W*[a-zA-Z]+ [a-z]{2,}\b|[一-鿿]")
_REASON = re.compile(
    r",? +(?:because|since|(?:just )?as|which|when|so(?! on\b)|given|i\.e|where(?![ $\\(]+[a-zA-Z]\b))\b.*"
    r"| \((?!or\b)[a-z.]{2,} (?:[^()]|\([^()]*\))*\)?|(?<=[\w$]), not [^,]+$|[，,](?:因为|其中).*",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"(?i)^(?:(?:so|hence|therefore|thus|then|just|simply|indeed|exactly|equal to|approximately|about),? )+"
)
_GUESS = re.compile(
    r"\b(?:or|maybe|perhaps|wait|actually|but(?! let)|wrong|incorrect|mistake|no it)\b|或", re.IGNORECASE
)
DOUBT = re.compile(
    r"\b(?:not|never|cannot|or|either|between|than|least|most|maybe|perhaps|might|could be|if|unless|wrong"
    r"|incorrect)\b|n't|不[是到能会等够足止]|或|可能|也许|如果|[大小多少]于|超过|至[少多] ?\d",
    re.IGNORECASE,
)
_VALUE = rf"\W{{0,3}}(?:\d|(?!one)(?:{NUMBER_WORD})\b)"
_SECOND_ANSWER = re.compile(
    rf"(?:[,;] (?:and|while|whereas)|\(and|\bas is|\b(?:also|otherwise|alternatively)(?: be)?"
    rf"|\b(?:(?:an)?other|second|alternative)(?: \w+)? (?:is|being)) {_VALUE}|另一.{{0,4}}\d"
    rf"|\d\W? (?:\w+ )?(?:also|too|as well|otherwise)\b|\bwhen\b.{{0,80}}(?:\bwhen\b|(?:[,;]|\band) {_VALUE})"
)
_VERB = re.compile(r"\b(?:is|are|be|equals|was|(?:cost|make|give|leave|hold)s?(?= \W?\d))\b|[:=：是为有共剩了要得]")
_CLAUSE = re.compile(r"([,;] +|[，；]| +[—–] +| - (?=[a-z]{3})|—| (?=and ))")
# Words that leave a value as it is: "in all", but not "and a half".
_REMARK = re.compile(
    r"(?!(?:and )?(?:an? |one )?(?:plus|minus|times|divided|multiplied|at (?:least|most)|half|third|quarter|so on"
    rf"|possibly|up\b|in (?:thous|[mb]illi)|(?:above|below|more|less|over)$"
    rf"|(?:{NUMBER_WORD})\b(?! (?:for|per|each|of|in|way)\b)|[不至以约多半]))"
    r"(?:and )?(?:(?:I|a|[a-zA-Z']{2,}) (?:I|a|[a-zA-Z']{2,})\b|(?:[a-z]+ly|altogether|total|overall|done|indeed|then)$"
    r"|(?:thanks|QED)$|[一-鿿]{2})"
)
_PREMISE = re.compile(r"(?i)when|since|as |with|for |given|after|because|当|因为|由于")
_LETTER_UNIT = re.compile(r"^([\d.,]+) ([mgshL])$")


def result_of(sentence: str) -> str:
    """Doubts stay in, and so equal no gold. Several results come as a list."""
    if sentence.isdigit():
        return sentence
    sentence = sentence.replace(" as well as ", " and ")
    if has_second_answer(sentence):
        return sentence
    # In "A box holds 12, so five hold 60" the first number is a step.
    step, _, conclusion = sentence.rpartition(" so ")
    if PROSE.search(QUANTITY.split(step)[0]) and QUANTITY.search(conclusion) and not conclusion.startswith("far"):
        sentence = conclusion
    if not _GUESS.search(sentence):
        sentence = _REASON.sub("", sentence)
    pieces = _CLAUSE.split(_LEAD_IN.sub("", sentence).strip())
    while len(pieces) > 1 and _is_remark(pieces[-1]) and QUANTITY.search("".join(pieces[:-2])):
        del pieces[-2:]
    sentence = "".join(pieces)
    if DOUBT.search(sentence):
        return sentence
    # "The least is 2 and the greatest is 9" has two results, and neither is the answer alone.
    clauses = split_outside(sentence, re.compile(r",? and |[;，；]"))
    if _PREMISE.match(sentence) or not all(_VERB.search(part) and QUANTITY.search(part) for part in clauses):
        clauses = [sentence]
    # Outside mathematics, a spaced letter is a unit.
    return ", ".join(_LETTER_UNIT.sub(r"\1 \\text{\2}", _from_quantity(clause)) for clause in clauses)


def has_second_answer(sentence: str) -> bool:
    first = QUANTITY.search(sentence)
    return bool(first and _SECOND_ANSWER.search(sentence, first.end()))


def _is_remark(clause: str) -> bool:
    if not _REMARK.match(clause) or _GUESS.search(clause):
        return False
    # A number may describe the result ("the cost of 3 pens"), but a statement about one is another result.
    describes = re.match(r"(?:the|for|in|at the|after) .*(?:\bof |[a-z]$)", clause) and not _VERB.search(clause)
    return bool(describes or not QUANTITY.search(clause))


def _from_quantity(clause: str) -> str:
    """From the first quantity after the last verb."""
    starts = [quantity.start() for quantity in QUANTITY.finditer(clause)]
    if not starts:
        return clause
    verb_end = max((verb.end() for verb in _VERB.finditer(clause) if verb.end() <= starts[-1]), default=0)
    start = next(at for at in starts if at >= verb_end)
    # A clause that opens with a quantity states it, unless a verb leads straight to another: "7 pens cost $42".
    leads_on = clause[:verb_end][-1:].isalpha() and not re.search(r"[a-z]", clause[verb_end:start])
    if not (leads_on or PROSE.search(clause[: starts[0]])):
        return clause
    # The brackets of a tuple or a matrix open before its first number.
    return clause[len(clause[:start].rstrip("([")) if "," in clause[start:] else start :]
