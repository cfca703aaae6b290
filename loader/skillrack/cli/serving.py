"""What `serve` and `connect` share: the options for running a service, and its signals."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from skillrack.cli import logs, modules
from skillrack.cli.help import option
from skillrack.cli.options import SearchOptions, Setup
from skillrack.model.call import Middleware
from skillrack.registry import Registry
from skillrack.support import system
from skillrack.support.errors import ConfigError
from skillrack.support.threads import resolve_future
from skillrack.view import View

# After SIGTERM, running calls get as long as a call may take by default.
DRAIN_SECONDS = 60

_listing = partial(option, heading="What clients get")
_limit = partial(option, heading="Limits and approvals")
_log = partial(option, heading="Logs")


@dataclass(frozen=True)
class ServiceOptions(SearchOptions):
    """The options that `serve` and `connect` have besides the common ones."""

    compact: Annotated[bool, _listing("--compact", "List search_tools and call_tool in place of the tools.")] = False
    code: Annotated[bool, _listing("--code", "Like --compact, with run_code, which runs programs.")] = False
    lazy: Annotated[bool, _listing("--lazy", "List cached tools; start each server at its first call.")] = False
    approver: Annotated[str | None, _limit("--approver MODULE:FUNCTION", "Approves in place of the user.")] = None
    rate_limit: Annotated[str | None, _limit("--rate-limit RATE", "Calls for each user, such as 60/minute.")] = None
    max_concurrent: Annotated[int | None, _limit("--max-concurrent N", "Calls at once for each user.", min=1)] = None
    store: Annotated[str | None, _limit("--store URL", "The Redis server that replicas share.")] = None
    audit: Annotated[str | None, _log("--audit FILE", "Append a line of JSON for each call.")] = None
    log_level: Annotated[logs.Level, _log("--log-level LEVEL", "debug, info, warning (default) or error.")] = "warning"
    log_format: Annotated[logs.Format, _log("--log-format FORMAT", "text (default) or json.")] = "text"

    def __post_init__(self) -> None:
        logs.configure(self.log_level, self.log_format)

    def registry_arguments(self) -> dict[str, Any]:
        """Return the arguments of `Registry` that these options set. Raises ConfigError."""
        arguments = {"watch": True, "lazy": self.lazy, "store": self.store}
        return {**arguments, "embedder": self.embedder(), "middleware": self._middleware()}

    def apply(self, view: View) -> View:
        """Return the view that clients get."""
        # The approver is the view's and not the registry's, so that it is never asked to accept an edit to the config.
        approve = modules.load_approver(self.approver) if self.approver else None
        return view.view(compact=self.compact, code=self.code, approve=approve)

    def _middleware(self) -> list[Middleware]:
        middleware: list[Middleware] = []
        if self.rate_limit is not None or self.max_concurrent:
            from skillrack.middleware.rate_limit import RateLimit

            middleware.append(RateLimit(self.rate_limit, self.max_concurrent))
        if self.audit is not None:
            from skillrack.middleware.audit import AuditLog

            try:
                # The audit log comes first, so that it records what the rate limit refuses.
                middleware.insert(0, AuditLog(self.audit))
            except OSError as error:
                hint = "Name a file that you can write."
                raise ConfigError(f"--audit {self.audit}: {error.strerror}.", hint) from None
        return middleware


def stop_signal() -> asyncio.Future[None]:
    """A future that is done at SIGTERM, or on Windows at Ctrl-Break."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    system.on_stop_signal(loop, lambda: resolve_future(stop, None))
    return stop


@asynccontextmanager
async def opening_in_background(
    setup: Setup, service: ServiceOptions, stop: asyncio.Future[None]
) -> AsyncIterator[View]:
    """Yield the view while its registry is still opening. If that fails, set `stop`, and raise after the block."""
    created: asyncio.Future[View] = asyncio.get_running_loop().create_future()
    reload_requested = asyncio.Event()
    system.on_reload_signal(asyncio.get_running_loop(), reload_requested.set)

    async def keep_open() -> None:
        async with setup.open(created.set_result, **service.registry_arguments()) as (registry, _):
            while await reload_requested.wait():
                reload_requested.clear()
                await _reload(registry)

    task = asyncio.create_task(keep_open())
    task.add_done_callback(lambda _: resolve_future(stop, None))
    try:
        either: list[asyncio.Future[Any]] = [created, task]
        await asyncio.wait(either, return_when="FIRST_COMPLETED")
        if task.done():
            task.result()
        yield service.apply(created.result())
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


async def _reload(registry: Registry) -> None:
    try:
        await registry.reload()
        problems = [each for each in registry.diagnostics() if each.code == "config_invalid"]
    except ConfigError as error:
        problems = [error.diagnostic()]
    for problem in problems:
        logs.show_diagnostic(replace(problem, message=f"the reload failed: {problem.message}"))
    if not problems:
        logs.announce("Reloaded.")
