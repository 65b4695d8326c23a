"""Finds the final answer in a text, and says whether two answers are the same."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase

ASK_REASONING = "Reason briefly in <think> </think> tags, then give only the answer in <action> </action> tags."
ASK_BARE = "Reply with the answer alone."

_NUMBER = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?")
_MARKER = re.compile(r"(?i)\banswer(?: is)?(?:\*\*)?:|(?<!#)####(?= +[-$]?\d\S*\s*\Z)")
_LINE = re.compile(r"(?:\s|\*\*|\$\$(?=\s)|\\\[(?=\s))*(.*)")  # the first one with more than an opening mark
_WRAPPED = re.compile(r"\$\$(.+)\$\$|\$(.+)\$|`(.+)`|\\\((.+)\\\)|\\\[(.+)\\\]|\\(?:text|textbf|mathrm)\{([^{}]+)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", r"\dfrac": r"\frac", r"\tfrac": r"\frac", "{,}": ",", r"\!": "", r"\,": ""}
_UNIT = re.compile(r"^\\?\$ ?| ?(\\?%|°|\^\\circ|\^\{\\circ\})$")  # around a number
_SECONDS = 2  # for math-verify to read an answer, and again to compare it
_LONGEST_MATH = 2000  # characters. Of a longer answer, math-verify reads the end


def final_answer(text: str) -> str:
    """In the last answer tags and after the last `Answer:` or `####`: the last box, or else that marker's line."""
    if tagged := re.findall(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>", text):
        text = tagged[-1]
    last = len(text.rstrip("* \t\r\n"))
    markers = [marker.end() for marker in _MARKER.finditer(text) if marker.end() < last]
    after_marker = text[markers[-1] :] if markers else text
    _, box, rest = after_marker.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    if markers and (line := _LINE.match(after_marker)):
        return re.sub(r"\*\*\.?$", "", line[1].strip()).strip()
    return text.strip()


def plain(text: str) -> str:
    """Without the differences that an editor makes unseen: in spaces, and in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def canonical(answer: str) -> str | Decimal:
    """Two answers are the same text, or the same number, if these are equal."""
    text = _unwrapped(answer).casefold()
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    if _NUMBER.fullmatch(number := _UNIT.sub("", text)):
        return Decimal(number.replace(",", ""))
    return re.sub(r"(?<!\w) | (?!\w)", "", text)  # a space counts only between two words or numbers


def letter_in(answer: str, choices: Sequence[str] = ()) -> str | None:
    """The letter that an answer picks: `B`, `(b)`, `B) Venus`, `The answer is B.`, or the text of one choice."""
    text = _unwrapped(answer.replace("**", ""))
    letters = ascii_uppercase[: len(choices) or None]
    alone = re.fullmatch(r"(?i)(?:option |choice )?\(?([a-z])\)?", text)
    if alone and alone[1].upper() in letters:
        return alone[1].upper()
    if letter := letter_of_text(answer, choices):
        return letter
    picked = set(re.findall(r"^\(?([A-Z])[).:] ", text) + re.findall(r"answer is \(?([A-Z])(?:[).,:]|$)", text))
    mentioned = picked | set(re.findall(r"(?<= )\(?([A-Z])\)", text))  # an answer that lists several picks none
    return picked.pop() if len(picked) == len(mentioned) == 1 else None


def letter_of_text(answer: str, choices: Sequence[str]) -> str | None:
    wanted = canonical(answer)
    found = [letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if canonical(choice) == wanted]
    return found[0] if len(found) == 1 else None


def same_math(answer: str, gold: str) -> bool:
    """By math-verify, whose time limit needs a main thread. An answer that takes too long is wrong."""
    import math_verify

    def parsed(text: str) -> list[object]:
        is_prose = re.search(r"\\[(\[]|(?<!\\)\$|(?<![\\{])\b[a-zA-Z]{2,} [a-zA-Z]{2,} ", text)  # it is searched
        return math_verify.parse(text if is_prose else f"\\boxed{{{text}}}", parsing_timeout=_SECONDS)

    return math_verify.verify(parsed(gold), parsed(answer[-_LONGEST_MATH:]), timeout_seconds=_SECONDS)


def _unwrapped(answer: str) -> str:
    """Without a final full stop, bold marks, or the marks of code or mathematics around it."""
    text = plain(answer)
    for _ in range(3):  # as in **$\text{B}$**.
        text = (text.removesuffix(".").removeprefix("**").removesuffix("**") or text).strip()
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
    return text
