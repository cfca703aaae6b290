"""A stdio server without the SDK, so that a call costs little but what the host spends on it.

`echo` gives its `text` back, `fill` gives `size` characters, and `count` gives the length of its `text`. The one
optional argument is a JSON file of tool definitions to list besides, each of which gives its arguments back as data.
"""

import json
import sys


def tool(name, argument, kind):
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"name": name, "description": f"{name} it", "inputSchema": schema, "annotations": {"readOnlyHint": True}}


TOOLS = [tool("echo", "text", "string"), tool("fill", "size", "integer"), tool("count", "text", "string")]
ANSWERS = {"echo": lambda text: text, "fill": lambda size: "x" * size, "count": lambda text: str(len(text))}


def call(params):
    name = params["name"]
    arguments = params.get("arguments", {})
    if name not in ANSWERS:
        return {"content": [], "structuredContent": arguments}
    return {"content": [{"type": "text", "text": ANSWERS[name](**arguments)}]}


METHODS = {
    "initialize": lambda params: {
        "protocolVersion": params["protocolVersion"],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "trivial", "version": "1"},
    },
    "ping": lambda params: {},
    "tools/list": lambda params: {"tools": TOOLS},
    "tools/call": call,
}


def main():
    for path in sys.argv[1:]:
        with open(path, "rb") as file:
            TOOLS.extend(json.load(file))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" in request:
            if method := METHODS.get(request["method"]):
                answer = {"result": method(request.get("params"))}
            else:
                answer = {"error": {"code": -32601, "message": "Method not found"}}
            sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}).encode() + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
