"""Native tool calls: reading them from a reply, in the formats of Qwen and Llama 3.

An environment with `tools` gets each call as one line of JSON, whatever the model's own format: see `tool_call`.
transformers' `parse_response` needs a response template beside the tokenizer, which these models do not have.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

BETWEEN_RESULTS = "\n\x1e"  # in the observation of a reply that made several calls
MALFORMED = "<tool_call>malformed</tool_call>"  # the action of a reply with a call that cannot be read

_Schema = dict[str, Any]
_JSON = json.JSONDecoder(strict=False)  # models write raw line breaks into strings
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template spells them

_SEPARATOR = re.compile(r"[\s;]*")
_BARE_START = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"')
_OPENING_TAG = re.compile(r"""(?<!["'`])<tool_call>(?![ ](?:tags?\b|</tool_call>))\s*""")  # not where it is spoken of
_CLOSING_TAG = re.compile(r"\s*(?:</tool_call>|(?=<tool_call>)|\Z)")
_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>))", re.DOTALL
)
_XML_END = re.compile(r"\s*(?:</function>|(?=</tool_call>))")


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
        if _has_arguments(given):
            return _call_of(given)
    return None


def calls_in(text: str, schemas: Sequence[_Schema]) -> list[Call] | None:
    """The calls in a reply without its reasoning, or None if one is malformed.

    They are in `<tool_call>` tags, as JSON or as Qwen3.5's XML, or else the text is nothing but JSON calls (Llama).
    """
    parameters = {schema["function"]["name"]: schema["function"].get("parameters") or {} for schema in schemas}
    try:
        return _bare_calls(text, parameters) or _tagged_calls(text, parameters)
    except (ValueError, RecursionError):
        return None


def _bare_calls(text: str, parameters: dict[str, _Schema]) -> list[Call]:
    body = text.removeprefix("<|python_tag|>").strip()
    start = _BARE_START.match(body)
    is_meant_as_call = text.startswith("<|python_tag|>") or bool(start and start[1] in parameters)
    calls = []
    position = 0
    try:
        while position < len(body):
            given, position = _JSON.raw_decode(body, position)
            if not (is_meant_as_call or _has_arguments(given)):  # such as the answer {"name": "Ada"}
                return []
            calls.append(_typed(_call_of(given), parameters))
            position = _matched(_SEPARATOR, body, position).end()
    except (ValueError, RecursionError):
        if is_meant_as_call:
            raise
        return []
    return calls


def _tagged_calls(text: str, parameters: dict[str, _Schema]) -> list[Call]:
    """A body is read to its own end, so a tag inside an argument is text."""
    calls = []
    tag = _OPENING_TAG.search(text)
    while tag:
        if text.startswith("<", tag.end()):
            call, position = _xml_call(text, tag.end(), parameters)
        else:
            given, position = _JSON.raw_decode(text, tag.end())
            call = _typed(_call_of(given), parameters)
        calls.append(call)
        tag = _OPENING_TAG.search(text, _matched(_CLOSING_TAG, text, position).end())
    return calls


def _xml_call(text: str, position: int, parameters: dict[str, _Schema]) -> tuple[Call, int]:
    """The call that starts at `position`, and where it ends. Only the schema tells 5 from "5" here."""
    function = _matched(_XML_FUNCTION, text, position)
    position = function.end()
    arguments = {}
    while not _XML_END.match(text, position):
        parameter = _matched(_XML_PARAMETER, text, position)
        name, written = parameter.groups()
        arguments[name] = _value_of(written, _argument_types(parameters.get(function[1], {}), name))
        position = parameter.end()
    return Call(function[1], arguments), _matched(_XML_END, text, position).end()


def _matched(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    match = pattern.match(text, position)
    if not match:
        raise ValueError("The call is malformed.")
    return match


def _has_arguments(given: Any) -> bool:
    return isinstance(given, dict) and ("arguments" in given or "parameters" in given)  # the second is Llama's word


def _call_of(given: Any) -> Call:
    if not (isinstance(given, dict) and isinstance(given.get("name"), str)):
        raise ValueError("The call has no name.")
    arguments = given.get("arguments", given.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("The call's arguments are no object.")
    return Call(given["name"], arguments)


# The types of arguments


def _typed(call: Call, parameters: dict[str, _Schema]) -> Call:
    """In JSON too, models write "5" where the schema wants 5, and the reverse."""
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        types = _argument_types(parameters.get(call.name, {}), name)
        if isinstance(value, str) and "string" not in types:
            arguments[name] = _value_of(value, types)
        elif type(value) in (int, float) and types - {"null"} == {"string"}:
            arguments[name] = json.dumps(value)
    return Call(call.name, arguments)


def _value_of(written: str, types: set[str]) -> Any:
    """The text as a value of one of these types. If it is none, or the schema names no type, it stays text."""
    try:
        value = json.loads(_PYTHON_WORDS.get(written.strip(), written))
    except (ValueError, RecursionError):
        return written
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    kind = _JSON_TYPES.get(type(value), "null")
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else written


def _argument_types(parameters: _Schema, name: str) -> set[str]:
    return _types_of(parameters.get("properties", {}).get(name), parameters, followed=())


def _types_of(schema: Any, root: _Schema, followed: tuple[str, ...]) -> set[str]:
    """The JSON types that a schema allows. `followed` has the references that led here, since they may form a cycle."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    if schema.get("nullable"):
        types.add("null")
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    types |= {_JSON_TYPES.get(type(value), "null") for value in values}
    for alternative in [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]:
        types |= _types_of(alternative, root, followed)
    reference = schema.get("$ref")
    if reference and reference not in followed:
        target = root
        for key in reference.split("/")[1:]:  # as in #/$defs/Point
            target = target.get(key, {})
        types |= _types_of(target, root, (*followed, reference))
    return types


def as_schemas(tools: Any) -> list[_Schema]:
    """Tools in the form that templates expect. Each may be given in that form, or as its `function` alone."""
    if not tools:
        return []
    from envs import UsageError  # here, since `envs` imports this module

    problem = (
        '`tools` must be a list of JSON schemas, each with a "name". Rename an attribute that holds anything else.'
    )
    if not isinstance(tools, list | tuple):
        raise UsageError(f"{problem} It is {tools!r:.80}")
    schemas = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and "name" in function):
            raise UsageError(f"{problem} It has {tool!r:.80}")
        schemas.append({"type": "function", "function": function})
    return schemas
