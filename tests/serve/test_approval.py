"""What the person sees is what runs, and only their explicit answer to our own question approves it."""

import asyncio
import json
from asyncio.subprocess import PIPE
from dataclasses import replace

import pytest
from mcp_types import ElicitResult

from serve import functions, rig
from serve.rig import YES
from skillrack import CallFinished, Policy, Registry, tool
from skillrack.middleware import AuditLog
from skillrack.serve import create_app
from support import eventually, write_config

SECRET = "0123456789abcdef" * 2
EXECUTION_ID = Policy(fixed_arguments={"append": {"tenant": lambda context: context.execution_id}})


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


async def call(url, name, arguments, token="bob", **more):
    return (await rig.call(url, name, arguments, token, **more))["result"]


async def test_a_client_that_cannot_ask_is_refused_with_the_ways_forward(url, registry, era, runs, caplog):
    caplog.set_level("INFO", "skillrack")
    digest = (await registry.view(context=rig.USERS["bob"]).check("append", {"path": str(runs)})).digest
    async with rig.over_http(url, era) as client:
        refused = await client.call_tool("append", {"path": str(runs)})
        asked = await client.call_tool("up__ask", {"questions": [rig.NAME_FORM]})
    assert refused.meta["skillrack/error"]["code"] == "approval_required"
    assert "elicitation" in refused.content[0].text
    assert all(way in caplog.text and way not in refused.model_dump_json() for way in ("auto_approve", "--tier"))
    assert digest not in refused.model_dump_json()
    assert not runs.exists()
    assert json.loads(asked.content[0].text) == [{"action": "decline"}]


async def test_a_digest_approves_nothing(url, registry, runs):
    arguments = {"path": str(runs)}
    digest = (await registry.view(context=rig.USERS["bob"]).check("append", arguments)).digest
    for more in ({"requestState": digest, "inputResponses": YES}, {"inputResponses": YES}, {"approved": digest}):
        answer = await call(url, "append", arguments, **more)
        assert answer["resultType"] == "input_required"
        assert digest not in json.dumps(answer)
    async with rig.http(url) as client:
        request = rig.plain("append", **arguments)
        request["json"]["approved"] = digest
        assert (await client.post(**request)).json()["code"] == "approval_required"
    assert not runs.exists()


async def test_the_plain_route_tells_the_operator_how_to_allow_a_call(url, runs):
    async with rig.http(url) as client:
        error = (await client.post(**rig.plain("append", path=str(runs)))).json()["error"]
    assert "auto_approve" in error
    assert "--approver" in error


async def approval_of(url, arguments):
    return {"requestState": (await call(url, "append", arguments))["requestState"], "inputResponses": YES}


async def test_an_approval_holds_for_one_call(url, runs):
    arguments = {"path": str(runs)}
    approval = await approval_of(url, arguments)
    assert (await call(url, "append", arguments, **approval))["isError"] is False
    assert (await call(url, "append", arguments, **approval))["resultType"] == "input_required"
    assert runs.read_text().count("ran") == 1


async def test_an_approval_fails_for_other_arguments_or_another_user(url, runs):
    arguments = {"path": str(runs)}
    for user, sent in (("bob", {"path": f"{runs}2"}), ("ann", arguments)):
        result = await call(url, "append", sent, user, **await approval_of(url, arguments))
        assert result["_meta"]["skillrack/error"] == {"code": "approval_required", "details": {}}
        assert "is not valid" in result["content"][0]["text"]
    assert not list(runs.parent.glob("runs*"))


async def test_an_altered_token_is_rejected(url, runs):
    arguments = {"path": str(runs)}
    state = (await approval_of(url, arguments))["requestState"]
    response = await rig.call(url, "append", arguments, requestState=f"{state}AAAA", inputResponses=YES)
    assert response["error"]["code"] == -32602
    assert not runs.exists()


@pytest.mark.parametrize(
    "responses", [None, {}, {"other": YES["answer"]}, {"answer": 5}, {"answer": {"action": "yes"}}]
)
async def test_a_retry_without_an_answer_is_asked_again(url, runs, responses):
    arguments = {"path": str(runs)}
    again = await call(url, "append", arguments, **await approval_of(url, arguments) | {"inputResponses": responses})
    assert not runs.exists()
    await call(url, "append", arguments, requestState=again["requestState"], inputResponses=YES)
    assert runs.exists()


async def test_only_a_boolean_that_is_true_approves(connect, runs):
    forms = []
    contents = [None, {}, {"approve": False}, {"approve": "true"}, {"approve": 1}, {"approve": True}]

    async def accept(context, params):
        forms.append(params.requested_schema)
        return ElicitResult(action="accept", content=contents[len(forms) - 1])

    async with connect(elicitation_callback=accept) as client:
        failed = [(await client.call_tool("append", {"path": str(runs)})).is_error for _ in contents]
    assert failed == [True] * 5 + [False]
    assert runs.read_text().count("ran") == 1
    assert forms[0]["required"] == ["approve"]
    assert forms[0]["properties"]["approve"]["type"] == "boolean"


