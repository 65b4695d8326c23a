"""Native tool calls: reading them from a reply, and how a chat template writes them and their results.

An environment with `tools` gets each call as one line of JSON, whatever the model's own format: see `tool_call`.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

BETWEEN_RESULTS = "\n\x1e"  # in the observation of a reply that made several calls
_MARK = "@@@@"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def action(self) -> str:
        return json.dumps(self._asdict(), ensure_ascii=False)


def tool_call(action: str) -> Call | None:
    """For `step`: the call that an action makes, or None if the model wrote to the user instead.

    The name and the arguments are the model's own, so they may fit none of the tools.
    """
    with suppress(ValueError, RecursionError):
        given = json.loads(action)
        if isinstance(given, dict) and isinstance(given.get("name"), str):
            arguments = given.get("arguments", given.get("parameters"))  # the second is Llama's word
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            return Call(given["name"], arguments) if isinstance(arguments, dict) else None
    return None


def schemas_of(env: Any) -> list[dict[str, Any]]:
    """`env.tools` in the form that templates expect. It has none if that attribute holds anything but schemas."""
    tools = env.tools if isinstance(env.tools, list | tuple) else []
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        return []
    return [{"type": "function", "function": function} for function in functions]


def calls_in(text: str, schemas: Sequence[dict[str, Any]]) -> list[Call]:
    """Those in `<tool_call>` tags, as JSON or as Qwen3.5's XML, or a text that is nothing but JSON calls (Llama)."""
    if whole := tool_call(text := text.removeprefix("<|python_tag|>")):
        return [whole]
    if all(lines := [tool_call(line) for line in text.strip().split("\n")]):
        return [call for call in lines if call]
    bodies = [part.partition("</tool_call>")[0] for part in text.split("<tool_call>")[1:] if "</tool_call>" in part]
    return [call for body in bodies if (call := tool_call(body) or _xml_call(body, schemas))]


def _xml_call(body: str, schemas: Sequence[dict[str, Any]]) -> Call | None:
    if not (function := re.match(r"\s*<function=([^>]+)>", body)):
        return None
    declared = [schema["function"] for schema in schemas if schema["function"]["name"] == function[1]]
    properties = declared[0].get("parameters", {}).get("properties", {}) if declared else {}
    arguments: dict[str, Any] = {}
    for part in body.split("<parameter=")[1:]:
        name, _, value = part.partition("</parameter>")[0].partition(">")
        arguments[name] = value = value.removeprefix("\n").removesuffix("\n")
        if properties.get(name, {}).get("type", "string") != "string":  # only the schema tells 5 from "5"
            with suppress(ValueError, RecursionError):
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return Call(function[1], arguments)


class ToolFormat:
    """What one chat template puts around calls and results. `render` takes messages, and `end` ends a reply."""

    def __init__(self, render: Callable[[list[dict[str, Any]]], str], schemas: list[dict[str, Any]], end: str) -> None:
        self._render, self._schemas, self._end = render, schemas, end
        self._probe = Call(schemas[0]["function"]["name"], {"x": "y"})

    def is_readable(self) -> bool:
        """Whether the template shows the tools and their results, and writes calls that `calls_in` reads."""
        from jinja2 import TemplateError  # here, so that `envs` needs only the standard library

        try:
            shows_tools = self._probe.name in self._render([{"role": "user", "content": _MARK}])
            shows_result = self._around(self._probe, [_MARK])[1].count(_MARK) == 1
            return shows_tools and shows_result and calls_in(self.write(self._probe.action()), []) == [self._probe]
        except (TemplateError, TypeError, ValueError):
            return False

    def write(self, text: str) -> str:
        """An expert's reply, with any calls as the model would have written them."""
        written = [self._around(call, [_MARK])[0] for call in calls_in(text, self._schemas)]
        starts = [call.index("<tool_call>" if "<tool_call>" in call else "{") for call in written]
        return "\n".join(call[start:] for call, start in zip(written, starts, strict=True)) or text

    def results(self, reply: str, observation: str) -> tuple[list[str], list[str]] | None:
        """The template's pieces after a reply, and the results between them. None if the reply made no call."""
        if not calls_in(reply, self._schemas):
            return None
        results = observation.split(BETWEEN_RESULTS)
        before, after = self._around(self._probe, [_MARK])[1].split(_MARK)
        if before.endswith('"') and after.startswith('"'):  # Llama 3 writes a result as a JSON string
            results = [json.dumps(result, ensure_ascii=False)[1:-1] for result in results]
        return self._around(self._probe, [_MARK] * len(results))[1].split(_MARK), results

    def _around(self, call: Call, results: list[str]) -> tuple[str, str]:
        """The text from the user's message to the end of a call, and that from its end marker to the next reply."""
        made = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call._asdict()}]}
        answers = [{"role": "tool", "content": result} for result in results]
        text = self._render([{"role": "user", "content": _MARK}, made, *answers]).partition(_MARK)[2]
        end = text.rindex(self._end, 0, text.index(_MARK))
        return text[:end], text[end:]
