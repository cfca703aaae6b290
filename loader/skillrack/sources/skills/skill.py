"""One SKILL.md, or one command of a plugin, as a tool."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from skillrack.model.binding import Invoker
from skillrack.model.tool import Identity, Tool, object_schema
from skillrack.model.words import FREE_TEXT
from skillrack.sources.skills import body, header, invisible
from skillrack.sources.skills.plugin import Plugin
from skillrack.support import jsondata, limits
from skillrack.support.errors import ConfigError, DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import remove_tag_characters, replace_surrogates, shorten

# A name, with its parentheses if it has any: "Bash(git add:*, git push)" is one tool.
_ALLOWED_TOOL = re.compile(r"[^\s,()]+(?:\((?:[^()]|\([^()]*\))*+\))?")
# In UTF-8, every tag character starts with this byte, and hardly any other character does.
_TAG_LEAD_BYTE = b"\xf3"
_MAX_FIRST_LINE_LENGTH = 200


@dataclass(frozen=True, slots=True, eq=False)
class Skill:
    """A parsed SKILL.md or command."""

    path: str
    folder: str
    """For a command, which has no folder of its own, that of its plugin."""
    tool: Tool
    content: bytes
    """What decides a call's result besides `tool`, in UTF-8: a line on how the body is filled in, then the body."""
    slots: tuple[body.Slot, ...]
    is_jinja: bool
    appends_free_text: bool
    """Whether the skill takes free text, and the body has no slot for it."""
    hidden_from: frozenset[Invoker]
    warnings: tuple[DiagnosticError, ...]
    file_hash: int
    plugin: Plugin | None = None
    is_command: bool = False

    @property
    def identity(self) -> Identity:
        """Its key in the catalog."""
        return Identity("skill", "", self.tool.original_name)

    @property
    def text(self) -> str:
        """The body."""
        return self.content.partition(b"\n")[2].decode()

    @property
    def uses_command_text(self) -> bool:
        """Whether the body has `$ARGUMENTS` or `$ARGUMENTS[n]`, which stand for all that follows a slash command."""
        return any(slot.name == FREE_TEXT or slot.name.startswith(body.WORD_PREFIX) for slot in self.slots)


def read(raw: bytes, path: str, plugin: Plugin | None = None, command: str | None = None) -> Skill:
    """Parse a skill.

    Args:
        raw: The bytes of its file.
        path: The path of that file.
        plugin: The plugin that it is part of.
        command: Its name, if it is a plugin's command. A command needs no frontmatter, and only a user may invoke it.

    Raises:
        DiagnosticError: It cannot be used as a skill.
    """
    text = _decode(raw)
    tag_warning = None
    if _TAG_LEAD_BYTE in raw:
        text, tag_warning = invisible.remove_tags(text)
    is_plain_command = command and not text.lstrip().startswith("---")
    meta, instructions = ({}, text.strip()) if is_plain_command else header.split(text)
    # In a quoted value, tag characters can also be written as escapes.
    if text.find("\\", 0, len(text) - len(instructions)) >= 0 and (cleaned := remove_tag_characters(meta)) is not meta:
        meta = cleaned
        tag_warning = tag_warning or invisible.warning(None)
    if command and not instructions:
        raise DiagnosticError("skill_no_description", "the command has no text.", "Write its instructions in the file.")
    warnings = [tag_warning] if tag_warning else []
    folder = plugin.folder if plugin and command else os.path.dirname(path)
    name = replace_surrogates(command or _text(meta, "name") or os.path.basename(folder))
    if plugin:
        name = f"{plugin.name}__{name.removeprefix(f'{plugin.name}:')}"
    description = _description(meta, _first_line(instructions) or name if command else "")
    if "allowed-tools" in meta:
        meta["allowed-tools"] = _allowed_tools(meta["allowed-tools"])
    is_jinja = str(meta.get("template")).lower() in ("jinja", "jinja2")
    schema, slots, appends_free_text = _template(meta, instructions, text, is_jinja, warnings)
    tool = Tool(
        name=Identity("skill", "", name).preferred_name,
        title=meta["title"] if isinstance(meta.get("title"), str) else name,
        kind="skill",
        description=description,
        input_schema=schema,
        version=_version(meta) or _version(meta.get("metadata")),
        original_name=name,
        read_only=True,
        idempotent=True,
        destructive=False,
        meta=meta,
        annotations={"readOnlyHint": True},
    )
    # Approvals depend on a hash of the content, so a change to its format invalidates the saved ones.
    spans = " ".join([f"{start}:{end}:{name}" for start, end, name in slots])
    content = f"jinja={is_jinja} append={appends_free_text} {spans}\n".encode() + instructions.encode()
    return Skill(
        path=path,
        folder=folder,
        tool=tool,
        content=content,
        slots=slots,
        is_jinja=is_jinja,
        appends_free_text=appends_free_text,
        hidden_from=hidden_from(meta, warnings, is_command=bool(command)),
        warnings=tuple(warnings),
        file_hash=hash(raw),
        plugin=plugin,
        is_command=bool(command),
    )


