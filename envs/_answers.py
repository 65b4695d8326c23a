"""Finds the final answer in a text, and says whether two answers are the same."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from envs._cpu_time import OutOfTime, cpu_limit

ASK_REASONING = "Reason briefly in <think> </think> tags, then give only the answer in <action> </action> tags."
ASK_JUDGED = "Reason in <think> </think> tags, then give your answer in <action> </action> tags."
ASK_BARE = "Reply with the answer alone."

# A final marker overrules a box before it. "We check the answer: ..." does not.
_FINAL_MARKER = re.compile(r"(?im)(^[^\w\n]*(the )?|final )answer( is)?(\*\*)?:|(?<!#)####(?= +[-$]?\d\S* *$)")
_ANY_MARKER = re.compile(r"(?i)\banswer(( is)?(\*\*)?:| is(?=\s))")
_LINE = re.compile(r"(?:\s|\*\*|\$\$(?=\s)|\\\[(?=\s))*(.*)")  # the first one with more than an opening mark
_FULL_STOP = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])\. +(?=[A-Z])")  # but not in "B. Venus" or "St. Louis"
_JOINS = re.compile(r"[\s$\\()\[\]]*(,? ?and|,? ?or|,)[\s$\\()\[\]]*(\w ?= ?)?")  # two values of one answer
_WRAPPED = re.compile(r"\$\$(.+)\$\$|\$(.+)\$|`(.+)`|\\\((.+)\\\)|\\\[(.+)\\\]|\\(?:text|textbf|mathrm)\{([^{}]+)\}")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # the digits and signs of East Asian keyboards

_NUMBER = r"[-+\N{MINUS SIGN}]?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_VALUE = re.compile(rf"\\\(.+?\\\)|\\\[.+?\\\]|\$\$.+?\$\$|\$[^$ ]([^$]*[^$ ])?\$(?!\d)|(?<!\w){_NUMBER}(/\d+)?%?")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin\b|cos\b|tan\b|log\b|exp\b)[a-zA-Z]{3,}")
_SCALE = r"hundred|thousand|\w+illion"
_UNITS = re.compile(rf"(?<=[\d}}$)%])( (?!(and|but|so|then|or|is|pi|{_SCALE})\b)[a-z/]{{2,}}){{1,4}}$")
_EXPLANATION = re.compile(r",? (?:because|since|which) | \((?=[^)]*(?<![\\a-z])[a-z]{4})")
_ARITHMETIC = re.compile(r"[\d.]+( ?([-+*\N{MULTIPLICATION SIGN}]|\\times|\\cdot) ?[\d.]+)+")
_AS_LATEX = {  # spellings that math-verify would misread
    r"(?<=\d)[eE]\+?(-?\d{1,3})\b": r" \\times 10^{\1}",
    r"(?<=\d) (?=\d{3}\b)": "",
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",
    r"(?<=\d) (?=\d)": ", ",
    r"(?<![\\a-z])pi\b": r"\\pi",
    r"√(\d+|\w|\(.*?\))": r"\\sqrt{\1}",
    r"\*\*": "^",
    r"[°€£]|\\[()\[\]]": "",
}
_BE = "is|are|was|were"
_FILLERS = {*_BE.split("|"), "a", "an", "the", "it", "he", "she", "they", "that", "this", "s", "called", "named"}
_DOUBT = re.compile(r"\b(no|not|cannot|never|neither|nor|or|if|unless|except)\b|n't")
_SECONDS = 4  # of CPU time to read and compare an answer, which is wrong if it needs more
_LONGEST_MATH = 2000  # characters. Of a longer answer, only the end is read


def final_answer(text: str) -> str:
    """In the last answer tags: the last box, or the sentence after the last `Answer:` or `####`, or else all."""
    if text.isdecimal():  # for speed, since most answers of a large table are so
        return text
    tagged = re.findall(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>", text)
    text = (tagged[-1] if tagged else text).strip()
    last = len(text.rstrip("* \t\r\n"))
    markers = [marker.end() for marker in _FINAL_MARKER.finditer(text) if marker.end() < last]
    if "\\boxed{" in text[max(markers, default=0) :]:
        return _boxed(text[max(markers, default=0) :])
    markers = markers or [marker.end() for marker in _ANY_MARKER.finditer(text) if marker.end() < last]
    if not markers:
        return text
    line = _LINE.findall(text, markers[-1])[0]
    return re.sub(r"\*\*\.?$", "", _FULL_STOP.split(line)[0].strip()).strip()


def _boxed(text: str) -> str:
    """The last box, with those that a comma, "and" or "or" joins to it. It is empty if the text ends inside it."""
    values: list[str] = []
    for piece in reversed(text.split("\\boxed{")[1:]):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", piece):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        if depth or (values and not _JOINS.fullmatch(piece, brace.end())):
            break
        values.insert(0, piece[: brace.start()].strip())
    return ", ".join(dict.fromkeys(values))


def plain(text: str) -> str:
    """Without the differences that an editor makes unseen: in spaces, and in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def canonical(answer: str) -> str:
    """Two answers are the same text if these are equal."""
    text = _unwrapped(answer).casefold().replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text)  # as pandas writes a whole number
    return re.sub(r"(?<![\w,]) | (?!\w)|(?<=,) (?!\d{3})", "", text)  # a space counts only between words or numbers


