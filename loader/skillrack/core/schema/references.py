"""Where the references of a schema lead, by pointer, anchor or `$id`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urljoin

from skillrack.core.schema.traversal import (
    REFERENCE_KEYWORDS,
    SAME_VALUE_KEYWORDS,
    Path,
    children,
    resolve_ref,
    split_pointer,
)
from skillrack.support.jsondata import JsonObject

# jsonschema-rs follows a chain on the native stack, so a long one would crash the process.
MAX_REFERENCE_CHAIN = 100

# Only a base for relative ids. It is never contacted.
_ROOT_URI = "file:///"


class Target(NamedTuple):
    """What a reference leads to."""

    schema: Any
    path: Path
    """Its place in the root schema."""


class References:
    """An index of the schemas that are in `root` now. A dynamic reference is read as a plain one."""

    def __init__(self, root: JsonObject) -> None:
        self.root = root
        self.schemas: list[JsonObject] = []
        """Every schema in the root, with those that only a reference leads to."""
        self._bases: dict[int, str] = {}
        self._dialects: dict[int, str] = {}
        self._by_uri = {_ROOT_URI: Target(root, ())}
        self._targets: dict[int, dict[str, Target]] = {}
        self._index(root, (), _ROOT_URI, "")
        # The list grows meanwhile, if a reference leads into an unknown keyword such as OpenAPI's "components".
        for schema in self.schemas:
            for keyword in REFERENCE_KEYWORDS:
                if isinstance(schema.get(keyword), str) and (target := self._resolve(schema, schema[keyword])):
                    self._targets.setdefault(id(schema), {})[keyword] = target

    def targets(self, schema: JsonObject) -> dict[str, Target]:
        """Return the target of each reference keyword of `schema`, but for those that lead outside the root."""
        return self._targets.get(id(schema), {})

    def applied(self, schema: JsonObject, keywords: Iterable[str] = SAME_VALUE_KEYWORDS) -> Iterator[JsonObject]:
        """Yield the schemas that `schema` refers to, and those that it holds under `keywords`."""
        yield from (target.schema for target in self.targets(schema).values() if isinstance(target.schema, dict))
        yield from (child for _, child in children(schema, keywords))

    def require_short_chains(self) -> None:
        """Raise ValueError if one value would be checked through more than MAX_REFERENCE_CHAIN references in a row."""
        if len(self._targets) <= MAX_REFERENCE_CHAIN:
            return
        lengths: dict[int, int] = {}
        pending = [(schema, False) for schema in self.schemas]
        while pending:
            schema, branches_done = pending.pop()
            if branches_done:
                referred = [id(target.schema) for target in self.targets(schema).values()]
                chains = (lengths[id(branch)] + (id(branch) in referred) for branch in self.applied(schema))
                lengths[id(schema)] = max(chains, default=0)
                if lengths[id(schema)] > MAX_REFERENCE_CHAIN:
                    raise ValueError(f"it has a chain of references past the limit of {MAX_REFERENCE_CHAIN}")
            elif id(schema) not in lengths:
                # A cycle finds this entry, and ends there.
                lengths[id(schema)] = 0
                pending.append((schema, True))
                pending += [(branch, False) for branch in self.applied(schema)]

    def _index(self, schema: Any, path: Path, base: str, dialect: str) -> None:
        if not isinstance(schema, dict) or id(schema) in self._bases:
            return
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        dialect = str(schema.get("$schema", dialect))
        identifier = schema.get("id" if "draft-04" in dialect else "$id")
        if isinstance(identifier, str):
            base, anchor = _join(base, identifier)
            anchors.append(anchor)
            self._by_uri.setdefault(base, Target(schema, path))
        for name in filter(None, anchors):
            self._by_uri.setdefault(f"{base}#{name}", Target(schema, path))
        self._bases[id(schema)] = base
        self._dialects[id(schema)] = dialect
        self.schemas.append(schema)
        for steps, child in children(schema):
            self._index(child, path + steps, base, dialect)

    def _resolve(self, schema: JsonObject, reference: str) -> Target | None:
        uri, fragment = _join(self._bases[id(schema)], reference)
        if fragment and not fragment.startswith("/"):
            return self._by_uri.get(f"{uri}#{fragment}")
        resource = self._by_uri.get(uri)
        if resource is None or (found := resolve_ref(resource.schema, f"#{fragment}")) is None:
            return None
        path = (*resource.path, *split_pointer(fragment))
        self._index(found, path, uri, self._dialects[id(resource.schema)])
        return Target(found, path)


def _join(base: str, reference: str) -> tuple[str, str]:
    """Return the absolute URI and the fragment. `urljoin` alone would drop a base such as `urn:name`."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri) if uri else base, fragment
    except ValueError:
        # A malformed id is harmless until a reference uses it, and then the schema does not compile.
        return uri, fragment
