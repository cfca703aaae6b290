"""A loopback stand-in for the Platos platform. It reads and writes every message with the models of Platos's SDK."""

import asyncio
import time
from contextlib import asynccontextmanager

from aiohttp import WSMsgType, web
from platools.transport import protocol
from pydantic import TypeAdapter

from support import DEADLINE, eventually

SECRET = "platos_agent_secret"
_FROM_SDK = TypeAdapter(protocol.SdkToPlatform)


class Platform:
    def __init__(self, max_message_bytes):
        self.attempts = []
        self.requests = []
        self.registrations = []
        self.answers = []
        self.heartbeats = []
        self.malformed = []
        self.is_reading = True
        self._max_message_bytes = max_message_bytes

    async def handle(self, request):
        self.attempts.append(time.monotonic())
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            return web.Response(status=401)
        socket = self.socket = web.WebSocketResponse(max_msg_size=self._max_message_bytes, autoping=False)
        await socket.prepare(request)
        self.requests.append(request)
        await socket.send_str(protocol.WelcomeMessage(sdk_connection_id="c", organization_id="o").model_dump_json())
        async for frame in socket:
            if frame.type is WSMsgType.PING and self.is_reading:
                await socket.pong(frame.data)
            elif frame.type is WSMsgType.TEXT and self.is_reading:
                self._receive(frame.data)
        return socket

    def _receive(self, text):
        try:
            message = _FROM_SDK.validate_json(text, strict=True)
        except ValueError as error:
            self.malformed.append(error)
            return
        {"tool_register": self.registrations, "heartbeat": self.heartbeats}.get(message.type, self.answers).append(
            message
        )

    async def tools(self, registration=1):
        await eventually(lambda: len(self.registrations) >= registration)
        return {tool.name: tool for tool in self.registrations[registration - 1].tools}

    async def send_call(self, id, name, params=None):
        message = protocol.ToolCallMessage(call_id=id, tool_name=name, params=params or {})
        await self.socket.send_str(message.model_dump_json())

    def answers_to(self, id):
        return [answer for answer in self.answers if answer.call_id == id]

    async def answer(self, id):
        return (await eventually(lambda: self.answers_to(id)))[0]

    async def call(self, name, params=None):
        id = f"call-{time.monotonic_ns()}"
        await self.send_call(id, name, params)
        return await self.answer(id)

    def drop_connection(self):
        self.requests[-1].transport.abort()


@asynccontextmanager
async def running(max_message_bytes=2**26):
    platform = Platform(max_message_bytes)
    app = web.Application()
    app.router.add_get("/{prefix:.*}ws/sdk", platform.handle)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    platform.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield platform
    finally:
        await asyncio.wait_for(runner.cleanup(), DEADLINE)
    assert platform.malformed == []
