"""The guard against injected instructions: which destinations of a call are not known, and what a call makes known.

Only a conversation's calls come here, so the checkpoint imports this module at first use.
"""

import re
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from skillrack.core.checkpoint.request import PreparedCall
from skillrack.core.conversation import ConversationState
from skillrack.core.policy import destinations, paths
from skillrack.core.policy.approval import display_name
from skillrack.core.policy.approving import approves
from skillrack.core.policy.destinations import Destination
from skillrack.core.policy.tool_policy import Verdict
from skillrack.core.schema.deadline import CheckTime
from skillrack.model.result import Result, block_text, raw_content
from skillrack.model.rules import Condition
from skillrack.support.errors import ToolError
from skillrack.support.text import join_first, printable

_MAX_NAMED_DESTINATIONS = 5
# A call with more text than this is not read, so no trusted tool makes a destination known after it.
_MAX_GIVEN_CHARS = 4_000_000
# `_plain` turns the separators into spaces and drops all other signs.
_SEPARATORS = b"\t\n\r,;:<>()[]{}\"'`/\\|=?&#"
_TO_SPACES = bytes.maketrans(b"\0" + _SEPARATORS, b"\n" + b" " * len(_SEPARATORS))
_SIGNS = bytes(each for each in range(1, 128) if not chr(each).isalnum() and each not in b" " + _SEPARATORS)
_FOREIGN_SIGNS = re.compile(r"[^\w\0-\x7f]+")
_ALPHANUMERIC = re.compile(r"[^\W_]+")
_PUNYCODE = re.compile(r"xn--([a-z0-9-]{1,59})")


async def unknown_destinations(call: PreparedCall, conversation: ConversationState) -> list[Destination]:
    """Return the destinations that make the call need approval. Raises `invalid_arguments` past the time limit."""
    guard, overrides = call.policy.guard, call.policy.overrides
    if guard.search == "nothing" and not guard.fields:
        return []

    def search(check_time: CheckTime) -> list[Destination]:
        # The host chose the fixed values, and the question must not reveal them.
        arguments = overrides.visible(call.arguments.canonical()) if overrides else call.arguments.canonical()
        found = destinations.find(arguments, guard.search, guard.fields, call.policy.entry.nested_names, check_time)
        unknown = [(field, each) for field, each in found if not conversation.knows(each.keys)]
        if not unknown:
            return []
        for rule in guard.rules:
            if approves([rule], call.arguments.effective(), call.path_context(), check_time=check_time):
                unknown = [each for each in unknown if not any(_determines(part, *each) for part in rule.conditions)]
        return list({each.text: each for _, each in unknown}.values())

    return await call.work_on(call.arguments.sent, search)


def _determines(condition: Condition, field: str, destination: Destination) -> bool:
    """Whether a condition that the call meets leaves the model no choice of the destination's host."""
    glob = condition.value
    if condition.field != field or not destination.keys:
        return False
    if "*" not in glob:
        return True
    if destination.hostname is None:
        # A wildcard also matches a list, so the destination must be a single address.
        _, at, domain = glob.lower().rpartition("@")
        return "*" not in domain and bool(at and re.fullmatch(rf"[^@\s,;]+@{re.escape(domain)}", destination.keys[0]))
    # The glob's port may be a wildcard.
    return destinations.of_url(re.sub(r":\*+|(?<=\*)\*", "", glob)).hostname == destination.hostname


def with_reason(verdict: Verdict, unknown: list[Destination]) -> Verdict:
    """Return the policy's verdict with the guard's reason before its own."""
    names = join_first([each.text for each in unknown], _MAX_NAMED_DESTINATIONS, display_name)
    reason = f"its arguments contain {names}, which neither the user nor a trusted tool has named"
    if verdict.approval_reason:
        reason += f", and {verdict.approval_reason}"
    return verdict._replace(approval_reason=reason, destinations=tuple(printable(each.text) for each in unknown))


def open_question(conversation: ConversationState, unknown: list[Destination]) -> Future[None] | None:
    """Return the future of a question that another call is asking about one of these destinations."""
    return next(filter(None, map(conversation.open_questions.get, destinations.keys_of(unknown))), None)


