"""Checking what a server lists: its tools, instructions, prompts and skills.

Definitions are checked one by one, so that only a bad one is left out.
"""

import re
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from skillrack.core.schema.references import References
from skillrack.core.schema.repair import repair_schema
from skillrack.sources.mcp.listing import REPORT_TO_AUTHOR
from skillrack.sources.mcp.protocol import metadata
from skillrack.sources.mcp.protocol.headers import find_param_headers
from skillrack.sources.skill_files import SKILL_FILE
from skillrack.support import jsondata, limits
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import Masker, remove_tag_characters, shorten

MAX_INSTRUCTIONS_CHARS = 100_000
"""Real instructions are a few thousand characters. This bounds what is kept and cached for each server."""
_INVISIBLE_TEXT = "server_invisible_text", "had invisible Unicode tag characters, which were removed"
_MAX_PROBLEMS = 20
# The Skills extension's own limits for one skill.
_MAX_SKILL_FILES = 512
_MAX_SKILL_BYTES = 16 * limits.MIB
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_SCHEMA_ANNOTATIONS = ("title", "description", "examples", "$comment")
_FIELDS = {"name": str, "title": str, "description": str, "annotations": dict, "execution": dict, "_meta": dict}
_PROMPT_FIELDS = {"name": str, "title": str, "description": str, "_meta": dict}
_ARGUMENT_FIELDS = {"name": str, "title": str, "description": str, "required": bool}

_Warning = tuple[str, str]
"""A diagnostic's code, and a clause that follows the name of what it is about."""
Definitions = dict[str, JsonObject]
"""By the server's own names."""


@dataclass(frozen=True)
class Listed:
    """What a server offers, as plain JSON data. Every field has been checked and masked.

    Attributes:
        tools: Also those that its entry filters out. None before the first listing.
        instructions: The server's text for a model.
        prompts: Its prompts.
        skills: The entries of the Skills extension.
        has_resources: The server has listed a resource or a template, or returned a link.
        completes: It suggests values for the arguments of prompts and templates.
        sends_updates: It accepts subscriptions to a resource.
    """

    tools: Definitions | None = None
    instructions: str | None = None
    prompts: Definitions = field(default_factory=dict)
    skills: Definitions = field(default_factory=dict)
    has_resources: bool = False
    completes: bool = False
    sends_updates: bool = False


def check_tools(
    listed: list[Any], known: Definitions, masker: Masker, *, param_headers: bool
) -> tuple[Definitions, list[DiagnosticError]]:
    """Return the usable tools by name, and the problems with any of the listed ones.

    Args:
        listed: The entries of `tools/list`.
        known: The previous result. An unchanged definition stays the same object.
        masker: Masks the server's credentials, which some servers quote in a description.
        param_headers: Whether calls will repeat arguments in headers, so that `x-mcp-header` must be valid.
    """
    usable: Definitions = {}

    def check(raw: JsonObject, warnings: list[_Warning]) -> None:
        if not isinstance(name := raw.get("name"), str) or not name:
            raise ValueError("it has no name")
        definition = _check_tool(raw, known.get(name), masker, warnings)
        if param_headers:
            find_param_headers(definition["inputSchema"])
        if usable.setdefault(name, definition) != definition:
            raise ValueError("an earlier tool has the same name")

    return usable, _check_each([raw for raw in listed if not _is_app_only(raw)], "tool", "server_bad_tool", check)


def _check_features(
    listed: list[Any], noun: str, extract: Callable[[JsonObject], JsonObject], masker: Masker
) -> tuple[list[JsonObject], list[DiagnosticError]]:
    """Like `check_tools`, for prompts or skills. `extract` returns the part that is used, or raises ValueError."""
    usable = []

    def check(raw: JsonObject, warnings: list[_Warning]) -> None:
        usable.append(extract(masker.data(_bounded_and_visible(raw, warnings))))

    return usable, _check_each(listed, noun, "server_bad_feature", check)


def check_instructions(raw: Any, masker: Masker) -> tuple[str | None, list[DiagnosticError]]:
    """Return the instructions as a model may read them, and what was wrong with them."""
    if not isinstance(raw, str):
        return None, []
    text = remove_tag_characters(raw)
    problems = [] if text is raw else [_problem("its instructions", _INVISIBLE_TEXT)]
    return masker.text(text)[:MAX_INSTRUCTIONS_CHARS].strip() or None, problems