def _unwrapped(answer: str) -> str:
    """Without a final full stop, bold marks, or the marks of code or mathematics around it."""
    text = plain(answer).translate(_FULL_WIDTH)
    for _ in range(3):  # as in **$\text{B}$**.
        text = (text.removesuffix(".").removeprefix("**").removesuffix("**") or text).strip()
        wrapped = _WRAPPED.fullmatch(text)
        if wrapped:
            text = wrapped[wrapped.lastindex or 0].strip()
    return text


def is_stated(answer: str, gold: str, question: str) -> bool:
    """Whether one sentence puts `gold` among the question's own words, as in "The capital is Havana."

    Any other word could be a second guess, so it makes the answer wrong. A reply thus never fits two rival answers.
    """
    text, wanted = _as_prose(answer), _as_prose(gold)
    sentences = [sentence for line in question.splitlines() for sentence in _FULL_STOP.split(line)]
    asked = _as_prose(" ".join(sentence for sentence in sentences if "?" in sentence) or question)  # not its passage
    allowed = _FILLERS | _words(asked)
    if _words(wanted) <= allowed:  # as in "Havana or Lima?", whose words would let a reply name both
        allowed = _FILLERS

    named = rf"(?:the |an? )?{re.escape(wanted)}"
    verbs = "|".join([_BE, *re.findall(r"\bwho (\w+)", asked)])
    at_end = re.fullmatch(rf"([\w', -]+?)(?: (?:{_BE}|called|named|by|in|on|at)|'s) {named}", text)
    at_start = re.fullmatch(rf"{named}((?: (?:{verbs}) [\w', -]+)?)", text)
    rests = [found[1] for found in (at_end, at_start) if found]
    return any(_words(rest) <= allowed and not _DOUBT.search(rest) for rest in rests)


def _as_prose(text: str) -> str:
    without_marks = re.sub(r'\*\*|["\u201c\u201d]', "", text.replace("\u2019", "'"))
    return _unwrapped(without_marks).casefold().removesuffix("!")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def letter_in(answer: str, choices: Sequence[str] = ()) -> str | None:
    """The letter that an answer picks: `B`, `(b)`, `B) Venus`, or the text of one choice."""
    text = _unwrapped(answer.replace("**", ""))
    alone = re.fullmatch(r"(?i)(?:option |choice )?\(?([a-z])\)?", text)
    if alone and alone[1].upper() in ascii_uppercase[: len(choices) or None]:
        return alone[1].upper()
    first = re.match(r"\(?([A-Z])[).,:] ", text)
    lists_several = first and set(re.findall(r" \(?([A-Z])(?:\)|,|$)", text)) - {first[1]}
    return letter_of_text(answer, choices) or (first[1] if first and not lists_several else None)


