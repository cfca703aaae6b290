"""A stdio server without the SDK, which starts in milliseconds. Each tool answers with what it got, and who got it.

Its one optional argument is a JSON list of tool definitions. A call with "wait_for" answers once that file exists,
after making the file of that name plus ".started".
"""

import json
import os
import sys
import time
from pathlib import Path

ANY = {"type": "object"}
DEFAULT = [
    {"name": "read", "annotations": {"readOnlyHint": True}},
    {"name": "write"},
    {"name": "delete", "annotations": {"destructiveHint": True}},
]
TOOLS = [{"inputSchema": ANY} | tool for tool in (json.loads(sys.argv[1]) if sys.argv[1:] else DEFAULT)]


def call(params):
    arguments = params.get("arguments", {})
    if path := arguments.get("wait_for"):
        Path(path + ".started").touch()
        while not os.path.exists(path):
            time.sleep(0.005)
    if "answer" in arguments:
        return arguments["answer"]
    seen = {"tool": params["name"], "arguments": arguments, "pid": os.getpid(), "cwd": os.getcwd()}
    return {"content": [], "structuredContent": seen | {"env": dict(os.environ), "argv": sys.argv[2:]}}


METHODS = {
    "initialize": lambda params: {
        "protocolVersion": params["protocolVersion"],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": lambda params: {"tools": TOOLS},
    "tools/call": call,
}

for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        if request["method"] in METHODS:
            answer = {"result": METHODS[request["method"]](request.get("params", {}))}
        else:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
