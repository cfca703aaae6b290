"""Finding one tool by name in a lazy registry, which starts no server but the tool's own."""

from skillrack.cli import internals, output
from skillrack.cli.status import Failure
from skillrack.registry import Registry
from skillrack.types.events import ServerStatus
from skillrack.types.names import sanitize
from skillrack.types.text import shorten, similar_names
from skillrack.types.tool import Tool
from skillrack.view import View


async def current(registry: Registry, view: View, name: str) -> Tool | None:
    """The tool as its server defines it now: the cache may be older than the server's code."""
    tool = view.get(name)
    if tool is None and any(entry.name == name for entry in internals.entries(view)):
        return None
    own = [server for server in registry.servers().values() if tool and server.id == tool.server]
    for server in own if tool else _suspects(registry, name):
        if server.state in ("idle", "starting"):
            with output.spinner(f"Starting {server.id}"):
                await registry.start_server(server.id)
    return view.get(name)


def missing(registry: Registry, view: View, name: str) -> Failure:
    """A model is not told why it cannot see a tool. Whoever owns the files may be."""
    return Failure(f"There is no tool {shorten(name)!r}. [not_found]", _why_not(registry, view, name))


def _suspects(registry: Registry, name: str) -> list[ServerStatus]:
    """The prefix only chooses whom to ask. Whether the tool exists is for the view to say."""
    return [server for server in registry.servers().values() if name.startswith(f"{sanitize(server.id)}__")]


def _why_not(registry: Registry, view: View, name: str) -> str:
    for entry in internals.permitted(view):
        if entry.name == name and entry.binding.roles:
            return f"It needs a role: add --role {' or --role '.join(sorted(entry.binding.roles))}."
        if entry.name == name and "user" not in entry.binding.hidden_from:
            return "This skill is for users only: add --invoker user."
    if any(entry.name == name for entry in internals.entries(view)):
        return "The policy, the profile or the invoker hides it."
    for server in _suspects(registry, name):
        if server.state != "ready":
            return f'Server "{server.id}" has listed no tools: its state is {server.state}.'
    names = similar_names(name, (tool.name for tool in view.tools()))
    return f"Did you mean {' or '.join(names)}?" if names else "`skillrack list` shows what there is."
