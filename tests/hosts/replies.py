"""Running a provider's reply through its adapter, and reading the answers."""

import base64
import re
import struct
import zlib

from mcp_types import ImageContent

from hosts.endpoint import REPLIES, gemini_field, objects
from skillrack import hosts, tool


def png(width=1, height=1, padding=b""):
    """A black PNG, as base64."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"") + padding).decode()


# Its base64 has both of the characters in which the standard and the URL-safe alphabet differ.
PICTURE = ImageContent(data=png(padding=b"\xff" * 5 + b"\xfb\xef\xbe\0" * 3), mime_type="image/png")


def returning(value):
    return tool(lambda: value, name="give", read_only=True)


def results(messages):
    """Each answer's id, whether it is marked as an error, and its text, whatever the provider."""
    found = []
    for part in objects(messages):
        if response := gemini_field(part, "function_response"):
            ((key, text),) = response["response"].items()
            found.append((response["id"], key == "error", text))
        elif "tool_use_id" in part:
            found.append((part["tool_use_id"], part.get("is_error", False), text_of(part["content"])))
        elif "tool_call_id" in part or part.get("type") == "function_call_output":
            text = text_of(part.get("output", part.get("content")))
            found.append((part.get("call_id", part.get("tool_call_id")), text.startswith("Error: "), text))
    return found


def text_of(content):
    return content if isinstance(content, str) else "\n".join(block["text"] for block in content if "text" in block)


def id_in(text):
    """The id of the stored result that a preview names."""
    return re.search(r'\(id=\\?"(\w+)', text)[1]


async def run(provider, view, *calls, **options):
    return await getattr(hosts, provider).run(view, REPLIES[provider](calls), **options)


async def texts(provider, view, *calls, **options):
    return [text for _, _, text in results(await run(provider, view, *calls, **options))]
