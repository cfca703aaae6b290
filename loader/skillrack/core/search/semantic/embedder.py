"""A host's embedder, with its results checked and cached on disk.

Vectors are stored under the embedder's name, its `cache_key` if it has one, and its vector for a fixed text, the probe.
The probe tells apart embedders of the same name, and shows when the model behind a service has changed.
"""

import logging
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from skillrack.core.search.ranker import Embedder
from skillrack.support.errors import ConfigError
from skillrack.support.files import make_private_folder
from skillrack.support.user_folders import user_cache_folder

log = logging.getLogger("skillrack")

Vectors = NDArray[np.float32]

_PROBE = "Find the tool that reads a file, sends a message or looks up tomorrow's weather."
# This distance between unit vectors allows for the rounding of a GPU, and is far less than two models differ by.
_MAX_PROBE_DISTANCE = 0.02
# A trained model's vector has hundreds of distinct values. One with few, such as word counts, identifies no embedder.
_MIN_DISTINCT_PROBE_VALUES = 32
# Each batch is cached as it is done, so little is lost when the registry closes or the embedder fails.
_BATCH_SIZE = 32
# The largest models have a few thousand dimensions.
MAX_DIMENSIONS = 16_384
_STORED_TYPE = np.dtype("<f4")

# This is room for about 130,000 vectors of the default model.
MAX_CACHE_BYTES = 256 << 20
# The version is in the name, so that releases with different formats can run side by side.
_FILE = "v1.sqlite3"
_SCHEMA = """CREATE TABLE IF NOT EXISTS vectors
    (key BLOB PRIMARY KEY, day_used INTEGER NOT NULL, checksum INTEGER NOT NULL, vector BLOB NOT NULL)"""
_SELECT = "SELECT day_used, checksum, CAST(vector AS BLOB) FROM vectors WHERE key = ?"
_EVICT = """DELETE FROM vectors WHERE rowid IN
    (SELECT rowid FROM vectors ORDER BY day_used, rowid LIMIT (SELECT count(*) / 4 + 1 FROM vectors))"""
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
# SQLite's result codes for a file that is not a database, is corrupt, or has other tables.
_DAMAGED = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR)


class InvalidVectorsError(ConfigError):
    def __init__(self, returned: str) -> None:
        hint = "It must return one vector of numbers for each text, all of one length and the same each time."
        super().__init__(f"The embedder returned {returned}.", hint)


class EmbedderChangedError(InvalidVectorsError):
    """The embedder's vectors cannot be compared with the earlier ones. It has a new namespace now."""


