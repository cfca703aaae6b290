"""Approvals, programs and resources of tenants whose users have the same id, through one gateway."""

import pytest
from mcp.shared.exceptions import MCPError

from serve import rig
from servers import featured
from skillrack import Context, Registry
from support import eventually


@pytest.fixture
async def registry():
    async with Registry(tools=rig.TOOLS) as registry:
        yield registry


@pytest.fixture
async def url(registry):
    def authenticate(request):
        tenant = request.headers["authorization"].removeprefix("Bearer ")
        return registry.tenant(tenant).view(context=Context("ann"), code=True)

    async with rig.gateway(registry, authenticate=authenticate) as url:
        yield url


@pytest.mark.parametrize("in_program", [False, True])
async def test_only_the_tenant_that_was_asked_can_approve(url, tmp_path, in_program):
    runs = tmp_path / "runs"
    call = (
        ("run_code", {"code": f"await append(path={str(runs)!r})"}) if in_program else ("append", {"path": str(runs)})
    )
    state = (await rig.call(url, *call, "acme"))["result"]["requestState"]
    answer = {"requestState": state, "inputResponses": rig.YES}
    await rig.call(url, *call, "other", **answer)
    assert not runs.exists()
    asked_again = (await rig.call(url, *call, "acme"))["result"]["requestState"]
    await rig.call(url, *call, "acme", **answer | {"requestState": asked_again})
    assert runs.read_text().count("ran") == 1


async def test_servers_of_the_same_id_give_each_tenant_its_own_features(registry, url, era):
    async with (
        rig.listening(featured.build("acme").streamable_http_app()) as first,
        rig.listening(featured.build("other").streamable_http_app()) as second,
    ):
        tenants = [registry.tenant(id, allow_hosts="127.0.0.1") for id in ("acme", "other")]
        for tenant, address in zip(tenants, (first, second), strict=True):
            await tenant.add_server("crm", {"url": f"{address}/mcp"})
        await eventually(lambda: all(each.get("crm__read_resource") and each.get("crm__pdf") for each in tenants))
        for tenant in tenants:
            async with rig.over_http(url, era, tenant.id) as client:
                assert f"Use {tenant.id} with care." in client.instructions
                note = await client.read_resource("skillrack://crm/notes://today")
                assert note.contents[0].text == f"Milk from {tenant.id}"
                prompt = await client.get_prompt("crm__review", {"code": "x"})
                assert prompt.messages[0].content.text == f"Review x for {tenant.id}."
                ran = await client.call_tool("run_code", {"code": "await crm__read_resource(uri='notes://today')"})
                assert ran.content[0].text == f"Milk from {tenant.id}"
                guide = await client.read_resource("skill://crm__pdf/pdf/references/guide.md")
                assert guide.contents[0].text == "Use a pen."
        async with rig.over_http(url, era, "third") as client:
            assert (await client.list_resources()).resources == []
            with pytest.raises(MCPError, match="No server has"):
                await client.read_resource("skillrack://crm/notes://today")
        for tenant in tenants:
            await tenant.aclose()
