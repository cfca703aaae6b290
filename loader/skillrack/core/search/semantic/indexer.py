"""Embeds a catalog's tools in the background, and ranks them by their similarity to a query."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from skillrack.core.catalog import Catalog, Snapshot
from skillrack.core.search.bm25 import Bm25Ranker, Matches, best_first
from skillrack.core.search.ranker import Embedder
from skillrack.core.search.semantic.embedder import CachedEmbedder, EmbedderChangedError, Vectors
from skillrack.core.search.tokenizer import split_name
from skillrack.core.subscribers import Subscribers
from skillrack.model.tool import Tool
from skillrack.support.errors import ConfigError, Diagnostic
from skillrack.support.loop import LoopRunner
from skillrack.support.text import replace_surrogates

log = logging.getLogger("skillrack")

# A tool's text or a query is cut to this length, which embedding services accept.
_MAX_TEXT_LENGTH = 2000
# After a failure, a search starts another attempt once this time has passed.
_RETRY_SECONDS = 30.0
# A thread that is still in a model's native code can crash the interpreter's exit.
_CLOSE_SECONDS = 2.0
# The rest of a score comes from BM25, which knows rare names and arguments that the embedder does not.
_SIMILARITY_WEIGHT = 0.7


@dataclass(frozen=True, eq=False)
class VectorIndex:
    """The vectors of one snapshot."""

    embedder: CachedEmbedder
    namespace: bytes
    texts: list[str]
    """One for each tool, in the order of the tools' names."""
    vectors: Vectors
    """A row for each text."""


class Indexer:
    """Keeps a vector for each tool, which all views share. Its async methods run on the registry's loop."""

    def __init__(self, embedder: Embedder, catalog: Catalog, runner: LoopRunner, subscribers: Subscribers) -> None:
        self.index: VectorIndex | None = None
        """The latest complete index, which may be of an earlier snapshot."""
        self._function = embedder
        self._embedder: CachedEmbedder | None = None
        self._catalog = catalog
        self._runner = runner
        self._task: asyncio.Task[None] | None = None
        self._attempted: Snapshot | None = None
        self._retry_at = math.inf
        self._closed = False
        self._unsubscribe = subscribers.add(lambda _: self._start())

    def restart(self) -> None:
        """Index again, even if the catalog has not changed. Safe to call from any thread."""
        self._attempted = None
        self._runner.call_soon(self._start)

    async def aclose(self) -> None:
        self._closed = True
        self._unsubscribe()
        if self._task:
            await asyncio.wait([self._task], timeout=_CLOSE_SECONDS)

    async def wait(self) -> None:
        """Wait until the current tools are indexed, or that has failed."""
        self._start()
        if self._task:
            # Unlike `await self._task`, this leaves the task running if the caller is cancelled.
            await asyncio.wait([self._task])

    def new_ranker(self) -> Bm25Ranker:
        return _HybridRanker(self)

    def retry_if_due(self) -> None:
        """Index again if the last attempt failed long enough ago. Safe to call from any thread."""
        if time.monotonic() > self._retry_at:
            self._retry_at = math.inf
            self.restart()

    def similarities(self, index: VectorIndex, query: str) -> Vectors | None:
        """Return the cosine of the query with each tool, or None if the embedder fails. Blocks."""
        try:
            (vector,) = index.embedder.embed(index.namespace, [_embeddable(query)])
        except EmbedderChangedError:
            self.index = None
            self.restart()
            return None
        except (Exception, SystemExit) as error:
            self._report(error)
            return None
        self._catalog.report(self)
        # The `@` operator would use BLAS, which keeps every core busy and can round equal rows differently.
        similarities: Vectors = np.einsum("ij,j->i", index.vectors, vector)
        return similarities

    def _start(self) -> None:
        """Start indexing if the catalog has changed."""
        if self._is_outdated() and (self._task is None or self._task.done()):
            self._task = self._runner.spawn(self._run())

    def _is_outdated(self) -> bool:
        return not self._closed and self._attempted is not self._catalog.snapshot

    async def _run(self) -> None:
        while self._is_outdated():
            snapshot = self._attempted = self._catalog.snapshot
            await self._runner.threads.run(self._update, snapshot)

    def _update(self, snapshot: Snapshot) -> None:
        texts = [_tool_text(entry.tool) for entry in snapshot.ordered]
        try:
            try:
                self.index = self._build(texts)
            except EmbedderChangedError:
                self.index = self._build(texts)
        except (Exception, SystemExit) as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._report(error)
        else:
            self._retry_at = math.inf
            self._catalog.report(self)

    def _build(self, texts: list[str]) -> VectorIndex | None:
        """Return the index of `texts`, or None if the registry closes first."""
        embedder = self._embedder = self._embedder or CachedEmbedder(self._function)
        namespace = embedder.namespace
        known: dict[str, Vectors] = {}
        if (previous := self.index) and previous.namespace == namespace:
            known.update(zip(previous.texts, previous.vectors, strict=True))
        for vectors in embedder.embed_all(namespace, [text for text in dict.fromkeys(texts) if text not in known]):
            if self._closed:
                return None
            known |= vectors
        return VectorIndex(embedder, namespace, texts, np.array([known[text] for text in texts]))

    def _report(self, error: BaseException) -> None:
        log.debug("The embedder failed.", exc_info=error)
        if not isinstance(error, ConfigError):
            # The error's text may hold an API key.
            hint = 'For the traceback, set the logger "skillrack" to DEBUG.'
            error = ConfigError(f"The embedder raised {type(error).__name__}.", hint)
        message = f"{error.message} Search matches words only."
        self._catalog.report(self, [Diagnostic("warning", "embedder_failed", "", message, error.hint)])