class CachedEmbedder:
    """Gives vectors of length 1. Its methods block, raise what the embedder raises, and can run in any thread."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        named = embedder if hasattr(embedder, "__qualname__") else type(embedder)
        self._cache_key = getattr(embedder, "cache_key", None)
        identity = getattr(named, "__module__", ""), named.__qualname__, self._cache_key
        self._identity = sha256(ascii(identity).encode()).digest()
        stored = _read_cache(self._identity, [_PROBE])
        self._probe = stored.get(_PROBE, np.empty(0, _STORED_TYPE))
        self._is_verified = False
        self._lock = threading.Lock()
        # Without a key, the stored probe may be that of another embedder with the same name.
        if not stored or self._cache_key is None:
            self._verify()

    @property
    def namespace(self) -> bytes:
        """Vectors can be compared only if they are from the same namespace."""
        return sha256(self._identity + self._probe.tobytes()).digest()

    def embed_all(self, namespace: bytes, texts: list[str]) -> Iterator[dict[str, Vectors]]:
        """Yield the vectors of `texts`: first those in the cache, and then the others a batch at a time."""
        yield (cached := _read_cache(namespace, texts))
        missing = [text for text in texts if text not in cached]
        for start in range(0, len(missing), _BATCH_SIZE):
            batch = missing[start : start + _BATCH_SIZE]
            vectors = dict(zip(batch, self.embed(namespace, batch), strict=True))
            self._store(namespace, vectors)
            yield vectors

    def embed(self, namespace: bytes, texts: Sequence[str]) -> Vectors:
        """Return a row for each text. Raises EmbedderChangedError if they would not belong to `namespace`."""
        try:
            if not self._is_verified:
                self._verify()
            if namespace != self.namespace:
                raise EmbedderChangedError("different vectors for the same text")
            vectors = self._call(texts)
            if vectors.shape[1] != len(self._probe):
                raise InvalidVectorsError(f"vectors of length {vectors.shape[1]} after ones of {len(self._probe)}")
        except Exception:
            # A service that has failed may come back with another model.
            self._is_verified = False
            raise
        return vectors

    def _verify(self) -> None:
        # The probe gets a call of its own, because some models' vectors depend on the other texts of a batch.
        (probe,) = self._call([_PROBE])
        with self._lock:
            if probe.shape != self._probe.shape or np.linalg.norm(probe - self._probe) > _MAX_PROBE_DISTANCE:
                self._probe = probe
                self._store(self._identity, {_PROBE: probe})
            self._is_verified = True

    def _store(self, namespace: bytes, vectors: Mapping[str, Vectors]) -> None:
        """Write vectors to disk, unless another embedder might have the same namespace and take them for its own."""
        if self._cache_key is not None or len(np.unique(self._probe)) >= _MIN_DISTINCT_PROBE_VALUES:
            _use_cache(partial(_write_cache, namespace, vectors))

    def _call(self, texts: Sequence[str]) -> Vectors:
        result = self._embedder(list(texts))
        # A generator runs the embedder's own code, whose errors the `try` below must not catch.
        rows = list(result) if isinstance(result, Iterable) else result
        try:
            vectors = np.array(rows, dtype=np.float64)
        except (TypeError, ValueError):
            vectors = None
        if vectors is not None and vectors.ndim and len(vectors) != len(texts):
            raise InvalidVectorsError(f"{len(vectors)} vectors instead of {len(texts)}")
        if vectors is None or vectors.ndim != 2:
            raise InvalidVectorsError("something other than lists of numbers that are equally long")
        if not 0 < vectors.shape[1] <= MAX_DIMENSIONS:
            raise InvalidVectorsError(f"vectors of length {vectors.shape[1]}; it must be from 1 to {MAX_DIMENSIONS:,}")
        if not np.isfinite(vectors).all():
            raise InvalidVectorsError("a vector with NaN or infinity in it")
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return (vectors / np.where(lengths > 0, lengths, 1)).astype(_STORED_TYPE)


def _read_cache(namespace: bytes, texts: Iterable[str]) -> dict[str, Vectors]:
    """Return the vectors of those texts that have one."""
    found = {}
    today = _today()

    def read(database: sqlite3.Connection) -> None:
        used = []
        for text in texts:
            key = _key(namespace, text)
            for day_used, checksum, vector in database.execute(_SELECT, (key,)):
                if vector and checksum == zlib.crc32(key + vector):
                    found[text] = np.frombuffer(vector, _STORED_TYPE)
                    if day_used != today:
                        used.append((today, key))
        database.executemany("UPDATE vectors SET day_used = ? WHERE key = ?", used)

    _use_cache(read)
    return found


def _write_cache(namespace: bytes, vectors: Mapping[str, Vectors], database: sqlite3.Connection) -> None:
    """Store the vectors, and evict those that were used least recently once the file is past its limit."""
    keyed = ((_key(namespace, text), vector.tobytes()) for text, vector in vectors.items())
    rows = [(key, _today(), zlib.crc32(key + vector), vector) for key, vector in keyed]
    database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?, ?)", rows)
    if database.execute(_USED_BYTES).fetchone()[0] > MAX_CACHE_BYTES:
        database.execute(_EVICT)


def _use_cache(action: Callable[[sqlite3.Connection], None]) -> None:
    """Run `action` on the SQLite file that a user's processes share. Any problem with the file is only a miss."""
    path = user_cache_folder() / "vectors" / _FILE
    try:
        if not path.exists():
            make_private_folder(path.parent)
            path.touch(mode=0o600)
        # Each use has its own connection, so that none is shared between threads or kept across a fork.
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(_SCHEMA)
            action(database)
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        log.debug("The vector cache %s cannot be used: %s", path, error)
        # SQLite's message quotes a damaged schema, and is then not always UTF-8.
        if isinstance(error, UnicodeDecodeError) or getattr(error, "sqlite_errorcode", None) in _DAMAGED:
            with suppress(OSError):
                path.unlink()


def _key(namespace: bytes, text: str) -> bytes:
    """The key is a hash, so that no text is stored."""
    return sha256(namespace + text.encode()).digest()


def _today() -> int:
    return int(time.time() // (24 * 3600))
