"""A stdio server that lists what a JSON file says at that moment: "tools", "prompts", "skills", "instructions".

It also lists "resources". A call with "announce" sends the notification that its tools have changed, and one with
"exit" ends the process.
"""

import json
import sys
import time
from pathlib import Path


def definitions():
    return json.loads(Path(sys.argv[1]).read_text())


def send(message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def initialize(params):
    capabilities = {kind: {"listChanged": True} for kind in ("tools", "prompts", "resources") if kind in definitions()}
    if "skills" in definitions():
        capabilities |= {"resources": {}, "extensions": {"io.modelcontextprotocol/skills": {}}}
    result = {"protocolVersion": params["protocolVersion"], "capabilities": capabilities}
    result |= {key: value for key, value in definitions().items() if key == "instructions"}
    return result | {"serverInfo": {"name": "changing", "version": "1"}}


def call(params):
    arguments = params.get("arguments", {})
    if arguments.get("exit"):
        sys.exit()
    if arguments.get("announce"):
        send({"method": "notifications/tools/list_changed"})
    return {"content": [{"type": "text", "text": f"{params['name']} ran"}]}


def list_prompts(params):
    time.sleep(definitions().get("prompts_delay", 0))
    return {"prompts": definitions()["prompts"]}


METHODS = {
    "initialize": initialize,
    "tools/list": lambda _: {"tools": [{"inputSchema": {"type": "object"}} | each for each in definitions()["tools"]]},
    "tools/call": call,
    "prompts/list": list_prompts,
    "skills/list": lambda _: {"skills": definitions()["skills"]},
    "resources/list": lambda _: {"resources": definitions().get("resources", [])},
}

for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and request["method"] in METHODS:
        send({"id": request["id"], "result": METHODS[request["method"]](request.get("params", {}))})
    elif "id" in request:
        send({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})
