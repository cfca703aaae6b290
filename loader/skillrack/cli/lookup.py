"""Finds tools and skills in a registry, and explains why a caller lacks one."""

from typing import TYPE_CHECKING

from skillrack.cli import output
from skillrack.cli.options import Setup
from skillrack.core.catalog import Entry
from skillrack.core.policy.compiled import CompiledPolicy
from skillrack.core.search.compact import RUN_CODE
from skillrack.model.binding import Invoker
from skillrack.model.events import ServerStatus
from skillrack.model.policy import Policy
from skillrack.model.tool import Tool, sanitize
from skillrack.registry import Registry
from skillrack.support.errors import UserError
from skillrack.support.text import shorten, similar_names
from skillrack.view import View, scope_of

if TYPE_CHECKING:
    from skillrack.sources.skills.root import Root
    from skillrack.sources.skills.skill import Skill
    from skillrack.sources.skills.source import SkillSource


KEEP_RESOURCES_HINT = 'If they reveal nothing that the server\'s tools guard, set "resources": true in its entry.'


async def find_tool(registry: Registry, view: View, name: str) -> Tool | None:
    """Start the tool's server, and no other, and return its current definition. The cached one may be outdated."""
    tool = view.get(name)
    if tool is None and name in scope_of(view).snapshot.entries:
        return None
    own = [server for server in registry.servers().values() if tool and server.id == tool.server]
    for server in own if tool else _servers_by_prefix(registry, name):
        if server.state in ("idle", "starting"):
            with output.spinner(f"Starting {server.id}"):
                await registry.start_server(server.id)
    return view.get(name)


def view_for(view: View, name: str) -> View:
    """`view`, or its code view if `name` is the built-in run_code, which no other view has."""
    entry = scope_of(view).snapshot.entries.get(name)
    return view.view(code=True) if entry and entry.identity == RUN_CODE else view


def not_found(setup: Setup, registry: Registry, view: View, name: str) -> UserError:
    """The error for a tool that the view lacks. Unlike a model, the owner of the files is told why."""
    return UserError(f"There is no tool {shorten(name)!r}. [not_found]", _not_found_hint(setup, registry, view, name))


def permitted_entries(view: View) -> list[Entry]:
    """The tools that the view's policy permits to some caller, with any role and as any invoker."""
    scope = scope_of(view)
    permitted = (
        entry for entry in scope.snapshot.ordered if entry.binding.builtin.listed and scope.policy.permits(entry)
    )
    return [entry for entry in permitted if not entry.binding.builtin.is_meta_tool or view.get(entry.name)]


def skill_source(registry: Registry) -> "SkillSource | None":
    """The source of the registry's skills, if it has any."""
    from skillrack.sources.skills.source import SkillSource

    return scope_of(registry).state.source(SkillSource)


def skill_roots(registry: Registry) -> "list[Root]":
    """The registry's folders of skills and of plugins."""
    return list(source.roots) if (source := skill_source(registry)) else []


def find_skill(registry: Registry, tool: Tool) -> "Skill | None":
    """The skill behind `tool`, or None for another kind of tool."""
    source = skill_source(registry) if tool.kind == "skill" and not tool.server else None
    return source.named(tool.original_name) if source else None


def left_out_reason(registry: Registry, view: View, server: str) -> str | None:
    """Return why the view lacks a server's resources, prompts and skills, as a clause, or None if it lacks none."""
    from skillrack.sources.mcp.source import ServerSource

    source = scope_of(registry).state.source(ServerSource)
    if source and (reason := source.features_left_out(server)):
        return reason
    scope = scope_of(view)
    guarded = (
        e for e in scope.snapshot.ordered if e.identity.server == server and e.binding.server.needs_unrestricted_tools
    )
    entry = next(guarded, None)
    tool = scope.restricted_tool(entry) if entry else None
    return f"the policy restricts {tool}" if tool else None


def describe_left_out(server: str, reason: str) -> str:
    """Return a sentence for a result of `left_out_reason`."""
    return f'The resources, prompts and skills of server "{server}" are left out, because {reason}.'


def _servers_by_prefix(registry: Registry, name: str) -> list[ServerStatus]:
    """The servers that may have a tool of this name."""
    return [server for server in registry.servers().values() if name.startswith(f"{sanitize(server.id)}__")]


def _not_found_hint(setup: Setup, registry: Registry, view: View, name: str) -> str:
    scope = scope_of(view)
    left_out = None
    for server in _servers_by_prefix(registry, name):
        if reason := left_out_reason(registry, view, server.id):
            left_out = f"{describe_left_out(server.id, reason)} {KEEP_RESOURCES_HINT}"
    if entry := scope.snapshot.entries.get(name):
        if left_out and entry.binding.server.needs_unrestricted_tools:
            return left_out
        if entry in permitted_entries(view):
            by_policy = (roles for tools, roles in scope.policy.required_roles if tools.matches_any_name(entry))
            for roles in (entry.binding.roles, *by_policy):
                if roles and roles.isdisjoint(scope.context.roles):
                    return f"It needs a role: add --role {' or --role '.join(sorted(roles))}."
        return _hiding_setting(setup, entry, scope.invoker)
    for server in _servers_by_prefix(registry, name):
        if server.state != "ready":
            return f'Server "{server.id}" has listed no tools: its state is {server.state}.'
        if any(each.code == "tool_changed" and f'"{server.id}"' in each.message for each in registry.diagnostics()):
            return "It may be left out because it differs from its pin. Run `skillrack lock --check` to see."
    names = similar_names(name, (tool.name for tool in view.tools()))
    hint = f"Did you mean {' or '.join(names)}?" if names else "Run `skillrack list` to see the tools."
    return f"{hint} {left_out}" if left_out else hint


def _hiding_setting(setup: Setup, entry: Entry, invoker: Invoker) -> str:
    """Return a sentence that names the setting which hides a tool from a caller who has its roles."""
    if invoker in entry.binding.hidden_from:
        if len(entry.binding.hidden_from) > 1:
            return f"This {entry.tool.kind} is marked as one that neither a model nor a user may invoke."
        other = "user" if invoker == "model" else "model"
        return f"This {entry.tool.kind} is for {other}s only: add --invoker {other}."
    if entry.binding.builtin.only_in:
        return "It exists only in a compact view, such as that of `skillrack serve --compact`."
    for path, file in zip(setup.config_files, setup.load_config().files, strict=False):
        profile = file.profiles.get(setup.profile or "", Policy())
        for key, policy in (("policy", file.policy), (f"profiles.{setup.profile}", profile)):
            for setting, alone, effect in (
                ("deny", Policy(deny=policy.deny), "lists it"),
                ("allow", Policy(allow=policy.allow), "does not list it"),
                ("read_only", Policy(read_only=policy.read_only), "allows only read-only tools"),
            ):
                if not CompiledPolicy((alone,), configs=((),)).permits(entry):
                    return f"It exists, but `{key}.{setting}` in {path} {effect}."
    if setup.profile == "observe" and not entry.tool.read_only:
        return "It exists, but --profile observe allows only read-only tools."
    return "It exists, but a rule that the config has for another MCP client denies it."
