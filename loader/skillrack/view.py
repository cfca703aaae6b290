"""The tools that one channel, user or request may use."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from skillrack.core import slash_command
from skillrack.core.catalog import Catalog, UserSource
from skillrack.core.checkpoint.parse import Arguments, parse_name
from skillrack.core.checkpoint.pipeline import CallPipeline
from skillrack.core.conversation import ConversationState
from skillrack.core.scope import Scope
from skillrack.core.search.compact import CALL_TOOL
from skillrack.model.binding import Invoker
from skillrack.model.call import ApprovalRequest, Approver, Elicit, OnProgress
from skillrack.model.context import Context, copy_with
from skillrack.model.events import ServerStatus
from skillrack.model.policy import Policy
from skillrack.model.result import Result
from skillrack.model.tool import SEARCH_KINDS, Identity, SearchKind, Tool
from skillrack.sources.functions.wrappers import Function
from skillrack.support.errors import ToolError, closed_error, require_function, require_type, requires_extra
from skillrack.support.loop import run_on
from skillrack.support.text import as_tuple, did_you_mean

if TYPE_CHECKING:
    from skillrack.sources.skills.source import SkillSource

T = TypeVar("T")
_INVOKERS = get_args(Invoker)


class View:
    """The tools that one caller may use, kept up to date. Any other tool is not listed, found or callable.

    Make one with `registry.view(...)`. Its methods raise RuntimeError until the registry has been opened.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def tools(self) -> tuple[Tool, ...]:
        """Return the tools to offer a model, sorted by name. It is the same tuple until something changes."""
        return kept.tools if (kept := self._scope.kept_listing()) else self._scope.listed_tools()

    def get(self, name: str) -> Tool | None:
        """Return the tool of this name if the view can call it, even if a compact view does not list it; else None."""
        return self._scope.get(name)

    def instructions(self) -> str:
        """Return text for a system prompt: about the sandbox and from each server, if they have a tool in this view."""
        return kept.instructions if (kept := self._scope.kept_listing()) else self._scope.instructions()

    def search(
        self, query: str, limit: int = 5, *, kind: SearchKind | None = None, server: str | None = None
    ) -> list[Tool]:
        """Find tools by what they do. The first search builds the index.

        Args:
            query: A few words, a whole request, a tool's name or a server's id.
            limit: The most tools to return.
            kind: Only tools of this `Tool.kind`, or "tool" for all but skills and prompts.
            server: Only the tools of the server with this id. Then the query may be empty.

        Returns:
            The matching tools, best first.

        Raises:
            ValueError: There is no such kind.
        """
        if kind is not None and kind not in SEARCH_KINDS:
            raise ValueError(f"kind is {kind!r}. Use one of: {', '.join(SEARCH_KINDS)}.")
        return self._scope.search(query, limit, kind, server)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        approved: str | None = None,
    ) -> Result:
        """Run a tool through the middleware and the checkpoint.

        Args:
            name: The tool's name.
            arguments: A mapping, or JSON text as a model sent it.
            timeout: Seconds, in place of the tool's own timeout.
            on_progress: A sync or async function that takes progress, total and message.
            approved: The `digest` of an ApprovalRequest that a person has approved.

        Returns:
            The result. Every failure that a model or a server can cause is in its `error`, and is not raised.

        Raises:
            RuntimeError: The registry was never opened, its loop has stopped, or it belongs to the parent process.
        """
        return await CallPipeline(self._scope, name, arguments, timeout, on_progress, approved).run()

    def call_sync(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        approved: str | None = None,
    ) -> Result:
        """Like `call`, with the same arguments and result, for code that is not async.

        Raises:
            RuntimeError: As for `call`, and on the thread of the registry's own loop, which it would block.
        """
        calling = self.call(name, arguments, timeout=timeout, on_progress=on_progress, approved=approved)
        return _result_sync(self, calling, "`await view.call(...)`")

    async def expand(self, command: str) -> Result:
        """Run a slash command as the user: a skill, a plugin's command or a server's prompt, and no other tool.

        Args:
            command: The line that the user typed, such as `/pdf merge a b`. Its words fill the arguments in order, or
                by `key=value`, and text with no place is appended.

        Returns:
            The result, whose text is the message for the model. An unknown command is `not_found`, with near names.

        Raises:
            RuntimeError: As for `call`.
        """
        return await slash_command.expand(self._scope, command)

    def expand_sync(self, command: str) -> Result:
        """Like `expand`, for code that is not async. It raises RuntimeError as `call_sync` does."""
        return _result_sync(self, self.expand(command), "`await view.expand(...)`")

    async def check(self, name: str, arguments: Arguments = None) -> ApprovalRequest | None:
        """Find out whether a call would need approval. Middleware sees a dry run; no tool runs and nobody is asked.

        Args:
            name: The tool's name.
            arguments: As for `call`.

        Returns:
            The request to show to a person. None if the call would run without approval, or fail before that.
        """
        pipeline = CallPipeline(self._scope, name, arguments, dry_run=True)
        await pipeline.run()
        return pipeline.approval_request

    def view(
        self,
        *,
        policy: Policy | None = None,
        profile: str | None = None,
        context: Context | None = None,
        approve: Approver | None = None,
        elicit: Elicit | None = None,
        compact: bool | str | Iterable[str] | None = None,
        invoker: Invoker | None = None,
        code: bool | None = None,
    ) -> View:
        """Make a view within this one. It is cheap enough to make for each request, and inherits what is not given.

        Args:
            policy: One more layer of policy.
            profile: The name of a profile in the config, as one more layer.
            context: Who is calling.
            approve: A sync or async function that takes an ApprovalRequest, and returns True to run the call.
            elicit: A sync or async function that answers a server's Question.
            compact: True to list only the built-ins, or patterns of tools to list beside them.
            invoker: "model", or "user" for the view that slash commands use.
            code: True for a compact view that also has `run_code`, which runs a model's Python programs.

        Raises:
            ConfigError: The config has no such profile, or `code` is true and the extra "code" is not installed.
            ValueError: This is a tenant's view, and the context names another tenant.
        """
        parent = self._scope
        state = parent.state
        require_type("policy", policy, Policy)
        require_type("profile", profile, str)
        require_type("context", context, Context)
        require_function("approve", approve)
        require_function("elicit", elicit)
        if invoker is not None and invoker not in _INVOKERS:
            raise ValueError(f'invoker is {invoker!r}. Use "model" or "user".')
        patterns = _compact_patterns(compact, parent.compact)
        if code:
            with requires_extra("code", "run_code"):
                import_module("pydantic_monty")
            patterns = patterns or ()
        elif code is None:
            code = parent.code and patterns is not None
        stack = parent.stack
        if added := [layer for layer in (profile, policy) if layer is not None]:
            stack = state.policy_stack((*stack.policies, *added))
        if profile is not None and state.was_opened and not state.is_opening:
            stack.compile(state.config_policies)
        scope = Scope(
            state,
            stack,
            _within_tenant(context, parent) if context else parent.context,
            parent.approve if approve is None else approve,
            parent.elicit if elicit is None else elicit,
            patterns,
            invoker or parent.invoker,
            parent.tenant,
            code=code,
        )
        return Conversation(scope, parent.conversation) if parent.conversation else View(scope)

    def conversation(self, state: Mapping[str, Any] | None = None, *, defer: bool = False) -> Conversation:
        """Start a conversation with this view's tools and caller, or resume one.

        Args:
            state: What the conversation's `state()` returned, in this process or another.
            defer: True for a compact view that uses the provider's deferred loading, if it has any. The state keeps it.

        Raises:
            ValueError: `state` is damaged, or is that of another user or tenant.
        """
        saved = dict(state) if isinstance(state, Mapping) else state
        memory = ConversationState(self._scope.context, saved, defer=defer)
        return Conversation((self.view(compact=True) if memory.defer else self)._scope, memory)

    # Each user's own login

    async def begin_login(self, server: str, *, redirect_uri: str) -> str:
        """Begin this view's user's login to a server that has `per_user`, and return the address to send them to.

        Args:
            server: The server's id.
            redirect_uri: Your https or loopback address to which the browser comes back.

        Raises:
            ValueError: The view has no such server.
            ToolError: `denied` without a `user_id`, or `unavailable` if the server or its provider cannot be used.
        """
        require_type("redirect_uri", redirect_uri, str)
        return await self._on_loop(lambda: self._login_server(server).begin_login(self._scope.context, redirect_uri))

    async def finish_login(self, callback_url: str) -> str:
        """Finish a login that this view's user began in any worker, and return its server's id.

        Args:
            callback_url: The full address to which the browser came back.

        Raises:
            ToolError: `denied` if the login was declined, is another user's, is used or is ten minutes old.
        """
        require_type("callback_url", callback_url, str)
        for id, source in self._user_sources().items():
            if source.has_logins and await self._on_loop(
                partial(source.finish_login, self._scope.context, callback_url)
            ):
                return id
        raise ToolError("denied", "The login is not for one of this user's servers.", hint="Begin the login again.")

    async def logins(self) -> dict[str, bool]:
        """Bring the user's own tools up to date, and return whether they are logged in to each `per_user` server.

        Raises:
            ToolError: `unavailable`, if the stored logins cannot be read.
        """
        sources = self._user_sources()
        checks = (self._on_loop(partial(source.is_logged_in, self._scope.context)) for source in sources.values())
        found = await asyncio.gather(*checks)
        return {id: logged_in for id, logged_in in zip(sources, found, strict=True) if sources[id].has_logins}

    async def logout(self, server: str) -> None:
        """Delete the user's login to `server`, and revoke it where the provider can. Raises as `begin_login` does."""
        await self._on_loop(lambda: self._login_server(server).logout(self._scope.context))

    def _user_sources(self) -> dict[str, UserSource]:
        self._require_running()
        return {id: source for id, source in self._scope.user_sources.items() if source.is_for(self._scope.context)}

    def _login_server(self, id: str) -> UserSource:
        sources = {id: source for id, source in self._user_sources().items() if source.has_logins}
        if id not in sources:
            hint = did_you_mean(id, sources) or 'Its entry needs "auth": {"per_user": true}.'
            raise ValueError(f'There is no server "{id}" that this user can log in to. {hint}')
        return sources[id]

    def _require_running(self) -> None:
        self._scope.state.require_loop()
        if self._scope.state.closed:
            raise RuntimeError("The registry is closed.")

    async def _on_loop(self, action: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._require_running()
        return await run_on(self._scope.state.runner.loop, action())


class Conversation(View):
    """A view that remembers one exchange with a model. Get it from `view.conversation()`.

    A call needs approval if it has a destination that neither the user nor a trusted tool has named. The views that
    are made from a conversation are conversations with the same memory. If it is compact, `tools()` and
    `instructions()` keep what they first gave, so that a provider's cache holds, while search and calls stay live.
    """

    def __init__(self, scope: Scope, state: ConversationState) -> None:
        context = scope.context if scope.context.thread_id else copy_with(scope.context, thread_id=state.thread_id)
        super().__init__(replace(scope, context=context, conversation=state))
        self._conversation = state

    def add_user_message(self, text: str) -> None:
        """Make the destinations in a message known.

        Args:
            text: Only the user's own words, without any file, page or skill that your program adds to them.
        """
        from skillrack.core.policy import destinations

        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}. Pass only the words that the user typed.")
        self._conversation.add_known(*map(destinations.keys_of, destinations.mentioned(text)))

    def state(self) -> dict[str, Any]:
        """Return JSON data for `view.conversation(state)`. It grants permissions: keep it where no user can edit it."""
        return self._conversation.to_json()

    async def expand(self, command: str) -> Result:
        """Like `View.expand`. The line counts as a user's message, and the text that it expands to does not."""
        self.add_user_message(command)
        return await super().expand(command)


