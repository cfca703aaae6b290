"""The files of Agent Plugins 1.0. Its schemas are closed, and it never expands the environment."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from skillrack.core.policy.address_guard import is_secure
from skillrack.sources.config.document import Document, lookup
from skillrack.sources.config.schema import ServerEntry, describe_errors, invalid
from skillrack.sources.mcp.protocol.headers import HEADER_NAME
from skillrack.sources.skills.plugin import Plugin
from skillrack.support import jsondata
from skillrack.support.errors import Diagnostic
from skillrack.support.files import real_path_inside
from skillrack.support.text import did_you_mean, shorten

M = TypeVar("M", bound=BaseModel)

SCHEMA_SITE = "https://agent-plugins.org/"
_NAME = re.compile(r"(?!.*(?:--|\.\.))[a-z0-9](?:[a-z0-9.-]{0,62}[a-z0-9])?")
_PLACEHOLDER = re.compile(r"\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}")
_CWD_START = re.compile(r"\./|\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}(?:/|\Z)")
_BARE_COMMAND = re.compile(r"[^\s/\\]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class _Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class _Author(_Closed):
    name: str = ""
    email: str = ""
    url: str = ""


class _Manifest(_Closed):
    model_config = ConfigDict(extra="allow")

    schema_url: Literal["https://agent-plugins.org/schemas/1.0.0/plugin.schema.json"] = Field(alias="$schema")
    name: str
    version: str = ""
    description: str = ""
    author: _Author = _Author.model_construct()
    homepage: str = ""
    repository: str = ""
    license: str = ""
    keywords: list[str] = []


class _ServersFile(_Closed):
    schema_url: Literal["https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"] = Field(alias="$schema")
    mcpServers: dict[str, Any]


class _LocalServer(_Closed):
    type: Literal["stdio"]
    command: str
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "./"


class _RemoteServer(_Closed):
    type: Literal["streamable-http", "sse"]
    url: str
    headers: dict[str, str] = {}


def check_manifest(manifest: Document) -> Iterator[Diagnostic]:
    """Yield a warning for each key of a `plugin.json` that is ignored. Raises ConfigError for any other problem."""
    valid = _validate_file(_Manifest, manifest)
    if not _NAME.fullmatch(valid.name):
        hint = "Use up to 64 of a-z, 0-9, - and ., with a letter or digit at each end, and no -- or .."
        raise manifest.error(f'the name "{shorten(valid.name)}" is not valid.', hint)
    for key, value in (valid.model_extra or {}).items():
        if key != "extensions":
            hint = did_you_mean(key, _Manifest.model_fields) or 'Remove it, or move it under "extensions".'
            message = f'the key "{shorten(key)}" is not known, and is ignored.'
            yield manifest.warning("plugin_unknown_key", message, hint)
        elif not isinstance(value, Mapping):
            message = '"extensions" is not an object, and is ignored.'
            yield manifest.warning("plugin_unknown_key", message, "Make it one, or remove it.")


def raw_servers(config: Document) -> dict[str, Any]:
    """Return the entries of an `mcp.json`, by id. Raises ConfigError."""
    return _validate_file(_ServersFile, config).mcpServers


def server_entry(id: str, raw: Any, plugin: Plugin) -> ServerEntry:
    """Return one of those entries in our own keys, ready to start. Raises DiagnosticError."""
    if not id.strip():
        raise invalid("its name is empty.", "Give it a name.")
    kind = lookup(raw, "type")
    if kind not in ("stdio", "streamable-http", "sse"):
        raise invalid('its "type" is missing or not known.', 'Write "type": "stdio", "streamable-http" or "sse".')
    try:
        jsondata.copy(raw)
        if kind == "stdio":
            return _local_entry(_LocalServer.model_validate(raw), plugin)
        return _remote_entry(_RemoteServer.model_validate(raw))
    except ValidationError as error:
        raise invalid(describe_errors(error), "Fix these keys in the entry.") from None
    except ValueError:
        raise invalid("it has text that is not a valid path, address or Unicode.", "Fix the entry.") from None


def _validate_file(model: type[M], document: Document) -> M:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        raise document.error(describe_errors(error), "Fix these keys.") from None


def _local_entry(server: _LocalServer, plugin: Plugin) -> ServerEntry:
    folders = {"PLUGIN_ROOT": os.path.realpath(plugin.folder), "PLUGIN_DATA": os.path.realpath(plugin.data_folder)}

    def expand(text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: folders[match[1]], text)

    for name in folders.keys() & server.env.keys():
        raise invalid(f'its "env" sets {name}, which only the host may set.', "Remove it.")
    command = server.command
    if command.startswith("./"):
        command = _contained("command", command, folders["PLUGIN_ROOT"])
    elif not _BARE_COMMAND.fullmatch(command):
        hint = 'Give a program\'s name or a path that starts with ./, and put its arguments in "args".'
        raise invalid('its "command" is neither a bare name nor a path in the plugin.', hint)
    start = _CWD_START.match(server.cwd)
    if start is None:
        raise invalid('its "cwd" is not a path in the plugin.', "Start it with ./, ${PLUGIN_ROOT} or ${PLUGIN_DATA}.")
    return ServerEntry(
        transport="stdio",
        command=command,
        args=tuple(map(expand, server.args)),
        env={name: expand(value) for name, value in server.env.items()} | folders,
        cwd=_contained("cwd", expand(server.cwd), folders[start[1] or "PLUGIN_ROOT"]),
    )


def _contained(key: str, path: str, folder: str) -> str:
    real_path = real_path_inside(folder, path)
    if real_path is None:
        raise invalid(f'its "{key}" leads out of {folder}.', "Use a path that stays inside, also through symlinks.")
    return real_path


def _remote_entry(server: _RemoteServer) -> ServerEntry:
    url = urlsplit(server.url)
    if not is_secure(url) or url.port == 0:
        raise invalid('its "url" is not an https address.', "Use https. Only a loopback address may use http.")
    if "@" in url.netloc or "#" in server.url:
        raise invalid('its "url" has a user name or a fragment.', "Remove that part.")
    if len({name.lower() for name in server.headers}) < len(server.headers):
        raise invalid("it has the same header twice, in different letter case.", "Keep one.")
    for name, value in server.headers.items():
        if not HEADER_NAME.fullmatch(name) or _CONTROL.search(value):
            raise invalid(f"the header {shorten(name)!r} is not a valid HTTP header.", "Fix its name or its value.")
    return ServerEntry(transport="sse" if server.type == "sse" else "http", url=server.url, headers=server.headers)
