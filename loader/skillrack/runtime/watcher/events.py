"""File events from watchdog, for exactly the folders that matter."""

import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol


class Change(Enum):
    WRITING = auto()
    WRITTEN = auto()
    """Closed after writing, or moved into place."""
    GONE = auto()


Listener = Callable[[str, str, Change], None]
"""Takes the folder, the name in it, and what happened. Called on watchdog's threads."""


class Events(Protocol):
    def watch(self, folder: str, listener: Listener) -> Callable[[], None]:
        """Gives the function that ends the watch. Raises OSError."""

    def close(self) -> None: ...


def open_events() -> Events:
    return InotifyEvents() if sys.platform == "linux" else ObserverEvents()


class InotifyEvents:
    """One watch for each folder, through symlinks too.

    An Observer on Linux spends either a thread on each folder or a watch on every folder of a `node_modules`.
    """

    def __init__(self) -> None:
        from watchdog.observers.inotify_c import InotifyConstants as Bits
        from watchdog.observers.inotify_c import InotifyFD

        self._changes = {
            Bits.IN_CREATE: Change.WRITING,
            Bits.IN_MODIFY: Change.WRITING,
            Bits.IN_CLOSE_WRITE: Change.WRITTEN,
            Bits.IN_MOVED_TO: Change.WRITTEN,
            Bits.IN_DELETE: Change.GONE,
            Bits.IN_MOVED_FROM: Change.GONE,
            Bits.IN_DELETE_SELF: Change.GONE,
            Bits.IN_MOVE_SELF: Change.GONE,
        }
        self._mask: Any = sum(self._changes)
        self._inotify = InotifyFD()
        self._inotify.start()

    def watch(self, folder: str, listener: Listener) -> Callable[[], None]:
        callback = _Callback(folder, listener, self._changes, self._mask)
        key: Any = id(callback)
        descriptor = self._inotify.add_callback(os.fsencode(folder), self._mask, callback, key)
        return lambda: self._inotify.remove_callbacks([(descriptor, key)]) if callback.live else None

    def close(self) -> None:
        self._inotify.stop()
        self._inotify.join()


class _Callback:
    __slots__ = ("_changes", "_folder", "_listener", "_mask", "live")

    def __init__(self, folder: str, listener: Listener, changes: dict[Any, Change], mask: int) -> None:
        self._folder, self._listener, self._changes, self._mask = folder, listener, changes, mask
        self.live = True

    def on_event(self, event: Any) -> None:
        if change := self._changes.get(event.mask & self._mask):
            self._listener(self._folder, os.fsdecode(event.name), change)

    def on_watch_deleted(self, wd: Any) -> None:
        self.live = False

    def on_queue_overflow(self) -> None:
        """The sweep finds what was lost."""

    def on_events_lost(self) -> None:
        """The sweep finds what was lost."""


class ObserverEvents:
    """On macOS and Windows one recursive watch covers a whole tree."""

    def __init__(self) -> None:
        from watchdog.observers import Observer

        self._listeners: dict[str, dict[object, tuple[str, Listener]]] = {}
        self._trees: dict[str, Any] = {}
        self._observer = Observer()
        self._observer.start()

    def watch(self, folder: str, listener: Listener) -> Callable[[], None]:
        real, key = os.path.realpath(folder), object()
        if not any(real == tree or real.startswith(tree + os.sep) for tree in self._trees):
            handler: Any = self
            self._trees[real] = self._observer.schedule(handler, real, recursive=True)
        self._listeners.setdefault(real, {})[key] = folder, listener

        def end() -> None:
            del self._listeners[real][key]
            if not self._listeners[real]:
                del self._listeners[real]
                if real in self._trees:
                    self._observer.unschedule(self._trees.pop(real))

        return end

    def dispatch(self, event: Any) -> None:
        changes = {"created": Change.WRITING, "modified": Change.WRITING, "closed": Change.WRITTEN}
        if event.event_type in ("moved", "deleted"):
            self._tell(event.src_path, Change.GONE)
            self._tell(event.dest_path, Change.WRITTEN)
        elif event.event_type in changes:
            self._tell(event.src_path, changes[event.event_type])

    def _tell(self, path: str, change: Change) -> None:
        parent, name = os.path.split(path)
        for folder, listener in tuple(self._listeners.get(parent, {}).values()):
            listener(folder, name, change)

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()
