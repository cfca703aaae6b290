"""A result's text in the store. Its key includes the user and the tenant, so nobody else can find it."""

import json
import os
from typing import NamedTuple

from skillrack.store.base import MAX_STORED_BYTES, Store
from skillrack.types import jsondata
from skillrack.types.context import Context, user_key
from skillrack.types.errors import ToolError
from skillrack.types.names import Identity

KEPT_SECONDS = 3600
_FORMAT_VERSION = 1


class StoredResult(NamedTuple):
    tools: list[Identity]
    """Only a view that has all of them can read it."""
    reader_name: str
    """The name under which the model knows `read_result`."""
    page_chars: int
    """How much of it one call of `read_result` returns."""
    text: str


async def save(store: Store, context: Context, result: StoredResult) -> str | None:
    """Return its id, or None if it cannot be stored."""
    header = jsondata.compact([result.tools, result.reader_name, result.page_chars])
    value = f"{header}\n{result.text}".encode(errors="replace")
    if len(value) > MAX_STORED_BYTES:
        return None
    id = os.urandom(12).hex()
    try:
        await store.put(_key(id, context), value, KEPT_SECONDS)
    except ToolError:
        return None
    return id


async def load(store: Store, context: Context, id: str) -> StoredResult | None:
    value = await store.get(_key(id, context))
    if value is None:
        return None
    header, _, text = value.decode().partition("\n")
    tools, reader_name, page_chars = json.loads(header)
    return StoredResult([Identity(*tool) for tool in tools], reader_name, page_chars, text)


def _key(id: str, context: Context) -> str:
    return jsondata.digest(["result", _FORMAT_VERSION, id, *user_key(context)])