class _HybridRanker(Bm25Ranker):
    """Ranks by similarity and BM25, or by BM25 alone until every tool has a vector and whenever the embedder fails."""

    def __init__(self, indexer: Indexer) -> None:
        super().__init__()
        self._indexer = indexer
        self._compared: tuple[Mapping[str, Tool], VectorIndex | None, bool] = {}, None, False
        """The last tools and index that were compared, and whether the index is of those tools."""

    def rank(self, tools: Mapping[str, Tool], query: str) -> Matches:
        exact, word_scores = self.score(tools, query)
        self._indexer.retry_if_due()
        index = self._index_of(tools)
        query = query.strip()
        similarities = self._indexer.similarities(index, query) if index and query else None
        if similarities is None:
            return best_first(exact, word_scores)
        bm25 = np.array([word_scores.get(name, 0) for name in tools], np.float32)
        scores = _SIMILARITY_WEIGHT * _z_scores(similarities) + (1 - _SIMILARITY_WEIGHT) * _z_scores(bm25)
        is_match = (similarities > 0) | (bm25 > 0)
        return best_first(exact, dict(compress(zip(tools, scores.tolist(), strict=True), is_match)))

    def _index_of(self, tools: Mapping[str, Tool]) -> VectorIndex | None:
        index = self._indexer.index
        compared_tools, compared_index, is_current = self._compared
        if compared_tools is not tools or compared_index is not index:
            is_current = index is not None and index.texts == list(map(_tool_text, tools.values()))
            self._compared = tools, index, is_current
        return index if is_current else None


def _z_scores(scores: Vectors) -> Vectors:
    """Normalise the scores, so that the ranking does not depend on the range of a model's similarities."""
    normalized: Vectors = (scores - scores.mean()) / (scores.std() or 1)
    return normalized


def _tool_text(tool: Tool) -> str:
    """Return the text to embed. It leaves out the arguments, so it is the same whichever of them a view hides."""
    name = f"{tool.server or ''} {tool.original_name}"
    return _embeddable(f"{split_name(name[:_MAX_TEXT_LENGTH])}: {tool.description}")


def _embeddable(text: str) -> str:
    return replace_surrogates(text[:_MAX_TEXT_LENGTH])
