"""`skillrack watch`."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from skillrack.cli import logs, output
from skillrack.cli.options import SKILLS, Json, Setup
from skillrack.registry import Registry
from skillrack.types.errors import ConfigError
from skillrack.view import View

# Below what the eye notices after a save.
_BETWEEN_LOOKS = 0.1


async def command(setup: Setup, as_json: Json = False) -> None:
    """Show servers, tools and problems as files are saved.

    A terminal gets a live screen. A pipe gets one line for each change, or with --json one object a line.

    Examples:
      skillrack watch
      skillrack watch | tee changes.log
    """
    setup.require_something()
    with logs.without_diagnostics():
        async with setup.open(watch=True, skills=setup.skills or [SKILLS]) as (registry, view):
            await _watch(registry, view, None if setup.skills else SKILLS, as_json)


async def _watch(registry: Registry, view: View, default_folder: str | None, as_json: bool) -> None:
    from skillrack.cli.watching.journal import Journal

    is_screen = output.can_draw() and not as_json
    how = f"If the edit is yours, {'press r' if is_screen and output.can_ask() else 'start this command again'}."
    journal = Journal(registry, view, ignored_folder=default_folder, how_to_apply=how)
    typed: asyncio.Queue[str] = asyncio.Queue()
    # So that the terminal is put back, and the servers are closed in order.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, typed.put_nowait, "q")

    def print_news() -> None:
        for happening in journal.news():
            if as_json:
                output.out_json(happening.as_json(), one_line=True)
            else:
                output.out(*happening.line())

    if not is_screen:
        await _until_quit(registry, typed, print_news)
        return
    from skillrack.cli.watching.screen import Screen, keys

    screen = Screen(registry, view)
    with keys(typed.put_nowait), screen.live:
        await _until_quit(registry, typed, lambda: screen.show(journal.news(), journal.problems))


async def _until_quit(registry: Registry, typed: asyncio.Queue[str], look: Callable[[], None]) -> None:
    reloading: asyncio.Task[None] | None = None
    key = ""
    while key != "q":
        if key == "r" and (reloading is None or reloading.done()):
            reloading = asyncio.create_task(_reload(registry))
        look()
        key = ""
        with suppress(TimeoutError):
            async with asyncio.timeout(_BETWEEN_LOOKS):
                key = (await typed.get()).lower()


async def _reload(registry: Registry) -> None:
    # A config that does not parse is on the screen already, as a diagnostic.
    with suppress(ConfigError):
        await registry.reload()