class EditableView(View, ABC):
    """What the registry and a tenant have in common: functions, servers and skills can be added while they run.

    A server or skill lasts until it is removed or the registry closes, and cannot be added before it is open.
    """

    def set_tools(self, group: str, functions: Iterable[Function]) -> None:
        """Replace the functions of one group, as one change with one event. After an error, nothing has changed.

        Args:
            group: Any name for the group, such as that of a database table. It is not part of the tools' names.
            functions: Functions, with or without `@tool`. An empty list removes the group.

        Raises:
            TypeError: No schema can be made from a function.
            ValueError: Two of the functions have the same name, or a function outside the group has one's name.
        """
        if not isinstance(group, str):
            raise TypeError(f"group must be a str, not {type(group).__name__}.")
        self._set_tools(group, list(functions))

    async def add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus:
        """Add a server, or replace the one that was added under this id.

        Args:
            id: The server's id, which its tools' names start with.
            entry: Its entry, as in a config. A tenant's has only some of the keys, and no variables.

        Returns:
            Its status, once its tools are listed or it has failed to start. A server that failed stays added.

        Raises:
            ConfigError: The entry is not valid or not allowed, a config has this id, or a tenant is at its limit.
        """
        require_type("id", id, str)
        return await self._on_loop(lambda: self._add_server(id, entry))

    async def remove_server(self, id: str) -> None:
        """Remove a server's tools at once, and return when its running calls have ended and it has stopped.

        Raises:
            ValueError: No server was added under this id.
        """
        await self._on_loop(lambda: self._remove_server(id))

    def add_skill(self, text: str) -> Tool:
        """Add a skill, or replace the one that was added under its name.

        Args:
            text: The text of a SKILL.md, with a `name` in its frontmatter. The skill has no bundled files.

        Returns:
            The skill as a tool.

        Raises:
            ConfigError: The text is not a valid skill or is not allowed, or a tenant is at its limit.
        """
        require_type("text", text, str)
        self._require_skills_loaded()
        return self._add_skill(text)

    def remove_skill(self, name: str) -> None:
        """Remove a skill, by its own name or by its name as a tool.

        Raises:
            KeyError: No skill was added under this name.
        """
        self._require_skills_loaded()
        entry = self._own_catalog.snapshot.entries.get(name)
        if entry and entry.tool.kind == "skill" and not entry.tool.server:
            name = entry.identity.name
        self._skills().update(removed=[name])

    @abstractmethod
    def _set_tools(self, group: str, functions: list[Function]) -> None: ...

    @abstractmethod
    async def _add_server(self, id: str, entry: Mapping[str, Any]) -> ServerStatus: ...

    @abstractmethod
    async def _remove_server(self, id: str) -> None: ...

    @abstractmethod
    def _add_skill(self, text: str) -> Tool: ...

    @abstractmethod
    def _skills(self) -> SkillSource:
        """Return the source that has the added skills, which is made at first use."""

    @property
    def _own_catalog(self) -> Catalog:
        return (self._scope.tenant or self._scope.state).catalog

    def _tool_of(self, identity: Identity) -> Tool:
        entry = self._own_catalog.find(identity)
        if entry is None:
            raise RuntimeError(f"Another thread has just removed {identity.name}.")
        return entry.tool

    def _require_skills_loaded(self) -> None:
        self._require_running()
        if self._scope.state.is_opening:
            raise RuntimeError("The registry is still opening. Wait until `open` has returned.")