@contextmanager
def asking_about(conversation: ConversationState, unknown: list[Destination]) -> Iterator[None]:
    """The destinations become known unless the block raises, as it does for any answer but a yes."""
    keys = destinations.keys_of(unknown)
    answered: Future[None] = Future()
    conversation.open_questions.update(dict.fromkeys(keys, answered))
    try:
        yield
        conversation.add_known(keys, [])
    finally:
        for key in keys:
            conversation.open_questions.pop(key, None)
        answered.set_result(None)


async def record_arguments(call: PreparedCall, conversation: ConversationState) -> None:
    """Remember what a tool may store, so that a trusted tool cannot make it known by returning it later."""

    def find(check_time: CheckTime) -> list[bytes] | None:
        given = _given(call, check_time)
        # A whole value counts as a word too, because a tool may drop its spaces.
        return None if given is None else [*given.split(), *given.replace(b" ", b"").split()]

    # If the policy trusts no tool, the arguments are not read, and every word counts as written.
    words = None
    if call.policy.guard.policy_trusts_any:
        with suppress(ToolError):
            words = await call.work_on(call.arguments.sent, find)
    conversation.add_written(words)


async def learn(call: PreparedCall, conversation: ConversationState, result: Result) -> None:
    """Make known what a trusted tool has returned, except what the model has given to it or has written before."""
    content = raw_content(result)
    metas = [result.meta, *(getattr(part, "meta", None) for part in content)]
    if result.error or any(map(_is_marked_untrusted, metas)):
        return
    returned = [result.structured, *map(block_text, content)]

    def find(check_time: CheckTime) -> tuple[list[str], list[str]]:
        if (given := _given(call, check_time)) is None:
            return [], []
        letters = b"".join(given.split())

        def is_new(destination: Destination) -> bool:
            check_time()
            text = _decoded((destination.hostname or destination.text).removeprefix("www."))
            words = _plain(text).split()
            if conversation.may_have_written(b"".join(words)) or all(map(conversation.may_have_written, words)):
                return False
            # The tool may also have joined the destination from several arguments, or cut it out of one.
            return not all(part.encode() in letters for part in _ALPHANUMERIC.findall(text))

        addresses: list[str] = []
        phrases: list[str] = []
        room = destinations.MAX_TEXT_CHARS
        for text in dict.fromkeys(text for _, text in destinations.texts(returned, check_time) if text):
            for keys, found in zip((addresses, phrases), destinations.mentioned(text), strict=True):
                keys += destinations.keys_of(filter(is_new, found))
            if (room := room - len(text)) < 0:
                break
        return addresses, phrases

    with suppress(ToolError):
        conversation.add_known(*await call.work_on([call.arguments.sent, returned], find))


def _is_marked_untrusted(meta: Any) -> bool:
    """Two drafts of MCP let a server say that a result holds outsiders' text. No mark can add trust."""
    marks = (meta.get(key) for key in ("io.modelcontextprotocol/trust-annotations", "ifc") if meta)
    return any(each.get("untrusted") or each.get("integrity") == "untrusted" for each in marks if type(each) is dict)


def _given(call: PreparedCall, check_time: CheckTime) -> bytes | None:
    """Return the call's values and the hostnames of their links as `_plain` text, or None if they are too large."""
    values = []
    room = _MAX_GIVEN_CHARS
    sent = call.arguments.sent
    # The model also chooses the name of any argument that the schema does not declare.
    names = [name for name in sent if name not in call.policy.entry.tool.input_schema.get("properties", ())]
    for _, value in destinations.texts([sent, names], check_time):
        if value is None or (room := room - len(value)) < 0:
            return None
        values.append(value)
    # NUL marks the end of a value, because a value may have several lines.
    text = " \0 ".join(values)
    hostnames = [link.hostname for link in destinations.links(text) if link.hostname]
    return _plain(_decoded("\0".join([text, *hostnames])))


def _decoded(text: str) -> str:
    """Undo the encodings that a tool may apply to a value or take off it."""
    return _PUNYCODE.sub(_decoded_label, paths.fold(destinations.without_entities(unquote(unquote(text)))))


def _decoded_label(label: re.Match[str]) -> str:
    with suppress(UnicodeError):
        return paths.fold(label[1].encode().decode("punycode"))
    return label[0]


def _plain(text: str) -> bytes:
    """Keep letters and digits, a space between words and a line for each value. An email address is one word."""
    if not text.isascii():
        text = _FOREIGN_SIGNS.sub("", " ".join(text.split()))
    return text.encode().translate(_TO_SPACES, _SIGNS)
