"""`GET` and `POST /tools`, for hosts that do not speak MCP."""

from starlette.requests import Request
from starlette.types import Send

from skillrack.protocol import jsonrpc
from skillrack.serve import calls, guard
from skillrack.serve.guard import HttpError
from skillrack.serve.listings import ListingCache
from skillrack.serve.reply import send_json
from skillrack.types.jsondata import JsonObject
from skillrack.types.tool import Tool
from skillrack.view import View

_USAGE = 'Send {"toolIdentifier": "<name>", "input": {...}}.'


async def get(listings: ListingCache, request: Request, view: View, send: Send) -> None:
    await send_json(send, 200, listings.encode(view, None, lambda tools: list(map(_definition, tools))))


async def post(request: Request, view: View, send: Send) -> None:
    name, arguments = _parse_call(await guard.read_body(request))
    result = await calls.call_unattended(view, name, arguments, repeated=guard.REPEAT_HEADER in request.headers)
    answer = {"result": result.text if result.structured is None else result.structured}
    if result.error:
        answer |= {"error": result.text, "code": result.error.code}
    await send_json(send, 200, jsonrpc.encode(answer))


def _definition(tool: Tool) -> JsonObject:
    wire = {"identifier": tool.name, "name": tool.title, "description": tool.description, "params": tool.input_schema}
    return wire | {"component": component} if (component := tool.meta.get("component")) else wire


def _parse_call(raw: bytes) -> tuple[str, JsonObject | None]:
    try:
        body = jsonrpc.decode(raw)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}. {_USAGE}") from None
    if not isinstance(body, dict):
        raise HttpError(400, f"The body is not a JSON object. {_USAGE}")
    name = body.get("toolIdentifier")
    arguments = body.get("input")
    if not isinstance(name, str):
        raise HttpError(400, f'"toolIdentifier" is missing, or is not a string. {_USAGE}')
    if arguments is not None and not isinstance(arguments, dict):
        raise HttpError(400, f'"input" is not an object. {_USAGE}')
    return name, arguments
