"""What a row of a table asks, and what it accepts. A row that cannot be read is refused with ValueError."""

import ast
import hashlib
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from envs import Message, _answers
from envs._tables import as_text

# Without --env_args, the first of these columns that a row has.
_QUESTION = ("question", "problem", "prompt", "messages", "conversations", "conversation", "instruction", "query")
_ANSWER = ("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "correct_answer", "answers.text")
_CHOICE_ANSWER = ("answerkey", "correct", "label")
_SOLUTION = ("solution", "rationale", "completion")
_REPLY = ("response", "output")  # beside an answer, these may be a model's wrong try
_CONTEXT = ("body", "passage", "context", "input")
_CHOICES = ("choices.text", "choices", "options")  # the first as in ARC
_FIRST_CHOICE = ("option a", "option_a", "optiona", "choice a", "choice_a", "choicea", "a")  # a column each
_MEDIA = ("image", "images", "video", "videos", "audio")

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w. -]*)\}")
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{(.*,)?\s*['"](role|from)['"]:""", re.DOTALL)
# numpy prints a list without commas, and as array([...], dtype=object) inside another. Texts are matched to skip them.
_NUMPY = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\]}\d.])(\s+(?=['"\[{\da-]))?|array\(|,\s*dtype=\S*?\)""")


@dataclass(frozen=True)
class Columns:
    """What --env_args says of the columns. Their letter case is ignored."""

    question: str  # a column, or a template of columns
    answer: str
    hint: str
    has_own_checker: bool  # which gets the whole row, and takes an answer of any kind

    @cached_property
    def of_question(self) -> list[str]:
        fields = [field for field in _FIELD.findall(self.question) if field]
        return [name.strip().lower() for name in fields or ([self.question] if self.question else _QUESTION)]


@dataclass(slots=True)
class Row:
    place: str  # such as "line 3"
    stem: str = ""  # the digest of the question without its choices, which is the default id and draws the split
    text: str = ""  # the whole question. A chat's messages are joined
    chat: tuple[Message, ...] = ()  # the question, if it has roles
    tools: tuple[Message, ...] = ()
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # any of them is right
    demonstration: tuple[Message, ...] = ()  # the replies as written
    id: str = ""
    hint: str = ""
    split: str = ""
    type: str = "all"
    stored: dict[str, Any] | None = None  # for a user's own checker


class Cells(dict[str, Any]):
    """A row's cells by their names in lower case. The parts of an object are cells too, such as `choices.text`."""

    def __init__(self, stored: dict[str, Any], used: set[str]) -> None:
        self.stored = stored
        self._used = used
        for column, cell in stored.items():
            name = column.strip().lower()
            if self.get(name, cell) not in (cell,):  # `in` takes a NaN for itself
                raise ValueError(f'"{column}" appears twice, in some letter case. Keep one.')
            self._add(name, cell)

    def _add(self, name: str, cell: Any) -> None:
        self[name] = cell
        parts = _unpacked(cell, "{")
        for key in parts if isinstance(parts, dict) else ():
            self._add(f"{name}.{key}".lower(), parts[key])

    def first(self, *names: str) -> str:
        return next(filter(self.__contains__, names), "")

    def take(self, name: str) -> Any:
        """The cell or None. Its column now counts as used."""
        name = name.strip().lower()
        self._used.add(name)
        return self.get(name) if name else None

    def text(self, name: str) -> str:
        return as_text(self.take(name), name, False)


def read(place: str, cells: Cells, columns: Columns, lists_are_text: bool) -> Row:
    media = "" if columns.question else cells.first(*_MEDIA)
    if cells.take(media) not in (None, "", [], "[]"):
        raise ValueError(
            f'the column "{media}" holds pictures or sound, and the student reads only text. '
            f"If the questions are whole without it: --env_args.question {cells.first(*_QUESTION)}"
        )
    row = Row(place, stored=cells.stored if columns.has_own_checker else None)
    choices = _choices(cells, columns)
    row.choices = tuple(choices.values())
    _read_question(row, cells, columns)

    answer = columns.answer or cells.first(*_ANSWER, "answers", *(_CHOICE_ANSWER if choices else ()))
    cell = cells.take(answer)
    _read_answer(row, _unpacked(cell, ("['", '["', "[]")) if lists_are_text else cell, answer)  # not the range [1, 2]
    letters = dict(zip(choices, ascii_uppercase, strict=False))
    row.answers = tuple(letters.get(answer, answer) for answer in row.answers)
    solution = cells.first(*_SOLUTION, *(() if answer else _REPLY))
    if solution and not (row.chat and row.demonstration):
        _read_solution(row, cells.take(solution), gives_answer=solution == "solution" and not answer)

    row.id = cells.text("id")
    row.hint = cells.text(columns.hint or "hint")
    row.split = sys.intern(cells.text("split").lower())
    if not row.split and cells.get("extra_info.split") == "test":  # verl's, whose other values say nothing
        row.split = "test"
    row.type = sys.intern(cells.text("type").lower() or "all")
    return row


def digest(text: str) -> str:
    return hashlib.sha256(_answers.plain(text).encode()).hexdigest()[:16]


def _read_question(row: Row, cells: Cells, columns: Columns) -> None:
    lettered = "\n".join(f"{ascii_uppercase[index]}) {choice}" for index, choice in enumerate(row.choices))

    def shown(name: str) -> str:
        if name not in cells:
            has = ", ".join(cells)[:200]
            raise ValueError(f'it needs the field "{name}". It has: {has}. To name another: --env_args.question COLUMN')
        if lettered and name in _CHOICES:
            return lettered
        if isinstance(cells[name], dict):
            raise ValueError(f'"{name}" is an object. Name its part: --env_args.question {name}.PART')
        return _shown(cells.take(name))

    if _FIELD.search(columns.question):  # a match without a name is a doubled brace
        stem = _FIELD.sub(lambda field: shown(field[1].strip().lower()) if field[1] else field[0][0], columns.question)
        chat = ""
    else:
        stem = shown(cells.first(*columns.of_question) or columns.of_question[0])
        chat = next((name for name in columns.of_question if name in cells and _messages(cells[name])), "")
    stem = as_text(stem, "question")

    for name in () if chat or columns.question else filter(cells.__contains__, _CONTEXT):
        context = _shown(cells.take(name))
        is_repeated = context in stem and len(context.split()) > 2  # a word or two may be there by chance
        if context and not is_repeated:
            stem = f"{stem}\n\n{context}" if name == "input" else f"{context}\n\n{stem}"
    row.stem = digest(stem)
    row.text = stem
    if chat:  # it is the whole prompt, of which a `question` beside it may be a part
        messages = _messages(cells.take(chat))
        row.text = as_text(_shown(messages), chat)
        if messages[0]["role"] != "system" and cells.text("system"):
            messages.insert(0, {"role": "system", "content": cells.text("system")})
        row.chat, row.demonstration = _before_replies(messages)

    if lettered and _answers.plain(lettered) not in _answers.plain(row.text):
        row.text += f"\n{lettered}"
        row.chat = followed_by(row.chat, lettered)
    tools = _unpacked(cells.get("tools"))
    if isinstance(tools, list) and all(isinstance(_unpacked(tool), dict) for tool in tools):
        cells.take("tools")
        row.tools = tuple(map(_unpacked, tools))


def _read_answer(row: Row, cell: Any, name: str) -> None:
    messages = _messages(cell)
    if messages:
        cell = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
    listed = cell if isinstance(cell, list) else [cell]
    if row.stored and any(isinstance(answer, list | dict | bytes) for answer in listed):
        return  # only the user's checker can read it
    texts = [as_text(answer, name, False) for answer in listed]
    row.answers = tuple(filter(None, map(_answers.final_answer, texts)))
    is_worked = row.answers and len(texts[0].split()) > len(row.answers[0].split()) + 1  # as in GSM8K
    if is_worked and not row.demonstration:
        row.demonstration = ({"role": "assistant", "content": texts[0]},)


def _read_solution(row: Row, cell: Any, gives_answer: bool) -> None:
    if _messages(cell):
        row.demonstration = tuple(_messages(cell))
        return
    solution = _shown(cell[:1] if isinstance(cell, list) else cell)
    if gives_answer and ("\\boxed{" in solution or _answers.is_math(solution)):  # as in MATH
        row.answers = tuple(filter(None, [_answers.final_answer(solution)]))
    if solution and solution not in row.answers:
        row.demonstration = ({"role": "assistant", "content": solution},)


def _unpacked(cell: Any, starts: str | tuple[str, ...] = ("[", "{")) -> Any:
    """A spreadsheet holds a list or an object as text, in the spelling of JSON, Python or numpy."""
    if not (isinstance(cell, str) and cell.startswith(starts)):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), cell))
    return cell


