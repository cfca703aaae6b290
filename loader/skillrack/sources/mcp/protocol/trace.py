"""W3C trace context in a request's `_meta`. OpenTelemetry is used only if the host has imported it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_KEYS = ("traceparent", "tracestate", "baggage")
# The limit that W3C sets for baggage, the longest of the three.
_MAX_VALUE_LENGTH = 8192

_RECEIVED: ContextVar[dict[str, str] | None] = ContextVar("skillrack_trace_context", default=None)


def extract(meta: Any) -> dict[str, str]:
    """Return the trace context in a request's `_meta`. It is empty if there is none."""
    if type(meta) is not dict:
        return {}
    return {key: meta[key] for key in _KEYS if type(meta.get(key)) is str and len(meta[key]) <= _MAX_VALUE_LENGTH}


@contextmanager
def continued(received: dict[str, str]) -> Iterator[None]:
    """Make a context from `extract` the parent of the spans and requests inside the block."""
    with ExitStack() as stack:
        stack.callback(_RECEIVED.reset, _RECEIVED.set(received))
        if "opentelemetry.trace" in sys.modules:
            from opentelemetry import context, propagate

            stack.callback(context.detach, context.attach(propagate.extract(received)))
        yield


def current() -> dict[str, str] | None:
    """Return the `_meta` entries for an outgoing request: those of the current span, or else the received ones."""
    # `opentelemetry.context` holds the current span, so without it there can be none.
    context = sys.modules.get("opentelemetry.context")
    if context is None or not hasattr(context, "get_current") or not context.get_current():
        return _RECEIVED.get()
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return extract(carrier) or _RECEIVED.get()
