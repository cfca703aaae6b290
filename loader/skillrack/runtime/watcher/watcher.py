"""Decides when to look at which folder: soon after an event, and in a sweep for what events miss."""

import errno
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from skillrack.runtime.threads import GilYielder
from skillrack.runtime.watcher.events import Change, Events, open_events
from skillrack.types.binding import CatalogWriter
from skillrack.types.diagnostic import Diagnostic

log = logging.getLogger("skillrack")

# How long a file must be unchanged before it is read, if its writer is not known to have closed it.
QUIET_SECONDS = 0.5
# The same in a folder that was not watched yet, where the close came too early to be seen.
NEW_QUIET_SECONDS = 0.1
# Gathers the events of one save.
_AFTER_CLOSE = 0.002
# Lets both halves of a rename, or of a swap of two folders, arrive.
_AFTER_LISTING = 0.03
# An editor that saves by moving the old file away has the new one in place by then.
_AFTER_REMOVAL = 0.15

_SWEEP_SECONDS = 1.0
# Of one core. Below 1%, to leave room for the thread's own waking.
_SWEEP_SHARE = 0.006
_JOIN_SECONDS = 5.0


class WatchTarget(Protocol):
    """Something that is read from folders."""

    def folders(self) -> Mapping[str, Hashable]:
        """The folders to watch, each with a value that changes when another folder takes its place.

        The same object until they change.
        """

    def is_content(self, name: str) -> bool:
        """Whether a file of this name is read, and not just listed."""

    def stale(self, among: Iterable[str] | None = None) -> list[str]:
        """The folders in which `stat` shows a change."""

    def refresh(self, folders: Mapping[str, float]) -> Mapping[str, float]:
        """Read these again, but no file that changed within the seconds given. Gives the folders put off for that."""


class _Hint(NamedTuple):
    due: float
    quiet: float


class Watcher:
    def __init__(self, writer: CatalogWriter) -> None:
        self._subjects: tuple[WatchTarget, ...] = ()
        self._added = False
        self._writer = writer
        self._events: Events | None = None
        self._watches: dict[WatchTarget, dict[tuple[str, Hashable], Callable[[], None]]] = {}
        self._followed: dict[WatchTarget, Mapping[str, Hashable]] = {}
        self._hints: dict[tuple[WatchTarget, str], _Hint] = {}
        self._wake = threading.Condition()
        self._wake_at = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="skillrack-watcher", daemon=True)

    def add(self, subject: WatchTarget) -> None:
        """Watch `subject` from now on. The first one starts the thread."""
        with self._wake:
            if self._closed or subject in self._subjects:
                return
            if not self._subjects:
                self._thread.start()
            self._watches[subject] = {}
            self._subjects += (subject,)
            self._added = True
            self._wake.notify()

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        if self._subjects:
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        try:
            self._events = open_events()
        except OSError as error:
            self._go_without_events(error)
        try:
            sweep_at = time.monotonic() + _SWEEP_SECONDS
            while (due := self._wait(sweep_at)) is not None:
                try:
                    for subject in self._subjects:
                        if subject not in self._followed:
                            self._follow(subject)
                    for subject, folders in due.items():
                        self._refresh(subject, folders)
                    if time.monotonic() >= sweep_at:
                        sweep_at = time.monotonic() + _SWEEP_SECONDS
                        sweep_at = max(sweep_at, time.monotonic() + self._sweep() / _SWEEP_SHARE)
                except Exception:
                    log.exception("Reloading failed. Watching goes on.")
        finally:
            if self._events:
                self._events.close()

    def _wait(self, sweep_at: float) -> dict[WatchTarget, dict[str, float]] | None:
        """The folders that are due, once any is or the sweep is. None when closed."""
        with self._wake:
            while not self._closed:
                if self._added:
                    self._added = False
                    return {}
                now = time.monotonic()
                self._wake_at = min(sweep_at, min((hint.due for hint in self._hints.values()), default=sweep_at))
                if self._wake_at > now:
                    self._wake.wait(self._wake_at - now)
                    continue
                due: dict[WatchTarget, dict[str, float]] = {}
                for subject, folder in [key for key, hint in self._hints.items() if hint.due <= now]:
                    due.setdefault(subject, {})[folder] = self._hints.pop((subject, folder)).quiet
                return due
        return None

    def _heard(self, subject: WatchTarget, folder: str, name: str, change: Change) -> None:
        if not subject.is_content(name):
            self._hint(subject, folder, _AFTER_LISTING, QUIET_SECONDS)
        elif change is Change.WRITTEN:
            self._hint(subject, folder, _AFTER_CLOSE, 0, overrule=True)
        else:
            delay = _AFTER_REMOVAL if change is Change.GONE else QUIET_SECONDS
            self._hint(subject, folder, delay, QUIET_SECONDS, overrule=True)

    def _hint(self, subject: WatchTarget, folder: str, delay: float, quiet: float, *, overrule: bool = False) -> None:
        with self._wake:
            if overrule or (subject, folder) not in self._hints:
                hint = self._hints[subject, folder] = _Hint(time.monotonic() + delay, quiet)
                if hint.due < self._wake_at:
                    self._wake.notify()

    def _refresh(self, subject: WatchTarget, folders: dict[str, float]) -> None:
        for folder, quiet in subject.refresh(folders).items():
            self._hint(subject, folder, _AFTER_LISTING, quiet)
        self._follow(subject)

    def _sweep(self) -> float:
        """Gives the processor time that it took."""
        began = time.thread_time()
        for subject in self._subjects:
            # A manual reload may have found folders that the watcher has not seen.
            self._follow(subject)
            for folder in subject.stale():
                self._hint(subject, folder, _AFTER_REMOVAL, QUIET_SECONDS)
        return time.thread_time() - began

    def _follow(self, subject: WatchTarget) -> None:
        """Watch the folders that the subject has now."""
        folders = subject.folders()
        if self._events is None or folders is self._followed.get(subject):
            return
        self._followed[subject] = folders
        watches, listener = self._watches[subject], partial(self._heard, subject)
        for key in watches.keys() - folders.items():
            with suppress(OSError, KeyError):
                watches.pop(key)()
        added, pace = folders.items() - watches.keys(), GilYielder()
        for key in added:
            pace.step()
            try:
                watches[key] = self._events.watch(key[0], listener)
            except OSError as error:
                # Any other error is a folder that has just gone, which the sweep will see.
                if error.errno in (errno.ENOSPC, errno.EMFILE):
                    self._go_without_events(error)
                    return
        # Whatever changed between the read and the watch gave no event.
        for folder in subject.stale(folder for folder, _ in added):
            self._hint(subject, folder, _AFTER_LISTING, NEW_QUIET_SECONDS)

    def _go_without_events(self, error: OSError) -> None:
        """Gives all watches back, so that the user's editor and other programs are not left with none."""
        if self._events:
            self._events.close()
        self._events = None
        message = f"file events are not available ({error.strerror}), so an edit takes a second or more to go live."
        hint = "On Linux, raise fs.inotify.max_user_watches and max_user_instances with sysctl."
        source = next((folder for subject in self._subjects for folder in subject.folders()), "")
        self._writer.report(self, [Diagnostic("warning", "watch_limit", source, message, hint)])
