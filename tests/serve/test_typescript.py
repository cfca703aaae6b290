"""The clients of both generations of the TypeScript SDK."""

import json

import pytest

from serve import rig
from support import TOOLS, node_tool, system_tool


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("sdk", "mode"), [("1", "legacy"), ("2", "auto")])
async def test_a_typescript_client_lists_calls_and_answers(url, folder, transport, sdk, mode):
    node_tool("mcp-server-everything")  # It is installed together with the clients.
    job = {
        "modules": str(TOOLS / "node"),
        "sdk": sdk,
        "mode": mode,
        "runs": str(folder / "runs"),
        "form": rig.NAME_FORM,
    }
    if transport == "http":
        job |= {"url": f"{url}/mcp", "token": "bob"}
    else:
        job |= {"command": rig.SKILLRACK, "args": rig.SERVE[1:], "cwd": str(folder)}
    seen = json.loads(await rig.output_of(system_tool("node"), rig.HERE / "client.mjs", json.dumps(job)))
    points = [{"x": 1, "y": 2}]
    assert seen.get("version") == (rig.MODERN if sdk == "2" else None)
    assert {"greet", "echo__read", "add"} <= set(seen["tools"])
    assert seen["points"] == (points if sdk == "2" else {"result": points})
    assert seen["picture"] == "image"
    assert seen["failure"] == "None are left."
    assert seen["prompt"] == "Say hello to Al."
    assert json.loads(seen["answers"]) == [{"action": "accept", "content": {"name": "Ann"}}]
    assert seen["approved"] == "appended"
    assert len(seen["questions"]) == 2