def check_prompts(listed: list[object], masker: Masker) -> tuple[Definitions, list[DiagnosticError]]:
    """Return the usable prompts by name, and the problems with any of the listed ones. The first of a name is used."""
    usable, problems = _check_features(listed, "prompt", _check_prompt, masker)
    return {definition["name"]: definition for definition in reversed(usable)}, problems


def _check_prompt(raw: JsonObject) -> JsonObject:
    definition = metadata.typed_fields(raw, _PROMPT_FIELDS)
    if not definition.get("name"):
        raise ValueError("it has no name")
    listed = raw.get("arguments") or []
    arguments = [metadata.typed_fields(each, _ARGUMENT_FIELDS) for each in metadata.objects(listed)]
    if not isinstance(listed, list) or sum("name" in each for each in arguments) != len(listed):
        raise ValueError('its "arguments" is not a list of objects with names')
    return definition | {"arguments": arguments, "icons": metadata.icons(raw.get("icons"))}


def check_skills(listed: list[Any], masker: Masker) -> tuple[Definitions, list[DiagnosticError]]:
    """Return the usable entries by name, and the problems with any of the listed ones.

    Skills that share a name are all named by the path of their folder instead, so that none replaces another.
    """
    usable, problems = _check_features(listed, "skill", _check_skill, masker)
    entries = {entry["uri"]: entry for entry in usable}.values()
    counts = Counter(entry["frontmatter"]["name"] for entry in entries)
    by_name = {}
    for entry in entries:
        name = entry["frontmatter"]["name"]
        by_name[name if counts[name] == 1 else skill_folder(entry).removeprefix("skill://").rstrip("/")] = entry
    return by_name, problems


def _check_skill(raw: JsonObject) -> JsonObject:
    # Imported here because few servers have skills, and they need a YAML parser.
    from skillrack.sources.skills.skill import hidden_from

    match raw:
        case {"resources": "dynamic"}:
            raise ValueError("its files have no digests, so they cannot be checked")
        case {"uri": str(uri), "frontmatter": {"name": str(name), "description": str()}, "resources": list(files)} if (
            name and uri.endswith(f"/{SKILL_FILE}")
        ):
            entry = {"uri": uri, "frontmatter": raw["frontmatter"]}
        case _:
            raise ValueError("it lacks the URI of a SKILL.md, a name, a description or a list of files")
    if len(files) > _MAX_SKILL_FILES:
        raise ValueError(f"it is past the limit of {_MAX_SKILL_FILES} files")
    checked = [_check_skill_file(file, skill_folder(entry)) for file in files]
    if sum(file["size"] for file in checked) > _MAX_SKILL_BYTES:
        raise ValueError(f"it is past the limit of {limits.format_size(_MAX_SKILL_BYTES)}")
    if all(file["uri"] != uri for file in checked):
        raise ValueError("its list of files lacks SKILL.md")
    try:
        hidden_from(raw["frontmatter"], [])
    except DiagnosticError as error:
        raise ValueError(error.message.rstrip(".")) from None
    return entry | {"resources": checked}


def _check_skill_file(raw: Any, folder: str) -> JsonObject:
    match raw:
        case {"uri": str(uri), "digest": str(digest), "size": int(size)} if _DIGEST.fullmatch(digest) and size >= 0:
            if not uri.startswith(folder) or ".." in unquote(uri.removeprefix(folder)).split("/"):
                raise ValueError(f"the file {shorten(uri)!r} is outside its folder")
            return {"uri": uri, "digest": digest, "size": size}
    raise ValueError("one of its files lacks a URI, a SHA-256 digest or a size")


def skill_folder(entry: JsonObject) -> str:
    """Return the URI of the folder that has a skill's files, with its final slash."""
    return str(entry["uri"]).removesuffix(SKILL_FILE)


def _problem(label: str, warning: _Warning) -> DiagnosticError:
    return DiagnosticError(warning[0], f"{label} {warning[1]}.", REPORT_TO_AUTHOR)


