"""The HTTP headers that repeat parts of a modern request, so that a proxy can route it without reading the body."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from skillrack.core.schema.traversal import children
from skillrack.support.jsondata import JsonObject

VERSION = "mcp-protocol-version"
SESSION_ID = "mcp-session-id"
METHOD = "mcp-method"
NAME = "mcp-name"
PARAM_PREFIX = "mcp-param-"

NAME_FIELDS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
"""For each method that has a `Mcp-Name` header, the field of its params that the header repeats."""

_Path = tuple[str, ...]
ParamHeaders = dict[_Path, str]
"""Maps the path of an argument to the name of its header."""

_ANNOTATION = "x-mcp-header"
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_SAFE_VALUE = re.compile(r"(?:[!-~](?:[ -~]*[!-~])?)?")


def encode_value(value: str) -> str:
    """Return `value` as it is if a header can hold it, and otherwise in the protocol's base64 form."""
    if _SAFE_VALUE.fullmatch(value) and not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="


def routing_headers(method: str, params: JsonObject, param_headers: ParamHeaders | None = None) -> dict[str, str]:
    """Return `Mcp-Method`, `Mcp-Name`, and a `Mcp-Param-*` for each argument in `param_headers` that has a value."""
    headers = {METHOD: method}
    if method in NAME_FIELDS and isinstance(name := params.get(NAME_FIELDS[method]), str):
        headers[NAME] = encode_value(name)
    for path, header in (param_headers or {}).items():
        value = params.get("arguments")
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, bool):
            headers[header] = "true" if value else "false"
        elif isinstance(value, str | int | float):
            headers[header] = encode_value(str(int(value) if isinstance(value, float) else value))
    return headers


def find_param_headers(input_schema: JsonObject) -> ParamHeaders:
    """Return the arguments that a tool's schema marks with `x-mcp-header`.

    Raises:
        ValueError: An annotation is invalid. The protocol then requires a client to leave the tool out.
    """
    found: ParamHeaders = {}
    seen: set[str] = set()
    for path, schema in _annotated_schemas(input_schema, ()):
        name = schema[_ANNOTATION]
        if not path:
            raise ValueError(f"{_ANNOTATION} is on a schema that is not reached through properties alone")
        where = f'{_ANNOTATION} of "{".".join(path)}"'
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ValueError(f"{where} is not a valid header name")
        if schema.get("type") not in ("string", "integer", "boolean"):
            raise ValueError(f"{where} is on a property that is not a string, an integer or a boolean")
        if name.lower() in seen:
            raise ValueError(f"{where} repeats the header name of another property")
        seen.add(name.lower())
        found[path] = PARAM_PREFIX + name.lower()
    return found


def without_header_marks(schema: Any) -> Any:
    """Return a copy of a schema without `x-mcp-header` on any of its properties."""
    if not isinstance(schema, dict):
        return schema
    unmarked = {keyword: value for keyword, value in schema.items() if keyword != _ANNOTATION}
    if isinstance(properties := schema.get("properties"), dict):
        unmarked["properties"] = {name: without_header_marks(child) for name, child in properties.items()}
    return unmarked


def _annotated_schemas(schema: JsonObject, path: _Path | None) -> Iterator[tuple[_Path | None, JsonObject]]:
    """The path is None below any keyword other than `properties`."""
    if _ANNOTATION in schema:
        yield path, schema
    for steps, child in children(schema):
        below = (*path, str(steps[1])) if path is not None and steps[0] == "properties" else None
        yield from _annotated_schemas(child, below)
