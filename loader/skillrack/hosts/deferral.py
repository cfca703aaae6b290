"""A provider's own deferred loading: `search_tools` loads tools, and the model then calls them directly."""

import json
from collections.abc import Collection

from skillrack.core.search import compact
from skillrack.hosts.output import Output
from skillrack.hosts.rules import ListedTool, ProviderRules
from skillrack.model.tool import builtin_tool
from skillrack.view import View, scope_of

SEARCH = compact.SEARCH_TOOLS.name


def is_on(view: View) -> bool:
    """A view with `run_code` never defers, because its programs need the signatures that its search gives as text."""
    scope = scope_of(view)
    wanted = scope.conversation and scope.conversation.defer and scope.compact is not None and not scope.code
    return bool(wanted) and any(tool.name == SEARCH for tool in view.tools())


def without_call_tool(tools: list[ListedTool]) -> list[ListedTool]:
    """Return a compact view's tools for a model that calls what it finds directly."""
    return [
        tool._replace(description=compact.for_deferred_loading(tool.description)) if tool.name == SEARCH else tool
        for tool in tools
        if tool.name != compact.CALL_TOOL.name
    ]


def load(view: View, rules: ProviderRules, output: Output, *, remember: bool) -> list[ListedTool]:
    """Return the tools that a search found and the view does not list, as the provider accepts them.

    They are read from the search's output, so that a refusal or a change by middleware applies to them too.
    """
    try:
        names = [str(each["name"]) for each in json.loads(output.text)]
    except (ValueError, TypeError, KeyError):
        return []
    scope = scope_of(view)
    # No search finds a built-in such as `read_skill_file`, which may have appeared since the first request.
    names += [tool.name for tool in scope.listed_tools() if tool.kind == "builtin"]
    listed = {tool.name for tool in view.tools()}
    accepted = rules.fit(view, (tool for name in names if name not in listed and (tool := view.get(name))))
    if remember and scope.conversation:
        scope.conversation.add_loaded(scope.listing_key(), [tool.original for tool in accepted])
    return accepted


def deferred_tools(view: View, rules: ProviderRules, listed: Collection[str]) -> list[ListedTool]:
    """Return what a request must declare beside `listed`, for a provider whose history refers to tools by name.

    The provider writes the definition into the history, so a loaded tool keeps the one that it was loaded with. A tool
    that only another view of the conversation has had is declared by its name alone.
    """
    scope = scope_of(view)
    tools = {tool.name: tool for tool in rules.list_tools(view.view(compact=False))} if is_on(view) else {}
    if scope.conversation and (loaded := scope.conversation.loaded):
        own_key = scope.listing_key()
        absent = (builtin_tool(name, "This tool is not available.", {}, []) for name in loaded if name not in tools)
        kept = (tool for key, tool in loaded.values() if key == own_key)
        tools |= {tool.name: tool for tool in rules.fit(view, [*absent, *kept])}
    return [tool for name, tool in tools.items() if name not in listed]