def letter_of_text(answer: str, choices: Sequence[str]) -> str | None:
    wanted = canonical(answer)
    found = [letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if canonical(choice) == wanted]
    return found[0] if len(found) == 1 else None


def is_number(answer: str) -> bool:
    """Perhaps with a currency, a percent or a degree sign."""
    text = re.sub(r"\\[!,]|[{}]", "", _unwrapped(answer))
    return bool(re.fullmatch(rf"(\\?\$ ?)?{_NUMBER} ?(\\?%|°|\^\\circ)?", text))


def is_math(answer: str) -> bool:
    """A number or a formula. Words, and names, dates or times such as H2O, 2024-02-01 or 12:30, are text."""
    is_name = re.search(r"[A-Z]\d|^\d+([-:]\d+)+$|^\d+([./]\d+){2,}$", answer) and not is_number(answer)
    return bool(re.search(r"[\d\\^=π]", answer)) and not is_name and not _has_words(answer)


def _has_words(text: str) -> bool:
    return bool(_WORD.search(re.sub(r"\\(text\w*|mbox|mathrm|begin|end) ?\{[^{}]*\}", "", text)))


def same_math(answer: str, gold: str) -> bool:
    """By math-verify. The time limit needs a process's main thread."""
    given = _stated(answer[-_LONGEST_MATH:])
    wanted = _stated(gold) or gold
    if not given or (is_number(gold) and _ARITHMETIC.fullmatch(given)):  # "59 + 63" only repeats the question
        return False
    import math_verify  # noqa: F401  # before the time limit starts

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own limit, in wall time, is off
    pairs = {(wanted, given), (re.sub(r"\\?%", "", wanted), re.sub(r"\\?%", "", given))}  # 12.5% is 0.125, or 12.5
    try:
        with cpu_limit(_SECONDS):
            return any(_verify(_parse(first), _parse(second)) for first, second in pairs)
    except OutOfTime:
        return False


def _parse(text: str) -> list[Any]:
    """A sympy expression if it can be read, and then the text."""
    from math_verify import LatexExtractionConfig, parse

    for spelling, latex in _AS_LATEX.items():
        text = re.sub(spelling, latex, text)
    return parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], parsing_timeout=None)


def _verify(wanted: list[Any], given: list[Any]) -> bool:
    """math-verify rounds to 6 decimal places, so very small and very large numbers are compared by their ratio."""
    from math_verify import verify

    numbers = [getattr(values[0], "rhs", values[0]) for values in (wanted, given) if values]
    if len(numbers) == 2 and all(getattr(number, "is_number", False) for number in numbers):
        size = abs(numbers[0].doit().evalf())
        if size.is_finite and size.is_positive and not 1e-3 < size < 1e15:
            return verify(_parse("1"), numbers[1].doit() / numbers[0].doit(), timeout_seconds=None)
    return verify(wanted, given, timeout_seconds=None)


def _stated(answer: str) -> str:
    """The value in an answer, without its unit. In prose that is the last one, with any that are joined to it."""
    text = re.sub(r"(?<!\S)\*\*|\*\*(?![\w(-])", "", _unwrapped(answer))  # bold marks, but not a power
    bare = _UNITS.sub("", _EXPLANATION.split(text)[0])
    if not _has_words(bare) and not re.search(r"\b(is|be|it) ", bare):
        return _unwrapped(bare)
    values = list(_VALUE.finditer(text))
    if not values:
        return ""
    first = len(values) - 1
    while first and _JOINS.fullmatch(text, values[first - 1].end(), values[first].start()):
        first -= 1
    before, after = text[: values[first].start()], text[values[-1].end() :]
    is_finished = not after or answer.rstrip("* \n").endswith((".", "!"))
    if not is_finished or before.endswith((" not ", " than ")) or re.match(f" ({_SCALE})", after):
        return ""
    return ", ".join(_unwrapped(value[0]) for value in values[first:])
