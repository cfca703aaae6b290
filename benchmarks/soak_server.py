"""The soak's server. It writes each call's number to a journal before it answers.

Its arguments are its name, the journal and, to speak HTTP instead of stdio, the descriptor of a listening socket.
"""

import json
import os
import sys

NAME = sys.argv[1]
JOURNAL = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
TOOLS = [{"name": n, "inputSchema": {}, "annotations": {"readOnlyHint": n == "read"}} for n in ("read", "write")]
FIXED = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": TOOLS},
}


def answer(request, name):
    result = FIXED.get(request["method"], {})
    if request["method"] == "tools/call":
        number = request["params"]["arguments"]["number"]
        os.write(JOURNAL, b"%d\n" % number)
        result = {"structuredContent": {"server": name, "number": number}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) if "id" in request else ""


def serve_stdio():
    rest = b""
    while data := os.read(0, 65536):
        *lines, rest = (rest + data).split(b"\n")
        # Backwards, so that answers come out of order.
        for request in map(json.loads, reversed(lines)):
            if text := answer(request, NAME):
                print(text, flush=True)


def serve_http(descriptor):
    import asyncio
    import re
    import socket

    # The next process does not know this session.
    session = b"%d" % os.getpid()

    def respond(head, body):
        method, path, _ = head.split(b" ", 2)
        sent = re.search(rb"(?i)\r\nmcp-session-id: *(\d+)", head)
        if method != b"POST":
            return b"405 Method Not Allowed", b""
        if sent and sent[1] != session:
            return b"404 Not Found", b""
        # Each tenant has its own path, so that an answer shows whose entry was used.
        text = answer(json.loads(body), NAME + path.decode().rstrip("/"))
        return b"200 OK" if text else b"202 Accepted", text.encode()

    async def connection(reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
                status, body = respond(head, await reader.readexactly(int(length[1]) if length else 0))
                headers = b"Mcp-Session-Id: %s\r\nContent-Type: application/json" % session
                writer.write(b"HTTP/1.1 %s\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def main():
        server = await asyncio.start_server(connection, sock=socket.socket(fileno=descriptor), backlog=1024)
        await server.serve_forever()

    asyncio.run(main())


if sys.argv[3:]:
    serve_http(int(sys.argv[3]))
else:
    serve_stdio()