def _shown(cell: Any) -> str:
    """A cell as one text. A chat loses its last reply. Ids are digests of this, so it must not change."""
    messages = _messages(cell)
    if messages:
        texts = [(message["role"].title(), message["content"].strip()) for message in _before_replies(messages)[0]]
        is_dialogue = any(role == "Assistant" for role, _ in texts)
        return "\n\n".join(f"{role}: {text}" if is_dialogue else text for role, text in texts if text)
    if isinstance(cell, list | dict):
        return "\n".join(map(_shown, cell.values() if isinstance(cell, dict) else cell))
    return as_text(cell, "a cell", False)


# Chats


def _messages(cell: Any) -> list[Message]:
    """The messages of a cell that is a chat, as chat templates take them. Any other cell has none."""
    if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
        cell = _unpacked(cell)
        if isinstance(cell, str):  # shown as it is, it would give its replies away
            raise ValueError(f"this chat is neither JSON nor a Python list: {cell[:60]}")
    is_chat = isinstance(cell, list) and all(isinstance(m, dict) and ("role" in m or "from" in m) for m in cell)
    return [_message(message) for message in cell] if is_chat else []


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}  # Parquet pads with None
    role = str(message.pop("from", message.get("role"))).lower()
    content = message.pop("value", message.get("content", ""))
    if role == "function_call":  # ShareGPT's
        role, content, message["tool_calls"] = "assistant", "", [{"type": "function", "function": _unpacked(content)}]
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        others = [part.get("type", "picture") for part in parts if part.get("text") is None]
        if others:
            raise ValueError(f'a message has a part of the type "{others[0]}", and the student reads only text.')
        content = "\n".join(str(part["text"]) for part in parts)
    return message | {"role": _ROLES.get(role, role), "content": str(content).encode(errors="replace").decode()}


