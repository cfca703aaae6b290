"""A stdio server of the 2026 era. `ask` asks a question for each key, one in each round; `meta` returns its `_meta`."""

import json
import sys

READ_ONLY = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}, "description": "A fixture."}
FORM = {"message": "Please.", "requestedSchema": {"type": "object", "properties": {}}}


def result_for(method, params):
    if method == "server/discover":
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    if method == "tools/list":
        return {"tools": [{"name": name} | READ_ONLY for name in ("ask", "meta")]}
    if params["name"] == "meta":
        return {"content": [], "structuredContent": params["_meta"]}
    answers = json.loads(params.get("requestState", "{}")) | params.get("inputResponses", {})
    for key in params["arguments"]["keys"]:
        if key not in answers:
            requests = {key: {"method": "elicitation/create", "params": FORM}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": json.dumps(answers)}
    return {"content": [{"type": "text", "text": "state-ok"}], "structuredContent": answers}


for line in sys.stdin:
    match json.loads(line):
        case {"id": id, "method": "server/discover" | "tools/list" | "tools/call" as method, "params": params}:
            response = {"result": {"resultType": "complete"} | result_for(method, params)}
        case {"id": id, "method": _}:
            response = {"error": {"code": -32601, "message": "Method not found"}}
        case _:
            continue
    print(json.dumps({"jsonrpc": "2.0", "id": id} | response), flush=True)
