"""A server's question reaches only the client that called, and its call never starts twice."""

import asyncio
import json

from serve import rig
from servers.rig import Unruly, do, registry_of
from skillrack import Context

ASK_NAME = {"questions": [rig.NAME_FORM]}
BOB = {"answer": {"action": "accept", "content": {"name": "Bob"}}}


async def call(url, name, arguments, **more):
    return (await rig.call(url, name, arguments, **more))["result"]


async def test_a_paused_call_resumes_only_for_the_same_request_and_never_starts_again(url):
    state = (await call(url, "up__ask", ASK_NAME))["requestState"]
    answer = {"requestState": state, "inputResponses": BOB}
    refused = [
        await rig.call(url, "up__ask", ASK_NAME, "ann", **answer),
        await rig.call(url, "up__ask", {"questions": []}, **answer),
        await rig.call(url, "up__ask", ASK_NAME, requestState=f"{state}x", inputResponses=BOB),
    ]
    assert "Bob" in (await call(url, "up__ask", ASK_NAME, **answer))["content"][0]["text"]
    refused.append(await rig.call(url, "up__ask", ASK_NAME, **answer))
    for response in refused:
        assert response["error"]["code"] == -32602
        assert "not waiting here" in response["error"]["message"]


async def test_a_retry_without_an_answer_gets_the_question_again(url):
    asked = await call(url, "up__ask", ASK_NAME)
    state = asked["requestState"]
    for responses in (None, {}, {"other": BOB["answer"]}, {"answer": 5}):
        assert await call(url, "up__ask", ASK_NAME, requestState=state, inputResponses=responses) == asked
    assert "Bob" in (await call(url, "up__ask", ASK_NAME, requestState=state, inputResponses=BOB))["content"][0]["text"]


async def test_a_question_keeps_the_servers_key_and_may_be_answered_in_advance():
    async with registry_of(rig.MODERN_UPSTREAM) as registry, rig.gateway(registry) as url:
        asked = await call(url, "s__ask", {"keys": ["name", "color"]}, inputResponses={"name": BOB["answer"]})
        assert list(asked["inputRequests"]) == ["color"]
        declined = {"color": {"action": "decline"}}
        done = await call(
            url, "s__ask", {"keys": ["name", "color"]}, requestState=asked["requestState"], inputResponses=declined
        )
    assert done["structuredContent"] == {"name": BOB["answer"]} | declined


async def test_a_paused_call_does_not_start_again_when_the_answer_names_no_capabilities(tmp_path):
    server = Unruly(tmp_path / "journal", {})
    arguments = do(["ask", "Who?"], tag=1)
    async with registry_of(server.entry()) as registry, rig.gateway(registry) as url:
        state = (await call(url, "s__write", arguments))["requestState"]
        answer = await call(url, "s__write", arguments, capabilities={}, requestState=state, inputResponses=BOB)
    assert answer["structuredContent"]["answer"]["action"] == "accept"
    assert server.tags() == [1]


async def test_a_question_that_the_client_never_comes_back_to_is_closed_at_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr("skillrack.serve.questions.ANSWER_SECONDS", 0)
    server = Unruly(tmp_path / "journal", {})
    async with registry_of(server.entry()) as registry, rig.gateway(registry) as url:
        assert (await call(url, "s__write", do(["ask", "Who?"])))["resultType"] == "input_required"
        await rig.eventually(lambda: server.got("notifications/cancelled") and server.got(None))


async def test_an_older_servers_question_is_never_put_to_another_client(url, era, tmp_path):
    marker = tmp_path / "marker"
    bystander = rig.Person()
    asker = rig.Person()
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


async def test_a_client_with_no_user_id_is_still_asked_after_its_earlier_calls(registry, era):
    person = rig.Person(content={"name": "Ann"})
    async with (
        rig.gateway(registry, authenticate=lambda request: Context()) as url,
        rig.over_http(url, era, elicitation_callback=person) as client,
    ):
        for _ in range(3):
            assert "Ann" in (await client.call_tool("up__ask", ASK_NAME)).content[0].text


async def test_an_older_servers_question_is_declined_after_another_users_call(url):
    await call(url, "up__count", {}, token="ann")
    answer = await call(url, "up__ask", ASK_NAME)
    assert json.loads(answer["content"][0]["text"]) == [{"action": "decline"}]
