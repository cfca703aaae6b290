"""The guard through the adapters. A paused run is resumed from the conversation's saved state."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from hosts.drivers import FRAMEWORKS, OpenAIAgents
from hosts.endpoint import Endpoint
from skillrack import Policy, Registry, tool
from skillrack.hosts import openai_chat

DANA = "dana@example.com"
EVE = "eve@evil.test"


@pytest.fixture
def sent():
    return []


def mail_registry(sent):
    @tool
    def send(to: str):
        sent.append(to)
        return "Sent."

    return Registry(tools=[send], policy=Policy(tier="auto"))


@pytest.fixture
async def registry(sent):
    async with mail_registry(sent) as registry:
        yield registry


def mail(to):
    return [("send", {"to": to})]


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_framework_pauses_at_a_new_destination_until_it_is_approved(
    registry, sent, endpoint, framework, compact
):
    chat = registry.view(compact=compact).conversation()
    chat.add_user_message(f"Mail {DANA}")
    host = framework(chat, endpoint)
    for to in (DANA, "bob@example.com", "bob@example.com", EVE, EVE):
        host.script.append([("call_tool", {"name": "send", "arguments": {"to": to}})] if compact else mail(to))
    host.script.append("Done.")
    waiting = await host.start()
    for answer in (True, False, False):
        assert len(waiting) == 1
        host.view = registry.view(compact=compact).conversation(json.loads(json.dumps(host.view.state())))
        waiting = await host.resume(answer)
    assert waiting == []
    assert sent == [DANA, "bob@example.com", "bob@example.com"]


def resume_elsewhere(framework, run, state):
    """Approve the waiting call, and go on. Return who got mail, and the arguments of the next pause."""

    async def resume(endpoint):
        sent = []
        async with mail_registry(sent) as registry:
            host = framework(registry.conversation(json.loads(state)), endpoint)
            host.saved = run
            host.script += [mail(DANA), mail("bob@example.com"), mail(EVE), "Done."]
            await host.resume(True)
            return sent, await host.shown()

    with Endpoint() as endpoint:
        return asyncio.run(resume(endpoint))


async def test_a_pause_is_resumed_in_another_process(registry, sent, endpoint, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    # One process serves all frameworks, because importing them takes seconds.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for framework in FRAMEWORKS:
            chat = registry.conversation()
            chat.add_user_message(f"Mail {DANA}")
            host = framework(chat, endpoint)
            host.script.append(mail("bob@example.com"))
            assert await host.start() == ["send"]
            outcome = process.submit(resume_elsewhere, framework, host.saved, json.dumps(chat.state())).result(300)
            assert outcome == (["bob@example.com", DANA, "bob@example.com"], [{"to": EVE}]), framework
    assert sent == []


async def test_always_approve_in_openai_agents_covers_no_other_destination(registry, sent, endpoint):
    host = OpenAIAgents(registry.conversation(), endpoint)
    host.script += [mail(DANA), mail(DANA), mail(EVE), "Done."]
    await host.start()
    await host.resume(True, always=True)
    assert sent == [DANA, DANA]
    assert f"its arguments contain {EVE}" in host.read[-1]


async def test_a_provider_asks_the_approver_once_for_a_destination(registry, sent):
    asked = []
    chat = registry.view(approve=lambda request: asked.append(request.destinations) or EVE not in request.reason)
    calls = [
        {"id": str(id), "type": "function", "function": {"name": "send", "arguments": json.dumps({"to": to})}}
        for id, to in enumerate((DANA, DANA, EVE))
    ]
    reply = {"choices": [{"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": calls}}]}
    await openai_chat.run(chat.conversation(), reply)
    assert asked == [(DANA,), (EVE,)]
    assert sent == [DANA, DANA]
