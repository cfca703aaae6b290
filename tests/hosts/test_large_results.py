"""A result past `max_chars` is stored, and a model can read all of it through every adapter."""

import json
import random
import re

import agents
import pydantic_ai
import pytest
from langchain_core.tools import tool as langchain_tool

from hosts.drivers import FRAMEWORKS, LangChain, OpenAIAgents, PydanticAI
from hosts.replies import id_in
from skillrack import Context, Policy, Registry, hosts, tool
from support import names
from support.redis_server import RedisServer

LOG = "".join(f"line {number}: fine\n" for number in range(50_000)).replace("30000: fine", "30000: disk full") + "END"


@tool(read_only=True)
def log() -> str:
    return LOG


@tool(read_only=True)
def echo(text: str) -> str:
    return text


async def answer(view, name, arguments=None, **options):
    reply = {"content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments or {}}]}
    [message] = await hosts.anthropic.run(view, reply, **options)
    return message["content"][0]["content"]


async def read_all(view, id):
    text = ""
    while True:
        page = await answer(view, "read_result", {"id": id, "offset": len(text)}, max_chars=10)
        more = re.search(r"\n\[[\d,]+ more characters: .*offset=(\d+)\)]$", page)
        if more is None:
            return text + page.rpartition("\n[End of the result")[0]
        text += page[: more.start()]
        assert int(more[1]) == len(text)


@pytest.fixture(params=["memory", "redis"])
def store(request, tmp_path):
    if request.param == "memory":
        yield None
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


async def test_a_preview_has_the_start_the_end_and_the_size_and_paging_gives_everything(store):
    async with Registry(tools=[log], store=store) as registry:
        preview = await answer(registry, "log")
        assert preview.startswith("line 0: fine")
        assert preview.endswith("line 49999: fine\nEND")
        assert f"{len(LOG):,} characters" in preview
        assert len(preview) < 5000
        assert await read_all(registry, id_in(preview)) == LOG


async def test_paging_returns_any_text_unchanged():
    choose = random.Random(19)
    async with Registry(tools=[echo]) as registry:
        for _ in range(30):
            text = "x" + "".join(choose.choices('ab\n\r"é漢🙂\0', k=choose.randrange(900, 3000)))
            preview = await answer(registry, "echo", {"text": text}, max_chars=choose.randrange(900))
            assert await read_all(registry, id_in(preview)) == text


async def test_a_pattern_gives_matching_lines_and_says_where_to_continue():
    async with Registry(tools=[log]) as registry:
        id = id_in(await answer(registry, "log"))
        found = await answer(registry, "read_result", {"id": id, "pattern": "DISK FULL"})
        assert found == f"[offset {LOG.index('line 30000')}] line 30000: disk full"
        assert "No line contains" in await answer(registry, "read_result", {"id": id, "pattern": "disk.*"})
        *lines, notice = (await answer(registry, "read_result", {"id": id, "pattern": "fine"})).splitlines()
        offset = int(re.search(r"offset=(\d+)", notice)[1])
        rest = await answer(registry, "read_result", {"id": id, "pattern": "fine", "offset": offset})
        assert rest.startswith(f"[offset {offset}] line {len(lines)}: fine\n")


async def test_json_gets_its_shape_as_data_and_as_text():
    rows = [{"id": number, "tags": ["a"]} for number in range(5000)]

    @tool(read_only=True)
    def listing() -> list[dict]:
        return rows

    async with Registry(tools=[listing, echo]) as registry:
        shape = '[5,000 items like {"id": number, "tags": [1 items like string]}]'
        assert shape in await answer(registry, "listing")
        assert shape in await answer(registry, "echo", {"text": json.dumps(rows)})
        assert "shape" not in await answer(registry, "echo", {"text": LOG})


async def test_only_the_same_user_and_tenant_can_read_in_a_view_that_has_the_tool(store):
    async with Registry(tools=[log, echo], store=store) as registry:
        owner = registry.view(context=Context(user_id="ann", tenant="acme"))
        arguments = {"id": id_in(await answer(owner, "log")), "pattern": "END"}
        assert (await answer(owner, "read_result", arguments)).endswith("] END")
        for view in (
            registry,
            registry.view(context=Context(user_id="bob", tenant="acme")),
            registry.view(context=Context(user_id="ann", tenant="other")),
            owner.view(policy=Policy(deny="log")),
        ):
            assert "expired" in await answer(view, "read_result", arguments)


async def test_another_replica_reads_a_result_until_it_expires_and_a_store_that_is_down_only_cuts(tmp_path):
    with RedisServer(tmp_path) as redis:
        async with Registry(tools=[log], store=redis.url) as one, Registry(tools=[log], store=redis.url) as other:
            id = id_in(await answer(one, "log"))
            assert (await answer(other, "read_result", {"id": id})).startswith("line 0")
            redis.command("FLUSHALL")
            assert "expired" in await answer(other, "read_result", {"id": id})
            redis.kill()
            cut = await answer(one, "log")
            assert "read_result" not in cut
            assert cut.endswith("END")


async def test_adapters_list_the_reader_in_name_order_and_the_view_does_not(provider):
    async with Registry(tools=[log, tool(name="zip", read_only=True)(lambda: "")]) as registry:
        view = registry.view(policy=Policy(allow=["log", "zip"], read_only=True))
        listed = json.dumps(getattr(hosts, provider).tools(view))
        assert re.findall(r'"name": "(\w+)"', listed) == ["log", "read_result", "zip"]
        assert names(view) == ["log", "zip"]
        assert registry.search("read result") == []


async def test_a_view_that_denies_the_reader_gets_the_text_cut():
    async with Registry(tools=[log], policy=Policy(deny="read_result")) as registry:
        assert [each["name"] for each in hosts.anthropic.tools(registry)] == ["log"]
        cut = await answer(registry, "log")
        assert cut.startswith(LOG[:15_000])
        assert cut.endswith(LOG[-15_000:])
        assert "read_result" not in cut


async def test_a_function_keeps_the_name_and_the_preview_names_the_built_in():
    async with Registry(tools=[log, tool(name="read_result", read_only=True)(lambda: "mine")]) as registry:
        assert await answer(registry, "read_result") == "mine"
        preview = await answer(registry, "log")
        reader = re.search(r"(read_result_\w+)\(id=", preview)[1]
        assert reader in [each["name"] for each in hosts.anthropic.tools(registry)]
        assert f"{reader}(id=" in await answer(registry, reader, {"id": id_in(preview)})


async def find_the_error(host, reader):
    """The second call needs the id that the first one returns."""
    host.script += [[("log", {})], "Done."]
    await host.start()
    assert f"{reader}(id=" in host.read[-1]
    assert reader in host.listed[-1]
    host.script += [[(reader, {"id": id_in(host.read[-1]), "pattern": "disk"})], "Done."]
    await host.start()
    assert "line 30000: disk full" in host.read[-1]


@pytest.mark.parametrize("driver", FRAMEWORKS)
async def test_a_framework_reads_a_stored_result(driver, endpoint):
    async with Registry(tools=[log]) as registry:
        await find_the_error(driver(registry, endpoint), "read_result")


def read_result() -> str:
    """The agent's own tool."""
    return "mine"


class OpenAIAgentsWithOwnReader(OpenAIAgents):
    def agent(self):
        return super().agent().clone(tools=[agents.function_tool(read_result)])


class PydanticAIWithOwnReader(PydanticAI):
    def agent(self):
        agent = super().agent()
        agent.tool_plain(read_result)
        return agent


def langchain_with_own_reader(view, endpoint):
    return LangChain(view, own_tools=(langchain_tool(read_result),))


@pytest.mark.parametrize("driver", [OpenAIAgentsWithOwnReader, PydanticAIWithOwnReader, langchain_with_own_reader])
async def test_an_agents_own_tool_keeps_the_name(driver, endpoint):
    async with Registry(tools=[log]) as registry:
        await find_the_error(driver(registry, endpoint), "read_result_2")


def two_views(view):
    return [view.view(policy=Policy(allow=name)) for name in ("echo", "log")]


class OpenAIAgentsWithTwoViews(OpenAIAgents):
    def agent(self):
        return super().agent().clone(mcp_servers=[*map(hosts.openai_agents.server, two_views(self.view))])


class PydanticAIWithTwoViews(PydanticAI):
    async def start(self):
        toolsets = [*map(hosts.pydantic_ai.toolset, two_views(self.view))]
        await pydantic_ai.Agent(self.agent().model).run("Go.", toolsets=toolsets)


@pytest.mark.parametrize("driver", [OpenAIAgentsWithTwoViews, PydanticAIWithTwoViews])
async def test_each_view_of_one_agent_has_its_own_reader(driver, endpoint):
    async with Registry(tools=[log, echo]) as registry:
        await find_the_error(driver(registry, endpoint), "read_result_2")


@pytest.mark.parametrize("start", ["", "Found these: "])
@pytest.mark.parametrize("pattern", ["Москва", "東京 🗼", 'say "hi"', "C:\\users", "a/b", "\\u6771"])
async def test_a_pattern_finds_text_that_json_has_escaped(start, pattern):
    text = start + json.dumps(["x" * 999, 'Москва 東京 🗼 say "hi" C:\\Users a/b', "found"]).replace("/", "\\/")
    async with Registry(tools=[echo]) as registry:
        id = id_in(await answer(registry, "echo", {"text": text}, max_chars=500))
        assert '"found"' in await answer(registry, "read_result", {"id": id, "pattern": pattern})


@pytest.mark.parametrize("count", [2, 30])
async def test_long_json_is_shown_without_needless_escapes(count):
    data = ["Москва" * 7, "\\u00e9", '"\n\u202e\ud800'] * count
    async with Registry(tools=[echo]) as registry:
        text = await answer(registry, "echo", {"text": json.dumps(data)}, max_chars=300)
        text = text if count == 2 else await read_all(registry, id_in(text))
    assert text.count("Москва") == 7 * count
    assert "\u202e" not in text
    assert json.loads(text) == data
