"""Reads a call's name and arguments as a model sent them, before middleware or any rule sees the call."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from skillrack.core.schema.traversal import format_path
from skillrack.core.scope import Scope
from skillrack.support import jsondata, limits
from skillrack.support.errors import ToolError, invalid_arguments
from skillrack.support.jsondata import JsonObject

Arguments = Mapping[str, Any] | str | None

_SEND_AN_OBJECT = 'Send one JSON object, such as {"name": "value"}.'

_NAME = re.compile(r"[\w-]+")
# What the servers of open-weight models leave of a chat template. No tool's name can contain any of it.
_TEMPLATE_TEXT = re.compile(
    r"""<\|(?:start|channel|constrain)\|>\s*(?:assistant|commentary|analysis|final|json)+\b
    | (?:function)?<[^<>=\s]+> | </\w+                                     # function<|tool_sep|>, </arg_value>
    | \[CALL_ID\]\w+ | \[/?[A-Z_]+\]                                       # [TOOL_CALLS], [ARGS]
    | (?:\b(?:commentary\ )?to=)?\b(?:functions?|tools?|default_api)[.:/=] # to=functions.name, <function=name>
    | :\d+\b | \(\) | (?:`|(?<=\w)\s)json\b | [<>"'`]                      # name:0, name(), ```json
    """,
    re.VERBOSE,
)
_MAX_TEMPLATE_CHARS = 300


def parse_name(scope: Scope, name: str) -> str:
    """Return `name` without a chat template's text, if what remains is one word and nothing else can be meant.

    The caller looks the result up like any other name, so a repair reaches nothing that the plain name would not.
    """
    if name.isidentifier() or len(name) > _MAX_TEMPLATE_CHARS or _NAME.fullmatch(name):
        return name
    plain = _TEMPLATE_TEXT.sub(" ", name).strip()
    if not _NAME.fullmatch(plain):
        return name
    # "tools.search" may also mean the tool "search" of a server named "tools".
    others = (f"{word}{separator}{plain}" for word in words_of_name(name) for separator in ("_", "__"))
    return name if any(map(scope.find, others)) else plain


def words_of_name(name: str) -> list[str]:
    return _NAME.findall(name[:_MAX_TEMPLATE_CHARS])


def parse_arguments(arguments: Arguments) -> JsonObject:
    """Return a private copy of a mapping, or of an object in JSON text, as plain JSON. Raises `invalid_arguments`."""
    if arguments is None:
        return {}
    try:
        value = _parse(arguments) if isinstance(arguments, str) else arguments
        if type(value) is not dict and not isinstance(value, Mapping):
            raise ToolError("invalid_arguments", "The arguments are not a JSON object.", hint=_SEND_AN_OBJECT)
        copied: JsonObject = jsondata.copy(value) if value is arguments else dict(value)
    except jsondata.NotJsonError as error:
        raise invalid_arguments([(format_path(tuple(error.path)), f"it {error.reason}")]) from None
    return copied


def _parse(text: str) -> Any:
    if len(text) > limits.MESSAGE_BYTES:
        raise jsondata.NotJsonError(f"is larger than the limit of {limits.format_size(limits.MESSAGE_BYTES)}")
    try:
        value = jsondata.parse(text, strict=False) if text.strip() else None
    except json.JSONDecodeError as error:
        if len(text) <= jsondata.MAX_PYTHON_CHARS:
            with suppress(json.JSONDecodeError):
                return jsondata.parse(jsondata.from_python(_without_template_text(text)), strict=False)
        is_cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        what = "they are cut off" if is_cut_off else f"{error.msg} at line {error.lineno}, column {error.colno}"
        raise ToolError(
            "invalid_arguments", f"The arguments are not valid JSON: {what}.", hint=_SEND_AN_OBJECT
        ) from None
    # Some models encode the object twice.
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return _parse(value)
    return {} if value is None else value


def _without_template_text(text: str) -> str:
    """Return the object in `text`, if all that surrounds it is a chat template's text or a code fence."""
    start, end = text.find("{"), text.rfind("}") + 1
    around = f"{text[:start]} {text[end:]}"
    is_wrapped = 0 <= start < end and len(around) <= _MAX_TEMPLATE_CHARS and _TEMPLATE_TEXT.sub(" ", around).isspace()
    return text[start:end] if is_wrapped else text
