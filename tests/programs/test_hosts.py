"""Programs through the gateway, the frameworks and the command line. None of them repeats a call."""

import subprocess

import pytest

from hosts.drivers import FRAMEWORKS
from hosts.endpoint import OFFLINE_ENV, Endpoint
from serve import rig
from skillrack import Registry


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def program(runs):
    """Three calls that each need approval."""
    return {"code": f"for n in 'abc':\n  await append(path={str(runs)!r}, tenant=n)\n'finished'"}


@pytest.fixture
async def url():
    async with Registry(tools=rig.TOOLS) as registry, rig.gateway(registry.view(code=True)) as url:
        yield url


@pytest.fixture(params=rig.ERAS)
def era(request):
    return request.param


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("through_call_tool", [False, True])
async def test_a_person_approves_calls_in_the_middle_of_a_program(
    url, era, transport, through_call_tool, program, runs
):
    person = rig.Person()
    if transport == "http":
        client = rig.over_http(url, era, elicitation_callback=person)
    else:
        client = rig.over_stdio(runs.parent, era, "--code", elicitation_callback=person)
    call = ("call_tool", {"name": "run_code", "arguments": program}) if through_call_tool else ("run_code", program)
    async with client as connected:
        assert [tool.name for tool in (await connected.list_tools()).tools] == ["call_tool", "run_code", "search_tools"]
        result = await connected.call_tool(*call)
    assert result.content[0].text == "finished"
    assert len(person.asked) == 3
    assert '"tenant": "b"' in person.asked[1].message
    assert runs.read_text() == "ran a\nran b\nran c\n"


async def test_a_refusal_stops_the_program_and_says_what_had_run(url, era, program, runs):
    async def second_is_declined(context, params):
        return await rig.Person("decline" if runs.exists() else "accept")(context, params)

    async with rig.over_http(url, era, elicitation_callback=second_is_declined) as client:
        result = await client.call_tool("run_code", program)
    assert result.meta["skillrack/error"]["code"] == "denied"
    assert "1. append (line 2): succeeded\n2. append (line 2): not run (denied)" in result.content[0].text
    assert runs.read_text() == "ran a\n"


async def test_a_client_that_cannot_ask_gets_approval_required(url, era, program, runs):
    async with rig.over_http(url, era) as client:
        result = await client.call_tool("run_code", program)
    assert result.meta["skillrack/error"]["code"] == "approval_required"
    assert not runs.exists()


async def test_an_answer_that_is_replayed_or_misrouted_never_restarts_the_program(url, program, runs):
    state = (await rig.call(url, "run_code", program))["result"]["requestState"]
    answer = {"requestState": state, "inputResponses": rig.YES}
    assert "not waiting here" in (await rig.call(url, "run_code", program, "ann", **answer))["error"]["message"]
    assert (await rig.call(url, "run_code", program, **answer))["result"]["resultType"] == "input_required"
    assert "not waiting here" in (await rig.call(url, "run_code", program, **answer))["error"]["message"]
    assert runs.read_text() == "ran a\n"


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_framework_neither_pauses_for_a_stopped_program_nor_repeats_it(framework, view, events, monkeypatch):
    for name, value in OFFLINE_ENV.items():
        monkeypatch.setenv(name, value)
    stopping = ("run_code", {"code": "await write(name='a')\nawait delete(name='b')"})
    pausing = ("call_tool", {"name": "delete", "arguments": {"name": "c"}})
    with Endpoint() as endpoint:
        host = framework(view, endpoint)
        host.script += [[stopping, pausing], "Done."]
        assert len(await host.start()) == 1
        assert await host.resume(True) == []
        assert "stopped at delete (line 2)" in "".join(host.read)
    assert sorted(events) == ["begin a", "delete c", "end a"]


def test_an_author_tries_a_program_on_the_command_line(tmp_path):
    subprocess.run([rig.SKILLRACK, "init"], cwd=tmp_path, check=True, capture_output=True)
    code = "await notes__write_note(name='a', text='Hello.')\nawait notes__delete_note(name='a')\n6 * 7"

    def call(*options):
        command = [rig.SKILLRACK, "call", "run_code", f"code={code}", *options]
        return subprocess.run(
            command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )

    assert "approval_required" in call().stderr
    assert call("--yes").stdout == "42\n"
    assert "subset of Python" in subprocess.check_output([rig.SKILLRACK, "show", "run_code"], cwd=tmp_path, text=True)