def _check_each(
    listed: list[Any], noun: str, code: str, check: Callable[[JsonObject, list[_Warning]], None]
) -> list[DiagnosticError]:
    """Return the first problems. `check` adds a warning for each change, and raises ValueError for a bad entry."""
    problems = []
    for raw in listed:
        warnings: list[_Warning] = []
        try:
            if not isinstance(raw, dict):
                raise ValueError("it is not an object")
            check(raw, warnings)
        except ValueError as error:
            warnings = [(code, f"is left out: {shorten(str(error), 300)}")]
        name = raw.get("name") or raw.get("uri") if isinstance(raw, dict) else None
        label = f'the {noun} "{shorten(remove_tag_characters(name))}"' if isinstance(name, str) else f"a {noun}"
        problems += [_problem(label, warning) for warning in warnings]
    if (more := len(problems) - _MAX_PROBLEMS) > 0:
        problems[_MAX_PROBLEMS:] = [_problem(f"its {noun}s", (code, f"have {more} more problems"))]
    return problems


def _bounded_and_visible(definition: JsonObject, warnings: list[_Warning]) -> JsonObject:
    """Return the definition without tag characters. Raises ValueError if it is past a limit."""
    if jsondata.too_deep(definition, allowance=1):
        raise ValueError(f"its definition {jsondata.TOO_DEEP}")
    encoded = jsondata.compact(definition)
    if len(encoded) > limits.DEFINITION_BYTES:
        raise ValueError(f"its definition is larger than the limit of {limits.format_size(limits.DEFINITION_BYTES)}")
    if remove_tag_characters(encoded) is not encoded:
        definition = remove_tag_characters(definition)
        warnings.append(_INVISIBLE_TEXT)
    return definition


def _is_app_only(raw: Any) -> bool:
    """Whether MCP Apps reserves the tool for the server's own page. Such a tool must never reach a model."""
    match raw:
        case {"_meta": {"ui": {"visibility": list(visibility)}}}:
            return "model" not in visibility
    return False


def _check_tool(raw: JsonObject, known: JsonObject | None, masker: Masker, warnings: list[_Warning]) -> JsonObject:
    schema = raw.get("inputSchema")
    # PHP writes an empty object as a list.
    if schema == []:
        schema = {}
    if not isinstance(schema, dict) or not _allows_objects(schema.get("type")):
        raise ValueError("its inputSchema does not describe an object")
    definition = metadata.typed_fields(raw, _FIELDS)
    # Servers written in Go send null for what is empty.
    keywords = {keyword: value for keyword, value in schema.items() if value is not None and keyword != "type"}
    definition["inputSchema"] = {"type": "object"} | keywords
    if raw.get("outputSchema") is not None:
        definition["outputSchema"] = raw["outputSchema"]
    if icons := metadata.icons(raw.get("icons")):
        definition["icons"] = icons
    if known is not None and definition == known:
        return known
    definition = _bounded_and_visible(definition, warnings)
    if definition["name"] != raw["name"]:
        raise ValueError("its name has invisible Unicode tag characters")
    if masker and masker.occurs_in_json(jsondata.compact(definition)):
        definition = _without_credentials(definition, masker)
    try:
        definition["inputSchema"] = repair_schema(definition["inputSchema"])
    except ValueError as error:
        raise ValueError(f"its inputSchema is not valid: {error}") from None
    if "outputSchema" in definition:
        output_schema = definition.pop("outputSchema")
        try:
            if not isinstance(output_schema, dict):
                raise ValueError("it is not an object")
            definition["outputSchema"] = repair_schema(output_schema)
        except ValueError as error:
            reason = shorten(str(error), 300)
            warnings.append(("server_bad_output_schema", f"has an outputSchema that is ignored as not valid: {reason}"))
    return known if known is not None and definition == known else definition


def _allows_objects(stated: Any) -> bool:
    names = stated if isinstance(stated, list) else [stated]
    return not stated or any(str(name).lower() in ("object", "dict") for name in names)


def _without_credentials(definition: JsonObject, masker: Masker) -> JsonObject:
    """Return a masked copy. Some servers quote a credential in a description, or make it an argument's default."""
    masked: JsonObject = deepcopy(definition)
    for key in ("inputSchema", "outputSchema"):
        for part in References(masked[key]).schemas if isinstance(masked.get(key), dict) else ():
            # A masked default would be sent in place of the real one, so the server has to supply it.
            if "default" in part and masker.data(part["default"]) != part["default"]:
                del part["default"]
            part.update({name: masker.data(part[name]) for name in _SCHEMA_ANNOTATIONS if name in part})
    texts = ("title", "description", "annotations", "_meta")
    return masked | {key: masker.data(masked[key]) for key in texts if key in masked}
