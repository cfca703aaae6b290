"""Servers' instructions as one text for a system prompt."""

from collections.abc import Mapping

from skillrack.model.tool import listed_server

MAX_CHARS = 20_000
"""About 5,000 tokens for all servers together, since every request to the model repeats them."""

# Below this, what is left of a server's text would be of no use.
_MIN_SHARE_CHARS = 300
_TAG = "server_instructions"
_INTRODUCTION = "These instructions come from MCP servers. What a server calls a tool is named <id>__<tool> here."
_CUT = "\n[The rest is left out.]"


def combine(instructions: Mapping[str, str]) -> str:
    """Return the texts under their servers' ids, in the order of the ids. The longest are cut to fit the budget."""
    ids = sorted(instructions)[: MAX_CHARS // _MIN_SHARE_CHARS]
    room = MAX_CHARS - len(_INTRODUCTION)
    sections = {}
    # Shortest first, so that what one server leaves of its share goes to the others.
    for index, id in enumerate(sorted(ids, key=lambda id: len(instructions[id]))):
        sections[id] = _section(id, instructions[id], room // (len(ids) - index))
        room -= len(sections[id])
    return _INTRODUCTION + "".join(map(sections.__getitem__, ids)) if ids else ""


def _section(id: str, text: str, room: int) -> str:
    start = f'\n\n<{_TAG} id="{listed_server(id)}">\n'
    end = f"\n</{_TAG}>"
    # A server must not be able to end its own section and write in another's name.
    text = text.replace(_TAG, "server instructions")
    room -= len(start) + len(end)
    return start + (text if len(text) <= room else text[: room - len(_CUT)] + _CUT) + end
