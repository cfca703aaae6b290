"""The `arguments:` of a skill's frontmatter, as a JSON Schema."""

import re
from typing import Any

from skillrack.schema.validator import Validator
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.text import BOOLEAN_WORDS, did_you_mean

_NAME = re.compile(r"[^\W\d][\w-]*")
_TYPES = {"string": "string", "integer": "integer", "number": "number", "boolean": "boolean", "array": "array"}
_TYPES |= {"object": "object", "str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_KEYS = ("type", "description", "default", "enum", "required")
_SCHEMA_KEYS = ("items", "properties", "minimum", "maximum", "minLength", "maxLength", "pattern", "format", "title")
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def flag(value: Any, key: str, default: bool) -> bool:
    if value is None:
        return default
    answer = BOOLEAN_WORDS.get(str(value).lower())
    if answer is None:
        raise DiagnosticError("skill_bad_header", f'"{key}" is {value!r}.', "Use true or false.")
    return answer


def names_in(text: str) -> list[str]:
    """The names in an `arguments:` that is one line of text. Empty if it is a usage hint, such as `<file> [flags]`."""
    words = text.replace(",", " ").split()
    return words if all(map(_NAME.fullmatch, words)) else []


def declared(arguments: Any, warnings: list[DiagnosticError]) -> tuple[dict[str, Any], list[str]]:
    """Each argument's schema, and the names of those that are required."""
    if isinstance(arguments, list):
        # An item may also be an object with a name, as the arguments of an MCP prompt are.
        items = [dict(item) if isinstance(item, dict) else {"name": item} for item in arguments]
        specs = [(item.pop("name", None), {"required": False} | item) for item in items]
    elif isinstance(arguments, dict):
        specs = list(arguments.items())
    else:
        raise _bad("arguments", "is neither a list nor a mapping", "Write arguments: [first, second].")
    properties, required = {}, []
    for written, spec in specs:
        # As in a usage line: --dry-run, <file>, [path...]
        name = re.sub(r"\s+", "_", written.strip("-<>[].? ")) if isinstance(written, str) else ""
        if not _NAME.fullmatch(name):
            raise _bad(written, "is not a name", "Use letters, digits and _, starting with a letter.")
        if not isinstance(spec, dict):
            spec = {} if spec is None else {"type" if str(spec) in _TYPES else "description": str(spec)}
        properties[name] = _schema(name, spec, warnings)
        if flag(spec.get("required"), "required", default="default" not in spec):
            required.append(name)
    return properties, required


def _schema(name: str, spec: dict[str, Any], warnings: list[DiagnosticError]) -> dict[str, Any]:
    unknown = spec.keys() - {*_KEYS, *_SCHEMA_KEYS}
    for key in sorted(unknown):
        hint = did_you_mean(key, _KEYS) or f"Use {', '.join(_KEYS)}."
        warnings.append(_bad(name, f'has the unknown key "{key}", which is ignored', hint))
    schema = {key: value for key, value in spec.items() if key not in (*unknown, "required") and value is not None}
    samples = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("default")]
    implied = {_TYPE_OF.get(type(sample), "string") for sample in samples}
    implied = {"number"} if implied == {"integer", "number"} else implied
    kind = schema["type"] = _TYPES.get(str(schema.get("type", implied.pop() if len(implied) == 1 else "string")))
    if kind is None:
        hint = "Use string, integer, number, boolean, array or object."
        warnings.append(_bad(name, f"has the type {spec['type']!r}, and is taken as a string", hint))
        kind = schema["type"] = "string"
    if "default" in schema:
        schema["default"] = _typed(schema["default"], kind)
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [_typed(option, kind) for option in schema["enum"]]
    try:
        checker = Validator(schema)
    except ValueError as error:
        raise _bad(name, f"is not valid: {error}", "Mend its keys.") from None
    if "default" in schema and not checker.is_valid(schema["default"]):
        raise _bad(name, "has a default that does not fit its type or enum", "Make them agree.")
    return schema


def _typed(value: Any, kind: str) -> Any:
    """YAML cannot know that `3` is meant as text, `no` as false or `1.50` as a number. The declared type does."""
    if kind == "string" and isinstance(value, bool | int | float):
        return str(value).lower()
    if kind == "boolean":
        return BOOLEAN_WORDS.get(str(value).lower(), value)
    if kind == "number" and isinstance(value, str) and re.fullmatch(r"-?\d{0,18}\.\d+", value):
        return float(value)
    return value


def _bad(name: Any, what: str, hint: str) -> DiagnosticError:
    return DiagnosticError("skill_bad_arguments", f'the argument "{name}" {what}.', hint)
