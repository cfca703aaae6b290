"""Who gets a server's question, and the pages that a server requires a user to visit."""

from servers.rig import do, registry_of
from skillrack import Context

ASK = do(["ask", "Who?"])
URL = "https://example.com/connect"
NEEDS_PAGE = ["error", -32042, "Connect first.", {"elicitations": [{"mode": "url", "url": URL, "message": "Connect."}]}]


async def action(registry, **context):
    result = await registry.view(context=Context(**context)).call("s__write", ASK)
    return result.structured["answer"]["action"]


async def test_a_question_is_declined_after_another_users_call_has_returned(unruly):
    async with registry_of(unruly().entry(), elicit=lambda _: {}) as registry:
        assert await action(registry, user_id="ann") == "accept"
        assert await action(registry, user_id="bob") == "decline"
        assert await action(registry, user_id="bob") == "decline"


async def test_one_user_id_in_two_tenants_is_two_users(unruly):
    async with registry_of(unruly().entry(), elicit=lambda _: {}) as registry:
        assert await action(registry, user_id="ann", tenant="a") == "accept"
        assert await action(registry, user_id="ann", tenant="b") == "decline"


async def test_one_user_is_asked_in_each_of_their_threads(unruly):
    async with registry_of(unruly().entry(), elicit=lambda _: {}) as registry:
        assert await action(registry, user_id="ann", thread_id="1") == "accept"
        assert await action(registry, user_id="ann", thread_id="2") == "accept"


async def test_a_modern_server_can_ask_each_user_and_names_its_question(unruly):
    keys = []
    async with registry_of(unruly(era="new").entry(), elicit=lambda asked: keys.append(asked.key) or {}) as registry:
        assert await action(registry, user_id="ann") == "accept"
        assert await action(registry, user_id="bob") == "accept"
    assert keys == ["q", "q"]


async def test_a_question_about_an_unknown_task_goes_to_nobody(unruly):
    related = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "another"}}}
    async with registry_of(unruly().entry(), elicit=lambda _: {}) as registry:
        result = await registry.call("s__write", do(["ask", "Who?", "elicitation/create", related]))
    assert result.structured["answer"] == {"action": "decline"}


async def test_a_call_is_repeated_once_the_user_accepts_the_required_page(unruly):
    asked = []
    server = unruly(on={"tools/call": [["in_turn", NEEDS_PAGE, ["usual"]]]})
    async with registry_of(server.entry(), elicit=lambda question: asked.append(question.url) or True) as registry:
        assert not (await registry.call("s__write")).is_error
    assert asked == [URL]


async def test_a_page_that_is_still_required_is_named_in_the_error(unruly):
    server = unruly(on={"tools/call": [NEEDS_PAGE]})
    async with registry_of(server.entry(), elicit=lambda _: True) as registry:
        result = await registry.call("s__write")
    assert URL in result.text
    assert len(server.tags()) == 2


async def test_a_call_is_not_repeated_if_the_page_is_declined(unruly):
    server = unruly(on={"tools/call": [NEEDS_PAGE]})
    async with registry_of(server.entry()) as registry:
        result = await registry.call("s__write")
    assert result.error.details["urls"] == [URL]
    assert len(server.tags()) == 1
