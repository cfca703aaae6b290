"""A client's trace continues through the gateway to the server."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from serve import rig
from servers.rig import registry_of
from skillrack.middleware import OpenTelemetry

TRACE_ID = "1234567890abcdef" * 2
SPAN_ID = "fedcba0987654321"
CONTEXT = {"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01", "tracestate": "vendor=1"}


async def meta_at_the_server(url, meta):
    return (await rig.call(url, "s__meta", {}, meta=meta))["result"]["structuredContent"]


async def test_the_clients_span_is_the_parent_of_the_calls_span_and_that_of_the_servers():
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with (
        registry_of(rig.MODERN_UPSTREAM, middleware=[OpenTelemetry(provider)]) as registry,
        rig.gateway(registry) as url,
    ):
        received = await meta_at_the_server(url, CONTEXT)
    [span] = exporter.get_finished_spans()
    assert f"{span.parent.span_id:016x}" == SPAN_ID
    assert received["traceparent"] == f"00-{TRACE_ID}-{span.context.span_id:016x}-01"
    assert received["tracestate"] == "vendor=1"


async def test_without_the_middleware_the_context_is_passed_on_for_that_call_only():
    async with registry_of(rig.MODERN_UPSTREAM) as registry, rig.gateway(registry) as url:
        assert (await meta_at_the_server(url, CONTEXT))["traceparent"] == CONTEXT["traceparent"]
        assert "traceparent" not in await meta_at_the_server(url, {})
