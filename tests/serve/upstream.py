"""A stdio server without the SDK, whose tools report progress, ask questions and wait to be cancelled."""

import json
import sys
from pathlib import Path

READ_ONLY = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}, "description": "A fixture."}
TOOLS = [{"name": name} | READ_ONLY for name in ("count", "ask", "hang")]
asking = {}
hanging = {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def finish(id, text):
    send(id=id, result={"content": [{"type": "text", "text": text}]})


def report(token, done):
    send(method="notifications/progress", params={"progressToken": token, "progress": done, "total": 100})


def ask_next(id, token, questions, answers):
    if questions:
        asking[f"q{id}"] = id, token, questions[1:], answers
        send(id=f"q{id}", method="elicitation/create", params=questions[0])
    else:
        report(token, 100)
        finish(id, json.dumps(answers))


def call(id, name, arguments, token):
    if name == "count":
        for done in (0, 50, 100):
            report(token, done)
        finish(id, "counted")
    elif name == "ask":
        ask_next(id, token, arguments["questions"], [])
    else:
        hanging[id] = Path(arguments["marker"])
        hanging[id].write_text("started")


for line in sys.stdin:
    match json.loads(line):
        case {"method": "initialize", "id": id, "params": {"protocolVersion": version}}:
            send(id=id, result={"protocolVersion": version, "capabilities": {"tools": {}}})
        case {"method": "tools/list", "id": id}:
            send(id=id, result={"tools": TOOLS})
        case {"method": "tools/call", "id": id, "params": params}:
            call(id, params["name"], params["arguments"], params["_meta"]["progressToken"])
        case {"method": "notifications/cancelled", "params": {"requestId": id}} if id in hanging:
            hanging.pop(id).write_text("cancelled")
        case {"method": _, "id": id}:
            send(id=id, error={"code": -32601, "message": "Method not found"})
        case {"id": id, "result": answer}:
            id, token, questions, answers = asking.pop(id)
            ask_next(id, token, questions, [*answers, answer])