def _before_replies(messages: list[Message]) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The prompt, and the replies that end the chat."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return tuple(messages[:end]), tuple(messages[end:])


def followed_by(chat: tuple[Message, ...], text: str) -> tuple[Message, ...]:
    if not (chat and text):
        return chat
    if chat[-1]["role"] != "user":
        return (*chat, {"role": "user", "content": text})
    return (*chat[:-1], chat[-1] | {"content": f"{chat[-1]['content']}\n{text}"})


# Choices


def _choices(cells: Cells, columns: Columns) -> dict[str, str]:
    """2 to 26 choices by the table's own labels, from one column or from a column each."""
    name = cells.first(*_CHOICES)
    listed = _unpacked(cells.get(name)) if name else _choice_columns(cells, columns)
    labels = cells.get("choices.label")
    if isinstance(listed, str):
        listed = _split_choices(listed)
    elif isinstance(listed, dict) and all(len(str(label)) == 1 for label in listed):
        labels = list(listed)
        listed = list(listed.values())
    if not isinstance(listed, list) or not 2 <= len(listed) <= 26 or any(isinstance(c, list | dict) for c in listed):
        return {}
    cells.take(name)
    texts = [_shown(choice) for choice in listed]
    marks = [re.match(rf"\(?{letter}(\)|\.\s)", text) for letter, text in zip(ascii_uppercase, texts, strict=False)]
    if all(marks):  # they have their letters already
        texts = [mark.string[mark.end() :].strip() for mark in marks if mark]
    if not isinstance(labels, list) or len(set(map(str, labels))) != len(texts):
        labels = list(ascii_uppercase)
    return dict(zip(map(str, labels), texts, strict=False))


def _choice_columns(cells: Cells, columns: Columns) -> dict[str, Any] | None:
    first = cells.first(*_FIRST_CHOICE)
    if not first or first in columns.of_question:  # a template shows them in its own way
        return None
    names = list(takewhile(cells.__contains__, (first[:-1] + letter for letter in ascii_lowercase)))
    answer = cells.take(columns.answer or cells.first(*_ANSWER, *_CHOICE_ANSWER))
    if first == "a" and len(names) < 4 and not _answers.letter_in(_shown(answer)):
        return None  # such as the coefficients of an equation
    return {name[-1].upper(): cells[name] for name in names if _shown(cells.take(name))}


def _split_choices(text: str) -> list[str]:
    """`A) Mars B) Venus`, or `Mars|Venus` with a bar, a semicolon or a line break."""
    rest = f" {text}"
    pieces = []
    for letter in ascii_uppercase:
        label = re.search(rf"[\s|;]\(?{letter}(\)|\.\s)", rest)
        if not label:
            break
        pieces.append(rest[: label.start()].rstrip(" ;|"))
        rest = rest[label.end() :]
    if pieces and not pieces[0].strip():
        return [*pieces[1:], rest]
    return next((text.strip(f" {mark}").split(mark) for mark in "\n|;" if mark in text), [])
