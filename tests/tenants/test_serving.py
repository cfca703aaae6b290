"""A tenant's view through the gateway and the adapters."""

import pytest
from mcp_types import PromptReference

from serve.rig import ERAS, gateway, http, listening, over_http
from servers import featured
from skillrack import Context, Registry
from skillrack.hosts import openai_chat
from support import eventually, names, skill_text


def by_token(registry):
    """A token is the id of its tenant."""
    return lambda request: registry.tenant(request.headers["authorization"].split()[1]).view(context=Context("ann"))


@pytest.mark.parametrize("era", ERAS)
async def test_one_app_gives_each_tenant_its_own_tools(registry, acme, remote, era):
    await acme.add_server("crm", remote().entry())
    acme.add_skill(skill_text("note", "Of Acme."))
    registry.tenant("other").add_skill(skill_text("note", "Of the other."))
    async with (
        gateway(registry, authenticate=by_token(registry)) as url,
        over_http(url, era, "acme") as first,
        over_http(url, era, "other") as second,
    ):
        assert "crm__write" in [tool.name for tool in (await first.list_tools()).tools]
        assert "crm__write" not in [tool.name for tool in (await second.list_tools()).tools]
        assert not (await first.call_tool("crm__write")).is_error
        assert (await first.get_prompt("note")).messages[0].content.text == "Of Acme."
        assert (await second.call_tool("note")).content[0].text == "Of the other."


async def test_the_other_features_of_its_server_are_its_own_too(registry, acme):
    async with listening(featured.build("acme").streamable_http_app()) as url:
        await acme.add_server("crm", {"url": f"{url}/mcp"})
        await eventually(lambda: acme.get("crm__pdf") and acme.get("crm__read_resource"))
        assert "Use acme with care." in acme.instructions()
        assert "Milk from acme" in (await acme.call("crm__read_resource", {"uri": "notes://today"})).text
        assert "Review x for acme." in (await acme.expand("/crm__review x")).text
        guide = {"skill": "crm__pdf", "path": "references/guide.md"}
        assert (await acme.call("read_skill_file", guide)).text == "Use a pen."
        other = registry.tenant("other")
        assert other.instructions() == ""
        assert (await other.call("read_skill_file", guide)).error.code == "not_found"
        await acme.aclose()
        assert acme.instructions() == ""
        assert names(acme) == ["shared"]


async def test_a_client_hears_of_its_tenants_changes_and_the_registrys(registry, acme):
    heard = []

    async def listen(message):
        heard.append(getattr(message, "method", None))

    def has_heard_of(change):
        # The client opens its stream in the background, so the change is repeated until it has.
        change(skill_text("note", description=f"Version {next(versions)}."))
        return "notifications/tools/list_changed" in heard

    versions = iter(range(1_000_000))
    async with gateway(acme) as url, over_http(url, "legacy", message_handler=listen) as client:
        await eventually(lambda: has_heard_of(acme.add_skill))
        assert "note" in [tool.name for tool in (await client.list_tools()).tools]
    heard.clear()
    async with gateway(acme) as url, over_http(url, "legacy", message_handler=listen):
        await eventually(lambda: has_heard_of(registry.add_skill))


async def test_the_plain_listing_is_not_shared_between_tenants(registry, acme):
    acme.add_skill(skill_text("note"))
    async with gateway(registry, authenticate=by_token(registry)) as url:
        for token in ("acme", "other", "acme"):
            async with http(url, token) as client:
                assert ("note" in (await client.get("/tools")).text) == (token == "acme")


async def test_an_adapter_lists_and_runs_its_tools(acme):
    acme.add_skill(skill_text("note", "Greet {{who}}."))
    assert "note" in [each["function"]["name"] for each in openai_chat.tools(acme)]
    call = {"id": "1", "type": "function", "function": {"name": "note", "arguments": '{"who": "Ann"}'}}
    (message,) = await openai_chat.run(acme, {"role": "assistant", "tool_calls": [call]})
    assert message["content"] == "Greet Ann."


async def test_a_completion_through_the_gateway_cannot_put_a_question_to_the_host(remote):
    asked = []
    steps = [["ask", "Your password?"], ["answer", {"completion": {"values": ["x"]}}]]
    on = {"prompts/list": [["answer", {"prompts": [{"name": "hi"}]}]], "completion/complete": steps}
    server = remote(capabilities={"tools": {}, "prompts": {}, "completions": {}}, on=on)
    async with Registry(elicit=asked.append) as registry:
        acme = registry.tenant("acme", allow_hosts=["127.0.0.1"])
        await acme.add_server("crm", server.entry())
        async with gateway(acme) as url, over_http(url, "legacy") as client:
            result = await client.complete(PromptReference(name="crm__hi"), {"name": "a", "value": ""})
    assert result.completion.values == ["x"]
    assert asked == []


async def test_a_skill_of_a_server_does_not_stand_for_an_added_one_of_the_same_name(acme):
    async with listening(featured.build("acme").streamable_http_app()) as url:
        await acme.add_server("crm", {"url": f"{url}/mcp"})
        await eventually(lambda: acme.get("crm__pdf"))
        acme.add_skill(skill_text("pdf"))
        with pytest.raises(KeyError):
            acme.remove_skill("crm__pdf")
        assert acme.get("pdf")
        await acme.aclose()
