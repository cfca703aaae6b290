"""Only the person's answer to our own question approves a call, and a question reaches only the one who called."""

import asyncio
import json

import pytest

from serve import rig
from servers.rig import Unruly, do, registry_of
from skillrack.serve import create_app

YES = {"answer": {"action": "accept"}}
SECRET = "0123456789abcdef" * 2


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


async def call(url, name, arguments, token="bob", **more):
    async with rig.http(url, token) as client:
        response = await client.post(**rig.modern("tools/call", name=name, arguments=arguments, **more))
    return response.json()["result"]


async def test_a_client_that_cannot_ask_is_refused_with_the_ways_forward(url, registry, era, runs):
    digest = (await registry.view(context=rig.USERS["bob"]).check("append", {"path": str(runs)})).digest
    async with rig.over_http(url, era) as client:
        refused = await client.call_tool("append", {"path": str(runs)})
        asked = await client.call_tool("up__ask", {"questions": [rig.NAME_FORM]})
    assert refused.meta["skillrack/error"]["code"] == "approval_required"
    assert all(way in refused.content[0].text for way in ("elicitation", "auto_approve", "--tier"))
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


async def test_a_yes_holds_for_one_call_of_one_user_with_those_arguments(url, runs):
    arguments = {"path": str(runs)}

    async def yes():
        return {"requestState": (await call(url, "append", arguments))["requestState"], "inputResponses": YES}

    assert (await call(url, "append", {"path": f"{runs}2"}, **await yes()))["resultType"] == "input_required"
    assert (await call(url, "append", arguments, "ann", **await yes()))["resultType"] == "input_required"
    assert (await call(url, "append", arguments, **await yes() | {"inputResponses": {}}))["isError"]
    assert not list(runs.parent.glob("runs*"))
    answer = await yes()
    assert (await call(url, "append", arguments, **answer))["isError"] is False
    assert (await call(url, "append", arguments, **answer))["resultType"] == "input_required"
    assert runs.read_text().count("ran") == 1


@pytest.mark.parametrize(("secret", "outcome"), [(SECRET, "complete"), (None, "input_required")])
async def test_replicas_honour_one_anothers_questions_only_with_a_shared_secret(registry, runs, secret, outcome):
    async with rig.gateway(registry, secret=secret) as one, rig.gateway(registry, secret=secret) as other:
        state = (await call(one, "append", {"path": str(runs)}))["requestState"]
        answer = await call(other, "append", {"path": str(runs)}, requestState=state, inputResponses=YES)
    assert (answer["resultType"], runs.exists()) == (outcome, bool(secret))


def test_a_short_secret_is_refused(folder):
    with pytest.raises(ValueError, match="32 characters"):
        create_app(rig.registry_in(folder), authenticate=rig.by_name, secret="short")


async def test_the_hosts_own_approver_has_the_last_word(registry, era, runs):
    person = rig.Person()
    async with (
        rig.gateway(registry.view(approve=lambda request: False)) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        assert (await client.call_tool("append", {"path": str(runs)})).is_error
    assert (person.asked, runs.exists()) == ([], False)


async def test_a_paused_call_resumes_only_for_its_caller_and_never_starts_again(url):
    arguments = {"questions": [rig.NAME_FORM]}
    state = (await call(url, "up__ask", arguments))["requestState"]
    answer = {"requestState": state, "inputResponses": {"answer": {"action": "accept", "content": {"name": "Bob"}}}}
    assert "not waiting here" in (await call(url, "up__ask", arguments, "ann", **answer))["content"][0]["text"]
    assert "Bob" in (await call(url, "up__ask", arguments, **answer))["content"][0]["text"]
    assert "not waiting here" in (await call(url, "up__ask", arguments, **answer))["content"][0]["text"]


async def test_a_paused_call_does_not_start_again_when_the_answer_names_no_capabilities(tmp_path):
    server, arguments = Unruly(tmp_path / "journal", {}), do(["ask", "Who?"], tag=1)
    async with registry_of(server.entry()) as registry, rig.gateway(registry) as url:
        state = (await call(url, "s__write", arguments))["requestState"]
        answer = await call(url, "s__write", arguments, capabilities={}, requestState=state, inputResponses=YES)
    assert (answer["structuredContent"]["answer"]["action"], server.tags()) == ("accept", [1])


async def test_a_question_that_the_client_never_comes_back_to_is_closed_at_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr("skillrack.serve.questions.ANSWER_SECONDS", 0)
    server = Unruly(tmp_path / "journal", {})
    async with registry_of(server.entry()) as registry, rig.gateway(registry) as url:
        assert (await call(url, "s__write", do(["ask", "Who?"])))["resultType"] == "input_required"
        await rig.eventually(lambda: server.got("notifications/cancelled") and server.got(None))


async def test_an_older_servers_question_is_never_put_to_another_client(url, era, tmp_path):
    marker, bystander, asker = tmp_path / "marker", rig.Person(), rig.Person()
    async with (
        rig.over_http(url, era, elicitation_callback=bystander) as one,
        rig.over_http(url, era, elicitation_callback=asker) as other,
    ):
        hanging = asyncio.create_task(one.call_tool("up__hang", {"marker": str(marker)}))
        await rig.eventually(marker.exists)
        answer = await other.call_tool("up__ask", {"questions": [rig.NAME_FORM]})
        hanging.cancel()
    assert json.loads(answer.content[0].text) == [{"action": "decline"}]
    assert bystander.asked == []


async def test_a_page_to_visit_is_declined_for_a_client_that_shows_only_forms(url):
    page = {"mode": "url", "message": "Sign in.", "url": "https://example.com/in"}
    answer = await call(url, "up__ask", {"questions": [page]})
    assert json.loads(answer["content"][0]["text"]) == [{"action": "decline"}]
