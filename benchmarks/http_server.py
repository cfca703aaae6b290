"""A Streamable HTTP server on bare asyncio, so that a call costs little but what the host spends on it.

Its arguments are the era ("2025" or "2026"), the form of its answers ("json" or "sse") and, for TLS, a PEM file with
the key and the certificate. It prints its port. The tools are those of server.py.
"""

import asyncio
import json
import re
import ssl
import sys

from server import METHODS

ERA, FORM, *PEM = sys.argv[1:]
ENVELOPE = {"resultType": "complete"} if ERA == "2026" else {}
CACHEABLE = {"ttlMs": 3_600_000, "cacheScope": "public"} if ERA == "2026" else {}
CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


def answer(request):
    method = request["method"]
    if method == "server/discover" and ERA == "2026":
        return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}} | ENVELOPE | CACHEABLE}
    if method not in METHODS or (method == "initialize" and ERA == "2026"):
        return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": METHODS[method](request.get("params")) | ENVELOPE | (CACHEABLE if method == "tools/list" else {})}


def respond(head, body):
    if not head.startswith(b"POST"):
        return b"HTTP/1.1 405 Method Not Allowed\r\nContent-Length: 0\r\n\r\n"
    request = json.loads(body)
    if "id" not in request:
        return b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n"
    data = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request)}).encode()
    start = b"HTTP/1.1 200 OK\r\n" + (b"Mcp-Session-Id: 1\r\n" if request["method"] == "initialize" else b"")
    if FORM == "json":
        return start + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    event = b"event: message\r\ndata: %s\r\n\r\n" % data
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(event), event)
    return start + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks


class Http(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.received = b""

    def data_received(self, data):
        self.received += data
        head, is_complete, body = self.received.partition(b"\r\n\r\n")
        length = CONTENT_LENGTH.search(head)
        if is_complete and len(body) >= (int(length[1]) if length else 0):
            self.received = b""
            self.transport.write(respond(head, body))


async def main():
    context = None
    if PEM:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*PEM)
    server = await asyncio.get_running_loop().create_server(Http, "127.0.0.1", 0, ssl=context, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
