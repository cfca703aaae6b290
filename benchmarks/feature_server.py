"""The server of server.py, with as many resources and prompts as its one argument says."""

import sys

import server

COUNT = int(sys.argv.pop())
PAGE = 100


def paged(key, make):
    def answer(params):
        first = int((params or {}).get("cursor", 0))
        end = min(first + PAGE, COUNT)
        return {key: list(map(make, range(first, end)))} | ({"nextCursor": str(end)} if end < COUNT else {})

    return answer


initialize = server.METHODS["initialize"]
server.METHODS |= {
    "initialize": lambda params: initialize(params) | {"capabilities": {"tools": {}, "resources": {}, "prompts": {}}},
    "resources/list": paged("resources", lambda number: {"uri": f"note://{number}", "name": f"Note {number}"}),
    "resources/read": lambda params: {"contents": [{"uri": params["uri"], "text": "A note."}]},
    "prompts/list": paged("prompts", lambda number: {"name": f"prompt{number}", "description": "A prompt."}),
    "prompts/get": lambda params: {"messages": [{"role": "user", "content": {"type": "text", "text": params["name"]}}]},
}
server.main()
