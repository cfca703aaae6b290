"""A tool's identity, and the name that follows from it. `catalog.naming` resolves collisions."""

import re
from typing import Literal, NamedTuple

from skillrack.types.tool import Kind

MAX_NAME_LENGTH = 64
_INVALID = re.compile(r"[^A-Za-z0-9_-]")


class Identity(NamedTuple):
    """Identifies a tool, whatever name the catalog gives it. `server` is empty for a tool that has none."""

    kind: Kind | Literal["resources"]
    """The tool's kind. A server's resource reader has its own, as the server may have a tool of the same name."""
    server: str
    name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.server}__{self.name}" if self.server else self.name

    @property
    def unsanitized_name(self) -> str:
        return f"{self.server}__{strip_server_prefix(self.server, self.name)}" if self.server else self.name

    @property
    def preferred_name(self) -> str:
        """The name that the tool gets unless that collides. It is valid for every model provider."""
        return sanitize(self.unsanitized_name)[:MAX_NAME_LENGTH] or "_"


def resource_reader(server: str) -> Identity:
    """The identity of `<server>__read_resource`."""
    return Identity("resources", server, "read_resource")


def strip_server_prefix(server: str, name: str) -> str:
    return name.removeprefix(f"{server}:")


def sanitize(name: str) -> str:
    return _INVALID.sub("_", name)
