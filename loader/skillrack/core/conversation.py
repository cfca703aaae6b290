"""What all views of one conversation share, and its saved form. It holds no message or result."""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import asdict, replace
from hashlib import blake2b
from typing import Any, NamedTuple
from zlib import crc32

import jsonschema_rs

from skillrack.model.context import Context, user_key
from skillrack.model.tool import Tool
from skillrack.support.jsondata import JsonObject

MAX_ADDRESSES = 2_000
MAX_PHRASES = 3_000
MAX_WRITTEN_WORDS = 15_000
MAX_KEPT_PACKAGES = 100
MAX_LISTINGS = 16

_VERSION = 1

_HASHES = {"type": "array", "items": {"type": "string", "pattern": "^[0-9a-f]{16}$"}}
# The schema of each field of the saved form, which `ConversationState.to_json` writes and `_restore` reads.
_FIELDS: JsonObject = {
    "version": {"const": _VERSION},
    "user_id": {"type": ["string", "null"]},
    "tenant": {"type": ["string", "null"]},
    "thread_id": {"type": "string"},
    "salt": {"type": "string", "pattern": "^[0-9a-f]{32}$"},
    "addresses": _HASHES | {"maxItems": MAX_ADDRESSES},
    "phrases": _HASHES | {"maxItems": MAX_PHRASES},
    "written": {"type": ["array", "null"], "items": {"type": "integer"}, "maxItems": MAX_WRITTEN_WORDS},
    "packages": {"type": "array", "items": {"type": "string"}, "maxItems": MAX_KEPT_PACKAGES},
    "defer": {"type": "boolean"},
    # This is JSON text, because a database may reorder an object's keys, which would change the definitions' bytes.
    "definitions": {"type": "string"},
}


class Listing(NamedTuple):
    """What a compact view puts before the messages of each request."""

    tools: tuple[Tool, ...]
    reader: Tool | None
    instructions: str


class ConversationState:
    """Any thread may use it. Raises ValueError if `saved` is not a state of the user and tenant of `context`.

    Attributes:
        lock: Held for every change, and while the state is saved.
        packages: Those that were approved for a command, and that later commands get too.
        open_questions: By the key of a destination, a future that is done when the approver has answered about it.
        defer: Whether adapters use the provider's deferred loading.
        loaded: By name, each tool that the history refers to, with the listing key of the view that loaded it.
    """

    def __init__(self, context: Context, saved: Any = None, *, defer: bool = False) -> None:
        self.user = user_key(context)
        self.thread_id = os.urandom(16).hex()
        self.lock = threading.Lock()
        self.open_questions: dict[str, Future[None]] = {}
        self.packages: tuple[str, ...] = ()
        self._salt = os.urandom(16)
        # Addresses and phrases have separate limits, so that a long text does not push an address out.
        self._addresses: OrderedDict[str, None] = OrderedDict()
        self._phrases: OrderedDict[str, None] = OrderedDict()
        # No word is ever dropped, so a model that floods this set only causes more questions.
        self._written: set[int] | None = set()
        self.defer = bool(defer)
        self.loaded: dict[str, tuple[str, Tool]] = {}
        self._listings: OrderedDict[str, Listing] = OrderedDict()
        if saved is not None:
            self._restore(saved)
        if context.thread_id:
            self.thread_id = str(context.thread_id)

    def knows(self, keys: Iterable[str]) -> bool:
        """Whether any of the keys of a destination is known."""
        return any(each in self._addresses or each in self._phrases for each in map(self._hash, keys))

    def add_known(self, addresses: list[str], phrases: list[str]) -> None:
        """Make these keys known. Past the limits, those that were added longest ago are forgotten."""
        for known, keys, limit in ((self._addresses, addresses, MAX_ADDRESSES), (self._phrases, phrases, MAX_PHRASES)):
            hashes = list(map(self._hash, keys[-limit:]))
            with self.lock:
                for each in hashes:
                    known[each] = None
                    known.move_to_end(each)
                while len(known) > limit:
                    known.popitem(last=False)

    def add_written(self, words: Iterable[bytes] | None) -> None:
        """Record words that the model has given to a tool which may store them. None stands for every word."""
        checksums = None if words is None else set(map(crc32, words))
        with self.lock:
            if self._written is not None and checksums is not None:
                self._written |= checksums
            if checksums is None or len(self._written or ()) > MAX_WRITTEN_WORDS:
                self._written = None

    def may_have_written(self, word: bytes) -> bool:
        written = self._written
        return written is None or crc32(word) in written

    def listing(self, key: str, build: Callable[[], Listing]) -> Listing:
        """Return the first listing of the views that have this key. Past the limit, the least recently used goes."""
        listing = self._listings.get(key) or build()
        with self.lock:
            listing = self._listings.setdefault(key, listing)
            self._listings.move_to_end(key)
            if len(self._listings) > MAX_LISTINGS:
                self._listings.popitem(last=False)
        return listing

    def add_loaded(self, key: str, tools: Iterable[Tool]) -> None:
        with self.lock:
            # The dict is replaced and not changed, because it is read without the lock.
            self.loaded = self.loaded | {tool.name: (key, tool) for tool in tools}

    def to_json(self) -> JsonObject:
        with self.lock:
            return {
                "version": _VERSION,
                "user_id": self.user.user_id,
                "tenant": self.user.tenant,
                "thread_id": self.thread_id,
                "packages": list(self.packages),
                "salt": self._salt.hex(),
                "addresses": list(self._addresses),
                "phrases": list(self._phrases),
                "written": None if self._written is None else sorted(self._written),
                "defer": self.defer,
                "definitions": json.dumps([self._listings, list(self.loaded.values())], default=asdict),
            }

    def _restore(self, saved: Any) -> None:
        version = saved.get("version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > _VERSION:
            raise ValueError(f"The state has version {version}, and needs a newer skillrack.")
        try:
            jsonschema_rs.validate({"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}, saved)
            listings, loaded = json.loads(saved["definitions"])
            for key, (tools, reader, instructions) in listings.items():
                self._listings[key] = Listing(tuple(map(_tool, tools)), reader and _tool(reader), instructions)
            self.loaded = {tool["name"]: (key, _tool(tool)) for key, tool in loaded}
        except (ValueError, TypeError, KeyError, AttributeError):
            message = "This is not the state of a conversation. Pass what `state()` returned, and not as JSON text."
            raise ValueError(message) from None
        if (saved["tenant"], saved["user_id"]) != self.user:
            raise ValueError("The state is of another user or tenant. Resume it on a view with the same context.")
        self.thread_id = saved["thread_id"]
        self.defer |= saved["defer"]
        self.packages = tuple(saved["packages"])
        self._salt = bytes.fromhex(saved["salt"])
        self._addresses = OrderedDict.fromkeys(saved["addresses"])
        self._phrases = OrderedDict.fromkeys(saved["phrases"])
        self._written = None if saved["written"] is None else set(saved["written"])

    def _hash(self, key: str) -> str:
        return blake2b(key.encode(errors="surrogatepass"), digest_size=8, salt=self._salt).hexdigest()


def _tool(saved: JsonObject) -> Tool:
    return replace(Tool(**saved), icons=tuple(saved["icons"]))
