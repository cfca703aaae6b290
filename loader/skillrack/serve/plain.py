"""`GET` and `POST /tools`, for hosts that speak no MCP."""

from starlette.requests import Request
from starlette.types import Send

from skillrack.serve import calls, guard, wire
from skillrack.serve.guard import RefusedError
from skillrack.serve.listings import Listings
from skillrack.serve.reply import send_json
from skillrack.serve.wire import Json
from skillrack.types.context import Context
from skillrack.types.tool import Tool
from skillrack.view import View

_SHAPE = 'Send {"toolIdentifier": "<name>", "input": {...}}.'


async def get(listings: Listings, request: Request, view: View, context: Context, send: Send) -> None:
    await send_json(send, 200, listings.of(view, context.roles, None, lambda tools: list(map(_described, tools))))


async def post(request: Request, view: View, context: Context, send: Send) -> None:
    name, arguments = _read(await guard.body(request))
    result = await calls.unattended(view, name, arguments, repeated=guard.REPEAT_HEADER in request.headers)
    answer = {"result": result.text if result.structured is None else result.structured}
    if result.error:
        answer |= {"error": result.text, "code": result.error.code}
    await send_json(send, 200, wire.to_bytes(answer))


def _described(tool: Tool) -> Json:
    shown = {"identifier": tool.name, "name": tool.title, "description": tool.description, "params": tool.input_schema}
    return shown | {"component": component} if (component := tool.meta.get("component")) else shown


def _read(raw: bytes) -> tuple[str, Json | None]:
    try:
        body = wire.from_bytes(raw)
    except ValueError as error:
        raise RefusedError(400, f"The body is not valid JSON: {error}. {_SHAPE}") from None
    if not isinstance(body, dict):
        raise RefusedError(400, f"The body is not a JSON object. {_SHAPE}")
    name, arguments = body.get("toolIdentifier"), body.get("input")
    if not isinstance(name, str):
        raise RefusedError(400, f'"toolIdentifier" is missing, or is not a string. {_SHAPE}')
    if arguments is not None and not isinstance(arguments, dict):
        raise RefusedError(400, f'"input" is not an object. {_SHAPE}')
    return name, arguments
