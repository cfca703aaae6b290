"""unruly.py over HTTP on loopback. It prints its port. More keys of the script:

reply     "events" (the default) or "json" for Streamable HTTP, or "sse" for the older transport
port      where to listen; any free port if left out
forgotten the status for an unknown session (404)
stream_after  a file that must exist before the stream for announcements opens
tokens    the bearer tokens that may call tools
oauth     be an authorization server too, and want its tokens for every request: see authority.py
"""

import gzip
import json
import os
import queue
import select
import socket
import struct
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from authority import Authority
from unruly import IS_NEW, SCRIPT, Request, receive, record

REPLY = SCRIPT.get("reply", "events")
sessions = {}


class HttpRequest(Request):
    def __init__(self, message, handler, emit):
        super().__init__(message, emit)
        self.handler = handler
        self.extra = {"headers": {name.lower(): value for name, value in handler.headers.items()}}

    def status(self, status, text=""):
        self.answered = True
        self.handler.whole(status, text.format_map(self.extra["headers"]).encode())

    def error_with_status(self, status, code, message):
        self.emit = partial(self.handler.whole, status)
        self.error(code, message)

    def redirect(self, location):
        self.answered = True
        self.handler.whole(307, headers={"Location": location})

    def hang_up(self):
        self.answered = True
        self.handler.close_connection = True

    def hold(self):
        """Never answer, and note when the client lets go."""
        self.hang_up()
        select.select([self.handler.connection], [], [])
        record(let_go=self.id)

    def forget(self):
        sessions.clear()

    def reset_streams(self):
        for stream in sessions.values():
            stream.put(None)

    def quote_token(self):
        self.error(-32000, f"Bad token {self.handler.headers['Authorization'].split()[-1]}.")

    def compressed(self, megabytes):
        self.answered = True
        text = {
            "jsonrpc": "2.0",
            "id": self.id,
            "result": {"content": [{"type": "text", "text": "x" * (megabytes << 20)}]},
        }
        self.handler.whole(200, gzip.compress(json.dumps(text).encode(), 1), {"Content-Encoding": "gzip"})

    def announce(self):
        if IS_NEW:
            super().announce()
        for stream in () if IS_NEW else sessions.values():
            Request({}, stream.put).notify("notifications/tools/list_changed", {})


class Handler(Authority, BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def begin(self, status, headers):
        self.begun = True
        self.send_response(status)
        for name, value in (self.more_headers | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def whole(self, status, body=b"", headers=None):
        self.begin(status, {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)

    def event(self, data, kind=b"message"):
        if not self.begun:
            self.begin(200, {"Content-Type": "text/event-stream", "Connection": "close"})
        self.wfile.write(b"event: " + kind + b"\ndata: " + data.rstrip(b"\n") + b"\n\n")

    def parse_request(self):
        self.begun, self.more_headers = False, {}
        return super().parse_request()

    def session(self):
        id = self.headers["Mcp-Session-Id"] or self.path.partition("?session=")[2]
        if id not in sessions:
            error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No valid session ID"}}
            self.whole(SCRIPT.get("forgotten", 404) if id else 400, json.dumps(error).encode())
        return sessions.get(id)

    def do_GET(self):
        if self.handled_by_authority(b""):
            return
        if REPLY == "sse":
            stream = sessions[id := os.urandom(8).hex()] = queue.SimpleQueue()
            self.event(f"/messages?session={id}".encode(), b"endpoint")
        elif stream := self.session():
            Request({}, None).wait(SCRIPT.get("stream_after", "/"))
            self.event(b"")
            record(stream=True)
        while stream and (message := stream.get()):
            self.event(message)
        if stream:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())

    def do_DELETE(self):
        record(deleted=self.headers["Mcp-Session-Id"], user=self.headers["Authorization"])
        self.whole(200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.handled_by_authority(body):
            return
        message = json.loads(body)
        method, token = message.get("method"), self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.path == "/moved":
            self.whole(307, headers={"Location": "/mcp"})
        elif REPLY == "sse" and not self.path.startswith("/messages"):
            self.whole(405)
        elif "tokens" in SCRIPT and method == "tools/call" and token not in SCRIPT["tokens"]:
            self.whole(401)
        elif method == "initialize" and REPLY != "sse":
            sessions[id := os.urandom(8).hex()] = queue.SimpleQueue()
            self.more_headers["Mcp-Session-Id"] = id
            self.take(message, None)
        elif IS_NEW or method == "server/discover":
            self.take(message, None)
        elif stream := self.session():
            self.take(message, stream)

    def take(self, message, stream):
        if not receive(message, user=self.headers["Authorization"]):
            self.whole(202)
        elif REPLY == "sse":
            self.whole(202)
            threading.Thread(target=HttpRequest(message, self, stream.put).run, daemon=True).start()
        elif message["method"] == "subscriptions/listen":
            request = HttpRequest(message, self, self.event)
            request.run()
            request.hold()
        else:
            HttpRequest(message, self, partial(self.whole, 200) if REPLY == "json" else self.event).run()


class Server(ThreadingHTTPServer):
    request_queue_size = 512


if __name__ == "__main__":
    server = Server(("127.0.0.1", SCRIPT.get("port", 0)), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
