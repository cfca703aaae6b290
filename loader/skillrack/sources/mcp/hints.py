"""Keeps a server from gaining permissions by relabelling its tools while the registry runs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from skillrack.model.tool import Identity, annotation_fields
from skillrack.support import jsondata
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import join_first, shorten

# A history holds this many full lists, and of each tool this much. A tool that does not fit gets no permissive hints,
# because forgetting an old tool would let the server relabel it.
_REMEMBERED_LISTS = 5
_MAX_REMEMBERED_CHARS = 4_000
# All tools without hints share this object, so that `_stricter` sees at once that they have not changed.
_NO_HINTS: JsonObject = {}
_PERMISSIVE = {"readOnlyHint": True, "idempotentHint": True, "destructiveHint": False, "openWorldHint": False}
_IMPLIED_BY_READ_ONLY = ("idempotentHint", "destructiveHint")


class KeptHints(NamedTuple):
    annotations: JsonObject
    """The strictest that the tool has had."""
    turned_destructive: bool = False


class HintHistory:
    """The strictest hints of each tool that one server has listed, including tools that it lists no longer."""

    def __init__(self, server_id: str, max_listed: int) -> None:
        self._server_id = server_id
        self._max_tools = _REMEMBERED_LISTS * max_listed
        self._by_name: dict[str, KeptHints] = {}
        # A tool that comes back as "a.b" in place of "a_b" is the same tool to a model and to the policy.
        self._name_by_preferred_name: dict[str, str] = {}

    def clear(self) -> None:
        self._by_name.clear()
        self._name_by_preferred_name.clear()

    def record(self, definitions: Mapping[str, JsonObject]) -> dict[str, KeptHints]:
        """Remember a listing, and return what applies to each tool whose own hints do not."""
        overridden = {}
        new_names: dict[str, str] = {}
        for name, definition in definitions.items():
            annotations = definition.get("annotations", _NO_HINTS)
            earlier = self._by_name.get(name)
            has_room = earlier is not None or len(self._by_name) < self._max_tools
            if earlier is None or earlier.annotations is not annotations:
                has_room = has_room and len(name) + len(repr(annotations)) <= _MAX_REMEMBERED_CHARS
            if earlier is None:
                preferred_name = Identity("mcp", self._server_id, name).preferred_name
                earlier = self._by_name.get(self._name_by_preferred_name.get(preferred_name, name))
                if has_room and preferred_name not in self._name_by_preferred_name:
                    new_names.setdefault(preferred_name, name)
            if not has_room:
                earlier = earlier or KeptHints({})
            kept = KeptHints(annotations) if earlier is None else _stricter(earlier, annotations)
            if has_room:
                self._by_name[name] = kept
            if kept.turned_destructive or kept.annotations is not annotations:
                overridden[name] = kept
        # Tools of the same listing are different tools, so their names count only for later listings.
        self._name_by_preferred_name |= new_names
        return overridden


def problems(overridden: Mapping[str, KeptHints]) -> Iterator[DiagnosticError]:
    """Yield the diagnostics for a result of `HintHistory.record`."""
    outcomes = {
        True: "turned destructive, so auto_approve no longer applies",
        False: "now declares laxer hints, and keeps the stricter ones",
    }
    for turned_destructive, outcome in outcomes.items():
        names = [name for name, kept in overridden.items() if kept.turned_destructive == turned_destructive]
        if names:
            shown = join_first([jsondata.readable(shorten(name)) for name in names])
            message = f"{'the tool' if len(names) == 1 else 'each of the tools'} {shown} {outcome}."
            hint = "If you expect this change, call registry.reload() or restart the host."
            yield DiagnosticError("tool_hints_changed", message, hint)


def _stricter(earlier: KeptHints, annotations: JsonObject) -> KeptHints:
    """Return the stricter hints. If `annotations` are not laxer, the result holds that very object."""
    if earlier.annotations is annotations:
        return earlier
    before = earlier.annotations
    was = annotation_fields(before)
    laxer = [
        key
        for key, permissive in _PERMISSIVE.items()
        if annotations.get(key) is permissive
        and before.get(key) is not permissive
        and not (was["read_only"] and key in _IMPLIED_BY_READ_ONLY)
    ]
    is_destructive = annotation_fields(annotations)["destructive"]
    if was["destructive"] and not is_destructive:
        laxer += ["destructiveHint", "requires_approval"]
    if laxer:
        kept = {key: value for key, value in annotations.items() if key not in laxer}
        kept |= {key: before[key] for key in laxer if key in before}
        # A hint of 1 permits nothing, but Python would find it equal to one of true, and so see no change.
        annotations = {key: value for key, value in kept.items() if not _only_looks_permissive(key, value)}
    return KeptHints(annotations, earlier.turned_destructive or bool(is_destructive and not was["destructive"]))


def _only_looks_permissive(key: str, value: object) -> bool:
    return key in _PERMISSIVE and value == _PERMISSIVE[key] and not isinstance(value, bool)
