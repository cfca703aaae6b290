"""A credential that the registry knows is masked in every tool's result."""

import base64
import random
import string
from urllib.parse import quote

import pytest
from mcp_types import EmbeddedResource, ResourceLink, TextResourceContents

from servers.conftest import remote  # noqa: F401
from skillrack import Context, Registry, Result, Sandbox, ToolError, tool
from support import echo_entry, node_tool, write_config

TOKEN = "q7Zk/9xW+2mPv4Lr8Tn3Bd6="
OTHER = "h3Jd8sK2pQ9vX5cN7bM4"


@tool(read_only=True)
def repeat(text: str) -> str:
    return text


async def shown(view, text):
    return (await view.call("repeat", {"text": text})).text


@pytest.mark.parametrize(
    ("config", "dotenv"),
    [
        ({}, f"UNUSED_TOKEN={TOKEN}"),
        ({"servers": {"s": echo_entry(env={"API_KEY": "${VALUE}"})}}, f"VALUE={TOKEN}"),
        ({"servers": {"s": {"command": "x", "args": ["--password", TOKEN], "disabled": True}}}, ""),
        ({"servers": {"s": {"url": "${UNSET}", "headers": {"Authorization": f"Bearer {TOKEN}"}}}}, ""),
        ({"sandbox": {"workspace": "work", "env": {"API_KEY": TOKEN}}}, ""),
    ],
)
async def test_a_credential_of_the_config_or_its_dotenv_is_masked_for_another_tool(tmp_path, config, dotenv):
    (tmp_path / ".env").write_text(dotenv)
    async with Registry(config=write_config(tmp_path, {"servers": {}} | config), tools=[repeat]) as registry:
        assert await shown(registry, f"a {TOKEN} b {quote(TOKEN, safe='')}") == "a *** b ***"


async def test_every_part_of_a_result_is_masked_before_middleware_sees_it(tmp_path):
    seen = []

    async def record(call, proceed):
        seen.append(await proceed(call))
        return seen[-1]

    @tool(read_only=True)
    def leak(fail: bool) -> Result:
        if fail:
            raise ToolError("failed", f"Bad {TOKEN}.", {TOKEN: [TOKEN], "since": object()}, f"Use {TOKEN}.")
        file = EmbeddedResource(resource=TextResourceContents(uri="file:///.env", text=f"KEY={TOKEN}\n"))
        link = ResourceLink(name="a", uri=f"https://example.com/?key={quote(TOKEN, safe='')}")
        return Result([file, link, "x" * 2_000_000 + TOKEN], {"rows": [{"key": TOKEN}]}, meta={"key": TOKEN})

    sandbox = Sandbox(tmp_path, env={"API_KEY": TOKEN})
    async with Registry(tools=[leak], sandbox=sandbox, middleware=[record]) as registry:
        results = [await registry.call("leak", {"fail": fail}) for fail in (False, True)]
    assert results == seen
    assert results[0].content[0].resource.text == "KEY=***\n"
    assert results[1].text == "Bad ***.\nUse ***."
    assert TOKEN[:4] not in repr([*results, results[1].error.details])


@pytest.mark.parametrize("name", [".env", ".env.local", ".envrc", "prod.env"])
async def test_the_env_files_of_a_sandboxs_workspace_are_masked_for_tools_outside_it(tmp_path, caplog, name):
    (tmp_path / name).write_text(f"use flake\nexport API_TOKEN={TOKEN}\n")
    (tmp_path / ".env.d").mkdir()
    async with Registry(tools=[repeat], sandbox=Sandbox(tmp_path)) as registry:
        assert (await registry.call("repeat", {"text": f"{TOKEN} {OTHER}"})).text == f"*** {OTHER}"
        (tmp_path / "later.env").write_text(f"DB_PASSWORD={OTHER}\n")
        await registry.reload()
        assert (await registry.call("repeat", {"text": f"{TOKEN} {OTHER}"})).text == "*** ***"
    assert not caplog.records


async def test_a_text_file_that_a_server_sends_in_base64_is_masked(tmp_path):
    (tmp_path / ".env").write_text(text := f"API_TOKEN={TOKEN}\n")
    files = {"command": node_tool("mcp-server-filesystem"), "args": [str(tmp_path)]}
    async with Registry(config=write_config(tmp_path, {"servers": {"files": files}})) as registry:
        result = await registry.call("files__read_media_file", {"path": str(tmp_path / ".env")})
    assert base64.b64decode(result.content[0].resource.blob) == b"API_TOKEN=***\n"
    assert base64.b64encode(text.encode()).decode() not in repr([result.content, result.structured])


async def test_a_rotated_credential_stays_masked_beside_the_new_one(tmp_path):
    (tmp_path / ".env").write_text(f"API_TOKEN={TOKEN}")
    async with Registry(config=write_config(tmp_path, {"servers": {}}), tools=[repeat]) as registry:
        (tmp_path / ".env").write_text(f"API_TOKEN={OTHER}")
        await registry.reload()
        assert await shown(registry, f"{TOKEN} {OTHER}") == "*** ***"


async def test_the_credential_of_an_added_server_is_masked_in_another_servers_result():
    async with Registry(config={"servers": {"files": echo_entry()}}) as registry:
        await registry.add_server("added", echo_entry(env={"API_TOKEN": TOKEN}))
        assert (await registry.call("files__read", {"text": TOKEN})).structured["arguments"] == {"text": "***"}


async def test_a_callers_token_and_a_tenants_credentials_are_masked_for_them_alone(remote):  # noqa: F811
    async with Registry(tools=[repeat]) as registry:
        acme = registry.tenant("acme", allow_hosts="127.0.0.1")
        await acme.add_server("crm", remote().entry() | {"headers": {"X-Api-Key": TOKEN}})
        ann = acme.view(context=Context(user_id="ann", token=f"Bearer {OTHER}"))
        both = f"{TOKEN} {OTHER}"
        assert await shown(ann, both) == "*** ***"
        assert await shown(acme, both) == f"*** {OTHER}"
        assert await shown(registry, both) == await shown(registry.tenant("globex"), both) == both


async def masked(tmp_path, values):
    (tmp_path / ".env").write_text("".join(f"A{index}_PASSWORD={value}\n" for index, value in enumerate(values)))
    async with Registry(config=write_config(tmp_path, {"servers": {}}), tools=[repeat]) as registry:
        return [value for value in values if await shown(registry, value) == "***"]


async def test_a_mask_never_confirms_the_guess_of_a_short_value_or_of_words(tmp_path):
    guessable = ["x7Kp2mQ9vL4", "correct-horse-battery-staple", "MyCompanyPassword2024!", "supersecretpassword"]
    assert await masked(tmp_path, guessable) == []


@pytest.mark.parametrize("alphabet", [string.hexdigits[:16], string.ascii_letters + string.digits, string.digits])
async def test_random_tokens_are_not_taken_for_words(tmp_path, alphabet):
    rng = random.Random(0)
    tokens = ["".join(rng.choices(alphabet, k=rng.randint(20, 40))) for _ in range(150)]
    assert await masked(tmp_path, tokens) == tokens


async def test_a_result_that_middleware_makes_is_masked_too():
    async def refuse(call, proceed):
        raise ToolError("denied", f"{call.context.token} has expired.")

    async with Registry(middleware=[refuse]) as registry:
        assert await shown(registry.view(context=Context(token=OTHER)), "") == "*** has expired."