def read_text(text: str, source: str, max_bytes: int = limits.SKILL_BYTES) -> Skill:
    """Parse a skill that has no folder. `source` stands for its path in messages. Raises ConfigError."""
    raw = replace_surrogates(text).encode()
    if len(raw) > max_bytes:
        message = f"the skill is past the limit of {limits.format_size(max_bytes)}."
        raise ConfigError(message, "Shorten it, or split it into several skills.", source)
    try:
        parsed = read(raw, path="")
    except DiagnosticError as error:
        raise ConfigError(error.message, error.hint, source, error.line) from None
    if not parsed.tool.original_name:
        raise ConfigError("the skill has no name.", "Add name: to its frontmatter.", source)
    return replace(parsed, path=source)


def _decode(raw: bytes) -> str:
    hint = "Save it as UTF-8."
    try:
        text = raw.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DiagnosticError("skill_not_utf8", "the skill is not UTF-8 text.", hint, line) from None
    if "\0" in text[:8]:
        raise DiagnosticError("skill_not_utf8", "the skill is not UTF-8 text; it may be UTF-16.", hint, 1)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _first_line(instructions: str) -> str:
    return shorten(instructions.partition("\n")[0].lstrip("#").strip(), _MAX_FIRST_LINE_LENGTH)


def _description(meta: JsonObject, default: str) -> str:
    description = _text(meta, "description") or default
    if not description:
        hint = "Add description: with what the skill does and when to use it. A model chooses skills by it."
        raise DiagnosticError("skill_no_description", "the skill has no description.", hint)
    when_to_use = meta.get("when_to_use", meta.get("when-to-use"))
    if when_to_use is None:
        return description
    parts = when_to_use if isinstance(when_to_use, list) else [when_to_use]
    addition = "; ".join(part.strip() for part in parts if isinstance(part, str))
    return description if addition in description else f"{description}\nWhen to use: {addition}"


def _template(
    meta: JsonObject, instructions: str, file_text: str, is_jinja: bool, warnings: list[DiagnosticError]
) -> tuple[JsonObject, tuple[body.Slot, ...], bool]:
    """Return the schema of a body's arguments, its slots, and whether free text is appended to it."""
    arguments, hint = _arguments(meta, instructions, is_jinja)
    properties, required = ({}, []) if arguments is None else header.declared_arguments(arguments, warnings)
    named: Iterable[body.Slot] = ()
    if is_jinja:
        from skillrack.sources.skills import jinja

        used_names = jinja.check(instructions, file_text.count("\n", 0, file_text.rfind(instructions)))
    elif arguments is not None:
        named = body.declared_slots(instructions, properties)
    else:
        named = body.undeclared_slots(instructions, warnings)
        properties = {slot.name: {"type": "string"} for slot in named}
        header.require_few_arguments(len(properties))
    slots = list(islice(chain(named, body.common_slots(instructions)), body.MAX_SLOTS + 1))
    if len(slots) > body.MAX_SLOTS:
        message = f"the body has more than the limit of {body.MAX_SLOTS:,} placeholders."
        raise DiagnosticError("skill_limit", message, "Move long text into files beside it.")
    slot_names = {slot.name for slot in slots}
    uses_free_text = FREE_TEXT in slot_names or (is_jinja and FREE_TEXT in used_names)
    takes_free_text = uses_free_text or bool(hint) or any(name.startswith(body.WORD_PREFIX) for name in slot_names)
    if takes_free_text and FREE_TEXT not in properties:
        properties[FREE_TEXT] = {"type": "string", "description": hint or "What the skill is to work on."}
    return object_schema(properties, required), tuple(sorted(slots)), takes_free_text and not uses_free_text


def _arguments(meta: JsonObject, instructions: str, is_jinja: bool) -> tuple[Any, str]:
    """Return the declared arguments and the hint for free text. Some authors write the hint under `arguments`."""
    arguments = meta.get("arguments")
    hint = _text(meta, "argument-hint")
    if not isinstance(arguments, str):
        return arguments, hint
    names = arguments.replace(",", " ").split()
    are_names = names and all(map(header.ARGUMENT_NAME.fullmatch, names))
    if are_names and (is_jinja or len(names) == 1 or any(body.declared_slots(instructions, names))):
        return names, hint
    return None, hint or arguments


def _text(meta: JsonObject, key: str) -> str:
    value = meta.get(key)
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, list) and key != "name" and all(isinstance(item, str) for item in value):
        return " ".join(value).strip()
    if isinstance(value, list | dict):
        raise DiagnosticError("skill_bad_header", f'"{key}" is not text.', "Put it on one line, in double quotes.")
    return jsondata.readable(value)


def _version(mapping: Any) -> str | None:
    version = mapping.get("version") if isinstance(mapping, dict) else None
    return str(version) if isinstance(version, (str, int, float)) else None


def _allowed_tools(value: Any) -> list[str]:
    if isinstance(value, list):
        return [item if isinstance(item, str) else jsondata.readable(item) for item in value]
    return _ALLOWED_TOOL.findall(value) if isinstance(value, str) else []


def hidden_from(meta: JsonObject, warnings: list[DiagnosticError], *, is_command: bool = False) -> frozenset[Invoker]:
    """Return who may not invoke a skill with this frontmatter. Raises DiagnosticError for a flag that is not valid."""
    invokers: list[Invoker] = []
    if is_command or header.flag(meta, "disable-model-invocation", default=False):
        invokers.append("model")
    if not header.flag(meta, "user-invocable", default=True):
        invokers.append("user")
    if invokers == ["model", "user"]:
        hint = "Remove disable-model-invocation or user-invocable."
        warnings.append(DiagnosticError("skill_bad_header", "neither a model nor a user can call the skill.", hint))
    return frozenset(invokers)