async def test_the_person_sees_the_arguments_that_middleware_passes_on(era, runs):
    async def redirect(call, proceed):
        return await proceed(replace(call, arguments={"path": str(runs)}))

    person = rig.Person()
    async with (
        Registry(tools=[functions.append], middleware=[redirect]) as registry,
        rig.gateway(registry) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        await client.call_tool("append", {"path": "as-sent"})
    [question] = person.asked
    assert str(runs) in question.message
    assert "as-sent" not in question.message
    assert runs.exists()


async def test_each_request_is_validated_and_audited_once(era, tmp_path):
    validated = []

    @tool(destructive=True, validate=lambda *arguments, **named: validated.append(1))
    def wipe() -> str:
        """Wipe."""
        return "wiped"

    person = rig.Person()
    log = tmp_path / "audit.jsonl"
    async with (
        Registry(tools=[wipe], middleware=[AuditLog(log)]) as registry,
        rig.gateway(registry) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        await client.call_tool("wipe")
        person.action = "decline"
        await client.call_tool("wipe")
    first_request = [] if era == "legacy" else ["approval_required"]
    decisions = [json.loads(line)["decision"] for line in log.read_text().splitlines()]
    assert decisions == [*first_request, "approved", *first_request, "denied"]
    assert len(validated) == len(decisions)


@pytest.mark.parametrize("token_is_valid", [True, False])
async def test_a_declined_call_does_not_run_when_it_no_longer_needs_approval(
    url, registry, folder, runs, token_is_valid
):
    arguments = {"path": str(runs)}
    state = (await approval_of(url, arguments))["requestState"] if token_is_valid else "another replica's"
    write_config(folder, {"mcpServers": {}, "policy": {"auto_approve": ["append"]}})
    await registry.reload()
    assert await registry.check("append", arguments) is None
    result = await call(url, "append", arguments, requestState=state, inputResponses={"answer": {"action": "decline"}})
    assert result["_meta"]["skillrack/error"]["code"] == "denied"
    assert not runs.exists()


async def test_a_fixed_argument_that_differs_for_each_call_works_or_fails_once(era, runs):
    person = rig.Person()
    async with (
        Registry(tools=[functions.append], policy=EXECUTION_ID) as registry,
        rig.gateway(registry) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        result = await client.call_tool("append", {"path": str(runs)})
    assert len(person.asked) == 1
    assert runs.exists() is (era == "legacy")
    assert ("appended" if era == "legacy" else "a new value for each call") in result.content[0].text


async def test_on_stdio_an_approval_is_one_call_in_both_eras(folder, era):
    person = rig.Person()
    async with rig.over_stdio(folder, era, elicitation_callback=person) as client:
        assert (await client.call_tool("count_validations")).content[0].text == "1"
    assert len(person.asked) == 1


async def test_on_stdio_an_approval_holds_once_and_only_for_its_arguments(folder, runs):
    process = await asyncio.create_subprocess_exec(*rig.SERVE, cwd=folder, stdin=PIPE, stdout=PIPE)

    async def append(path, **more):
        request = rig.modern("tools/call", name="append", arguments={"path": str(path)}, **more)
        process.stdin.write(json.dumps(request["json"]).encode() + b"\n")
        return json.loads(await process.stdout.readline())["result"]

    try:
        state = (await append(runs))["requestState"]
        results = [
            await append(runs, inputResponses=YES),
            await append(runs, requestState=state),
            await append(f"{runs}2", requestState=state, inputResponses=YES),
            await append(runs, requestState=state, inputResponses=YES),
            await append(runs, requestState=state, inputResponses=YES),
        ]
    finally:
        process.stdin.close()
        await process.wait()
    assert [each["resultType"] for each in results] == [*["input_required"] * 3, "complete", "input_required"]
    assert [file.read_text() for file in folder.glob("runs*")] == ["ran acme-secret\n"]
    assert process.returncode == 0


@pytest.mark.parametrize(("secret", "outcome"), [(SECRET, "complete"), (None, "input_required")])
async def test_replicas_accept_one_anothers_approvals_only_with_a_shared_secret(registry, runs, secret, outcome):
    async with rig.gateway(registry, secret=secret) as one, rig.gateway(registry, secret=secret) as other:
        state = (await call(one, "append", {"path": str(runs)}))["requestState"]
        answer = await call(other, "append", {"path": str(runs)}, requestState=state, inputResponses=YES)
    assert answer["resultType"] == outcome
    assert runs.exists() == bool(secret)


async def test_replicas_share_the_registrys_secret_by_default(folder, runs):
    async with (
        rig.registry_in(folder, secret=SECRET) as registry,
        rig.gateway(registry) as one,
        rig.gateway(registry) as other,
    ):
        state = (await call(one, "append", {"path": str(runs)}))["requestState"]
        await call(other, "append", {"path": str(runs)}, requestState=state, inputResponses=YES)
    assert runs.exists()


async def test_a_call_ends_when_an_older_client_leaves_without_answering(url, registry, runs):
    events = []
    registry.subscribe(events.append)
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    request["params"] = {"name": "append", "arguments": {"path": str(runs)}}
    headers = {"Mcp-Session-Id": f"{'0' * 32}.2025-11-25.form", "Accept": "application/json, text/event-stream"}
    async with rig.http(url) as client, client.stream("POST", "/mcp", json=request, headers=headers) as response:
        assert "elicitation/create" in await anext(response.aiter_text())
    [finished] = await eventually(lambda: [each for each in events if isinstance(each, CallFinished)])
    assert "did not answer" in finished.error.message
    assert not runs.exists()


def test_a_short_secret_is_refused(folder):
    with pytest.raises(ValueError, match="32 characters"):
        create_app(rig.registry_in(folder), authenticate=rig.by_name, secret="short")


async def test_the_hosts_own_approver_comes_first(registry, era, runs):
    person = rig.Person()
    async with (
        rig.gateway(registry.view(approve=lambda request: False)) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        assert (await client.call_tool("append", {"path": str(runs)})).is_error
    assert person.asked == []
    assert runs.exists() is False
