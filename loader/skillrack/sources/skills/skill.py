"""One SKILL.md, as a tool."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from skillrack.sources.skills import body, header, parameters
from skillrack.types import jsondata
from skillrack.types.binding import Invoker
from skillrack.types.diagnostic import DiagnosticError
from skillrack.types.names import Identity
from skillrack.types.text import replace_surrogates
from skillrack.types.tool import Tool, object_schema

_READ_ONLY = {"readOnlyHint": True}
# A name, with its brackets if it has any: "Bash(git add:*, git push)" is one tool.
_ALLOWED_TOOL = re.compile(r"[^\s,()]+(?:\((?:[^()]|\([^()]*\))*+\))?")


@dataclass(frozen=True, slots=True)
class Skill:
    path: str
    folder: str
    tool: Tool
    utf8: bytes
    """The instructions. As a str, one emoji would make all of them take four bytes a character."""
    slots: tuple[body.Slot, ...]
    is_jinja: bool
    appends_free_text: bool
    """It takes free text, and the body has no place for it."""
    hidden_from: frozenset[Invoker]
    warnings: tuple[DiagnosticError, ...] = field(compare=False)
    file_hash: int = field(compare=False)

    @property
    def text(self) -> str:
        return self.utf8.decode()


def read(raw: bytes, path: str) -> Skill:
    """Raises Problem."""
    file_text = _decode(raw)
    text = file_text.lstrip()
    try:
        meta, instructions = header.split(text)
    except DiagnosticError as problem:
        if problem.line:
            problem.line += file_text.count("\n", 0, len(file_text) - len(text))
        raise
    folder = os.path.dirname(path)
    name = _text(meta, "name") or replace_surrogates(os.path.basename(folder))
    description = _text(meta, "description")
    if not description:
        hint = "Add description: with what the skill does and when to use it; a model chooses by that."
        raise DiagnosticError("skill_no_description", "the skill has no description.", hint)
    if "allowed-tools" in meta:
        meta["allowed-tools"] = _allowed_tools(meta["allowed-tools"])
    is_jinja = str(meta.get("template")).lower() in ("jinja", "jinja2")
    warnings: list[DiagnosticError] = []
    arguments, hint = _arguments(meta, instructions, is_jinja)
    properties, required = ({}, []) if arguments is None else parameters.declared(arguments, warnings)
    if is_jinja:
        from skillrack.sources.skills import jinja

        used = jinja.check(instructions, file_text.count("\n", 0, file_text.rfind(instructions)))
        slots = []
    elif arguments is not None:
        slots = body.declared_slots(instructions, properties)
    else:
        slots = body.undeclared_slots(instructions)
        properties = {slot.name: {"type": "string"} for slot in slots}
    slots += body.common_slots(instructions)
    has_place = any(slot.name == body.FREE_TEXT for slot in slots) or (is_jinja and body.FREE_TEXT in used)
    takes_free_text = has_place or bool(hint) or any(slot.name == body.WORD for slot in slots)
    if takes_free_text:
        properties.setdefault(
            body.FREE_TEXT, {"type": "string", "description": hint or "What the skill is to work on."}
        )
    metadata = meta.get("metadata")
    tool = Tool(
        name=Identity("skill", "", name).preferred_name,
        title=meta["title"] if isinstance(meta.get("title"), str) else name,
        kind="skill",
        description=description,
        input_schema=object_schema(properties, required),
        version=_version(meta) or (_version(metadata) if isinstance(metadata, dict) else None),
        original_name=name,
        read_only=True,
        idempotent=True,
        destructive=False,
        meta=meta,
        annotations=_READ_ONLY,
    )
    hidden_from = _closed_to(meta)
    if len(hidden_from) == 2:
        message = "neither a model nor a user can call the skill."
        warnings.append(
            DiagnosticError("skill_bad_header", message, "Remove disable-model-invocation or user-invocable.")
        )
    return Skill(
        path=path,
        folder=folder,
        tool=tool,
        utf8=instructions.encode(),
        slots=tuple(sorted(slots)),
        is_jinja=is_jinja,
        appends_free_text=takes_free_text and not has_place,
        hidden_from=hidden_from,
        warnings=tuple(warnings),
        file_hash=hash(raw),
    )


def _arguments(meta: dict[str, Any], instructions: str, is_jinja: bool) -> tuple[Any, str]:
    """What is declared, and the hint for free text. Authors also write a hint under `arguments`."""
    arguments, hint = meta.get("arguments"), _text(meta, "argument-hint")
    if not isinstance(arguments, str):
        return arguments, hint
    names = parameters.names_in(arguments)
    are_names = names and (is_jinja or len(names) == 1 or body.declared_slots(instructions, names))
    return (names, hint) if are_names else (None, hint or arguments)


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DiagnosticError("skill_not_utf8", "the skill is not UTF-8 text.", "Save it as UTF-8.", line) from None
    if "\0" in text[:8]:
        raise DiagnosticError(
            "skill_not_utf8", "the skill is not UTF-8 text; it may be UTF-16.", "Save it as UTF-8.", 1
        )
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _text(meta: dict[str, Any], key: str) -> str:
    value = meta.get(key)
    if isinstance(value, list) and key != "name" and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    if isinstance(value, list | dict):
        raise DiagnosticError("skill_bad_header", f'"{key}" is not text.', "Put it on one line, in double quotes.")
    return value.strip() if isinstance(value, str) else "" if value is None else jsondata.readable(value)


def _version(holder: dict[str, Any]) -> str | None:
    version = holder.get("version")
    return str(version) if isinstance(version, str | int | float) else None


def _allowed_tools(value: Any) -> list[str]:
    if isinstance(value, list):
        return [item if isinstance(item, str) else jsondata.readable(item) for item in value]
    return _ALLOWED_TOOL.findall(value) if isinstance(value, str) else []


def _closed_to(meta: dict[str, Any]) -> frozenset[Invoker]:
    def flag(key: str, default: bool) -> bool:
        # A restriction is kept even where it is spelt as a Python name.
        return parameters.flag(meta.get(key, meta.get(key.replace("-", "_"))), key, default)

    closed: list[Invoker] = ["model"] if flag("disable-model-invocation", default=False) else []
    return frozenset(closed if flag("user-invocable", default=True) else [*closed, "user"])
