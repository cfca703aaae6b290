"""Finds tools and skills in a registry, and explains why a caller lacks one."""

from typing import TYPE_CHECKING

from skillrack.cli import output
from skillrack.cli.options import Setup
from skillrack.core.catalog import Entry
from skillrack.core.policy.compiled import CompiledPolicy
from skillrack.core.search.compact import RUN_CODE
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
_LIST_HINT = "Run `skillrack list` to see the tools. For Python functions, give --module."


async def find_tool(registry: Registry, view: View, name: str) -> tuple[View, Tool | None]:
    """Start the tool's server, and no other, because its cached definition may be outdated.

    Returns the view to call it through, which differs only for run_code, and the tool if that view has it.
    """
    entry = scope_of(view).snapshot.entries.get(name)
    if entry and entry.identity == RUN_CODE:
        view = view.view(code=True)
    tool = view.get(name)
    for server in registry.servers().values():
        is_needed = server.id == tool.server if tool else not entry and _has_prefix(name, server.id)
        if is_needed and server.state in ("idle", "starting"):
            with output.spinner(f"Starting {server.id}"):
                await registry.start_server(server.id)
    return view, view.get(name)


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


def skill_source(view: View) -> "SkillSource | None":
    """The source of the registry's skills, if it has any."""
    from skillrack.sources.skills.source import SkillSource

    return scope_of(view).state.source(SkillSource)


def skill_roots(view: View) -> "list[Root]":
    """The registry's folders of skills and of plugins."""
    return list(source.roots) if (source := skill_source(view)) else []


def find_skill(view: View, tool: Tool) -> "Skill | None":
    """The skill behind `tool`, or None for another kind of tool."""
    source = skill_source(view) if tool.kind == "skill" and not tool.server else None
    return source.named(tool.original_name) if source else None


def left_out_reason(view: View, server: str) -> str | None:
    """Return why the view lacks a server's resources, prompts and skills, as a clause, or None if it lacks none."""
    from skillrack.sources.mcp.source import ServerSource

    scope = scope_of(view)
    source = scope.state.source(ServerSource)
    if source and (reason := source.features_left_out(server)):
        return reason
    for entry in scope.snapshot.ordered:
        is_guarded = entry.identity.server == server and entry.binding.server.needs_unrestricted_tools
        if is_guarded and (tool := scope.restricted_tool(entry)):
            return f"the policy restricts {tool}"
    return None


def left_out_note(view: View, server: str) -> str | None:
    """Return `left_out_reason` as a sentence."""
    reason = left_out_reason(view, server)
    return reason and f'The resources, prompts and skills of server "{server}" are left out, because {reason}.'


def _has_prefix(name: str, server: str) -> bool:
    return name.startswith(f"{sanitize(server)}__")


def _not_found_hint(setup: Setup, registry: Registry, view: View, name: str) -> str:
    if entry := scope_of(view).snapshot.entries.get(name):
        return _why_hidden(setup, view, entry)
    names = similar_names(name, (tool.name for tool in view.tools()))
    hint = f"Did you mean {' or '.join(names)}?" if names else _LIST_HINT
    for server in (each for each in registry.servers().values() if _has_prefix(name, each.id)):
        if server.state != "ready":
            return f'Server "{server.id}" has listed no tools: its state is {server.state}.'
        if any(each.code == "tool_changed" and f'"{server.id}"' in each.message for each in registry.diagnostics()):
            return "It may be left out because it differs from its pin. Run `skillrack lock --check` to see."
        if note := left_out_note(view, server.id):
            hint += f" {note} {KEEP_RESOURCES_HINT}"
    return hint


def _why_hidden(setup: Setup, view: View, entry: Entry) -> str:
    """Return a sentence that names the setting which hides an existing tool from the view."""
    scope = scope_of(view)
    if entry.binding.server.needs_unrestricted_tools and (note := left_out_note(view, entry.identity.server)):
        return f"{note} {KEEP_RESOURCES_HINT}"
    by_policy = (roles for tools, roles in scope.policy.required_roles if tools.matches_any_name(entry))
    for roles in (entry.binding.roles, *by_policy):
        if roles and roles.isdisjoint(scope.context.roles) and scope.policy.permits(entry):
            return f"It needs a role: add --role {' or --role '.join(sorted(roles))}."
    if scope.invoker in entry.binding.hidden_from:
        other = "user" if scope.invoker == "model" else "model"
        if other in entry.binding.hidden_from:
            return f"This {entry.tool.kind} is marked as one that neither a model nor a user may invoke."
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