def _result_sync(view: View, calling: Coroutine[Any, Any, Result], async_alternative: str) -> Result:
    try:
        return run_sync(view, calling, async_alternative)
    except asyncio.CancelledError:
        return Result(error=closed_error())


def _within_tenant(context: Context, parent: Scope) -> Context:
    if parent.tenant is None or context.tenant == parent.tenant.id:
        return context
    if context.tenant is not None:
        raise ValueError(f"The context is of the tenant {context.tenant!r}, and the view of {parent.tenant.id!r}.")
    return replace(context, tenant=parent.tenant.id)


def _compact_patterns(
    compact: bool | str | Iterable[str] | None, inherited: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    if compact is None:
        return inherited
    if isinstance(compact, bool):
        return (inherited or ()) if compact else None
    return as_tuple(compact)


# The adapters, the gateway and the command line use these functions. They are not methods, so that they stay private.


def scope_of(view: View) -> Scope:
    return view._scope


def run_sync(view: View, coroutine: Coroutine[Any, Any, T], async_alternative: str) -> T:
    """Block until `coroutine` has run on the registry's loop. Raises CancelledError if the registry closes."""
    state = view._scope.state
    try:
        state.require_loop()
        if state.closed:
            raise asyncio.CancelledError
    except BaseException:
        coroutine.close()
        raise
    return state.runner.run_sync(coroutine, async_alternative)


def target_tool(view: View, name: str, arguments: Arguments) -> Tool | None:
    """The tool that a call would run: for `call_tool`, the inner one."""
    name = parse_name(view._scope, name)
    return view.get(CallPipeline(view._scope, name, arguments).name if name == CALL_TOOL.name else name)
