import asyncio
import json
import shutil
import subprocess
import sys

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from skillrack import Context, Policy, Registry, tool
from skillrack.middleware import AuditLog, OpenTelemetry
from support import eventually

read = tool(name="read", read_only=True, description="Read.")(lambda key: key)
write = tool(name="write")(lambda key: key)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_the_audit_log_has_who_what_and_how_it_ended_but_no_values(tmp_path):
    path, secret = tmp_path / "logs/audit.jsonl", {"key": "hunter2"}
    async with Registry(tools=[read, write], middleware=[AuditLog(path)]) as registry:
        view = registry.view(context=Context(user_id="u1", roles={"b", "a"}, token="hunter2"))
        await view.view(compact=True).call("call_tool", {"name": "read", "arguments": secret})
        for answer in (None, lambda request: True, lambda request: False):
            await view.view(approve=answer).call("write", secret)
        await view.call("read", '{"key": "hunter2')
        await view.view(policy=Policy(deny="*")).call("read\nforged", secret)
    lines = records(path)
    assert [(line["tool"], line["decision"], line["outcome"]) for line in lines] == [
        ("read", "allowed", "ok"),
        ("write", "approval_required", "approval_required"),
        ("write", "approved", "ok"),
        ("write", "denied", "denied"),
        ("read", "refused", "invalid_arguments"),
        ("read\nforged", "refused", "not_found"),
    ]
    assert list(lines[0]) == [
        *("version", "time", "execution_id", "parent_execution_id", "user_id", "roles", "agent_id", "thread_id"),
        *("tool", "kind", "server", "decision", "outcome", "duration"),
    ]
    assert (lines[0]["version"], lines[0]["user_id"], lines[0]["roles"]) == (1, "u1", ["a", "b"])
    assert ("hunter2" in path.read_text(), path.stat().st_mode & 0o777) == (False, 0o600)


async def test_a_cancelled_call_is_audited_and_an_unwritable_log_stops_calls(tmp_path):
    began = []

    @tool(read_only=True)
    async def hang():
        began.append(1)
        await asyncio.Event().wait()

    async with Registry(tools=[hang], middleware=[AuditLog(tmp_path / "logs/audit")]) as registry:
        task = asyncio.create_task(registry.call("hang"))
        await eventually(lambda: began)
        task.cancel()
        await asyncio.wait([task])
        assert records(tmp_path / "logs/audit")[0]["outcome"] == "cancelled"
        shutil.rmtree(tmp_path / "logs")
        assert ((await registry.call("hang")).error.code, began) == ("unavailable", [1])


WRITER = """
import sys
from skillrack import Registry
from skillrack.middleware import AuditLog
with Registry(middleware=[AuditLog(sys.argv[1], arguments=True)]) as registry:
    for _ in range(100):
        registry.call_sync("any", {"text": sys.argv[2] * 100_000})
"""


def test_lines_from_several_processes_stay_whole(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "audit", letter]) for letter in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    lines = records(tmp_path / "audit")
    assert sorted(line["arguments"]["text"] for line in lines) == sorted([c * 100_000 for c in "abcd"] * 100)
    assert len({line["execution_id"] for line in lines}) == 400


async def test_spans_follow_the_conventions_and_nest():
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    outer = tool(name="outer", read_only=True)(lambda: registry.call_sync("read", {"key": "hunter2"}).text)
    async with Registry(tools=[read, outer], middleware=[OpenTelemetry(provider)]) as registry:
        await registry.view(context=Context(thread_id="t1")).call("outer")
        await registry.call("made-up")
    inner, parent, failed = spans.get_finished_spans()
    assert (inner.name, inner.parent.span_id) == ("execute_tool read", parent.context.span_id)
    assert dict(inner.attributes) | {"gen_ai.tool.call.id": "id"} == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "read",
        "gen_ai.tool.call.id": "id",
        "gen_ai.tool.description": "Read.",
        "gen_ai.tool.type": "function",
        "skillrack.decision": "allowed",
    }
    assert parent.attributes["gen_ai.conversation.id"] == "t1"
    assert (failed.name, failed.attributes["error.type"]) == ("execute_tool", "not_found")
    assert failed.status.status_code == StatusCode.ERROR
