"""Checks a server's entry: that its command and the tools that it names exist, and that it holds no secret."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from skillrack.cli import lookup
from skillrack.cli.doctor import policy_checks
from skillrack.core.policy.misspellings import UNMATCHED
from skillrack.model.events import ServerStatus
from skillrack.model.rules import parse_rule
from skillrack.model.tool import resource_reader, strip_server_prefix
from skillrack.sources.config.load import Config
from skillrack.sources.config.schema import ServerEntry
from skillrack.sources.config.secrets import KNOWN_FORMAT, SECRET_NAME, secrets
from skillrack.sources.config.spec import ServerSpec
from skillrack.sources.mcp import cache, launch
from skillrack.support import limits
from skillrack.support.errors import Diagnostic, DiagnosticError
from skillrack.support.text import did_you_mean, shorten
from skillrack.view import View

_INTERPRETER = re.compile(r"(python|node|bun|ruby|bash|sh)[\d.]*")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh")

# The rules for secrets are stricter than those for masking, because a warning that is often wrong gets ignored.
_METADATA_SUFFIX = re.compile(r"(file|path|dir|url|uri|endpoint|var|vars|id|name|mode|type|method|timeout)$", re.I)
_PLACEHOLDER_OR_PATH = re.compile(r"\$\{|^\$\w+$|\{(env|file):|^[<~]|^\.{0,2}/|^(?i:your)[-_ ]|^\w+://|\s")
_PASSWORD = re.compile(r"pass|pwd|secret", re.I)
_MIN_LENGTH = 6
_RANDOM_LENGTH = 20


def check(view: View, config: Config, statuses: Mapping[str, ServerStatus]) -> Iterator[Diagnostic]:
    """Check every server. `statuses` is empty if none was started."""
    for id, spec in config.servers.items():
        status = statuses.get(id)
        if reason := lookup.left_out_reason(view, id):
            message = f": its resources, prompts and skills are left out, because {reason}."
            yield spec.diagnostic("info", "server_resources_left_out", message, lookup.KEEP_RESOURCES_HINT)
        if status and status.state == "ready":
            message = f"started in {status.startup_seconds or 0:.2f} s."
            hint = 'If that is too slow, open the registry with lazy=True, or set "auto_start": false.'
            yield spec.diagnostic("info", "server_start_time", message, hint)
            yield from _check_tool_names(spec)
        elif spec.usable and spec.entry.command and (status is None or status.state == "idle"):
            yield from _check_command(spec)
    # An entry that another config overrides can hold a secret too.
    for spec in (spec for file in config.files if file.is_config for spec in file.servers.values()):
        for field in dict.fromkeys(_secret_fields(spec.raw_entry, ())):
            hint = "Write ${NAME} there, and put NAME=... in .env beside the config. Rotate it if the file was shared."
            yield spec.diagnostic("warning", "server_secret_in_file", f': "{field}" seems to contain a secret.', hint)


def _check_command(spec: ServerSpec) -> Iterator[Diagnostic]:
    entry = spec.entry
    try:
        program = launch.program(entry)
    except DiagnosticError as error:
        yield spec.diagnostic("error", error.code, f"would not start: {error.message}", error.hint)
        return
    script = entry.args[0] if entry.args and _INTERPRETER.fullmatch(os.path.basename(program)) else ""
    if script.endswith(_SCRIPTS) and script[0] != "-" and not os.path.exists(os.path.join(entry.cwd or ".", script)):
        message = f"would not start: there is no {script}."
        hint = 'Fix "args". A relative path starts at the config\'s folder.'
        yield spec.diagnostic("error", "server_command_missing", message, hint)


def _check_tool_names(spec: ServerSpec) -> Iterator[Diagnostic]:
    # The server has just written its cache, which, unlike the registry, also has what tool_filter excludes.
    listed = cache.read(spec)
    if listed is None or listed.tools is None:
        return
    own = {
        alias: each["inputSchema"]
        for name, each in listed.tools.items()
        for alias in (name, strip_server_prefix(spec.id, name))
    }
    entry = spec.entry
    rules = [parse_rule(text) for text in entry.auto_approve]
    for rule in rules:
        schemas = [own[rule.tools]] if rule.tools in own else []
        for reason, hint in policy_checks.condition_problems(rule, schemas, restricts=False):
            message = f': "auto_approve" contains "{shorten(rule.text)}", but {reason}.'
            yield spec.diagnostic("warning", UNMATCHED, message, hint)
    exact = {"auto_approve": tuple(rule.tools for rule in rules), "annotations": tuple(entry.annotations)}
    unmatched = [(key, name) for key, names in exact.items() for name in names if name not in own]
    reader = [resource_reader(spec.id).name] if listed.has_resources else []
    filtered = {*own, *listed.prompts, *listed.skills, *reader}
    for glob in (*entry.tool_filter.allow, *entry.tool_filter.deny):
        if glob not in filtered and not any(fnmatchcase(name, glob) for name in filtered):
            unmatched.append(("tool_filter", glob))
    for key, name in unmatched:
        message = f': "{key}" contains "{shorten(name)}", which matches none of its tools.'
        hint = did_you_mean(name.removeprefix(f"{spec.id}__"), own) or "Use the server's own name for the tool."
        yield spec.diagnostic("warning", UNMATCHED, message, hint)


def _secret_fields(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Search the entry as it was written, so that every client's config format is covered."""
    if isinstance(value, Mapping):
        for key, item in value.items() if len(path) < limits.DATA_DEPTH else ():
            yield from _secret_fields(item, (*path, key))
    elif path and _has_secret(path[-1], value):
        yield ".".join(path)


def _has_secret(key: str, value: Any) -> bool:
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    if any(KNOWN_FORMAT.search(text) or "PRIVATE KEY-----" in text for text in texts):
        return True
    if isinstance(value, str) and SECRET_NAME.search(key) and not _METADATA_SUFFIX.search(key):
        credential = re.sub(r"^(Bearer|Basic|Token) +", "", value, flags=re.I)
        if _is_literal(credential) and (_PASSWORD.search(key) or _looks_random(credential)):
            return True
    # Flags such as --api-key, and credentials in a URL. One string may be a full command line, as after `sh -c`.
    words = [word.strip("\"'") for text in texts for word in text.split()]
    inside = secrets(ServerEntry.model_construct(args=(*texts, "", *words), env={}, headers={}), {})
    joined = " ".join(texts)
    return any(
        _is_literal(each) and each in joined and (_looks_random(each) or f":{each}@" in joined) for each in inside
    )


def _is_literal(text: str) -> bool:
    return len(text) >= _MIN_LENGTH and not _PLACEHOLDER_OR_PATH.search(text) and not os.path.exists(text)


def _looks_random(text: str) -> bool:
    return not text.isdigit() and (len(text) >= _RANDOM_LENGTH or any(map(str.isdigit, text)))
