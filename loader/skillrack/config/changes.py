"""What an edit to the config launches or permits. Where that is not plain, it counts as permitting."""

import re
import shlex
from collections.abc import Iterator

from skillrack.config.load import Config
from skillrack.config.schema import Annotations
from skillrack.config.secrets import SECRET_NAME
from skillrack.config.spec import ServerSpec
from skillrack.model import jsondata
from skillrack.model.policy import TIERS, Policy
from skillrack.model.text import MASK

_CREDENTIAL = re.compile(r"(?![-/.~]|\w+://)[^\s;|`<>()]+")
_LOOSENS = {"readOnlyHint": True, "idempotentHint": True, "destructiveHint": False, "requires_approval": False}


def grants(old: Config, new: Config) -> list[str]:
    """One line for each thing that must be approved. Empty for an edit that only removes and restricts."""
    lines: list[str] = []
    for server in new.servers.values():
        if server.usable:
            lines += _server(old.servers.get(server.id), server)
    for before, after in zip(old.rulebook, new.rulebook, strict=True):
        lines += [
            f'run "{name}" of server "{id}" unasked' for id, name in sorted(after.auto_approve - before.auto_approve)
        ]
        lines += [f"policy: {line}" for line in _policy(before.policy, after.policy)]
        for name, profile in after.profiles.items():
            lines += [f'profile "{name}": {line}' for line in _policy(before.profiles.get(name, Policy()), profile)]
    return lines


def launches(old: ServerSpec | None, new: ServerSpec) -> bool:
    if old is None or not old.usable:
        return True
    return old.launch != new.launch or (new.entry.auto_start and not old.entry.auto_start)


def _server(old: ServerSpec | None, new: ServerSpec) -> Iterator[str]:
    if launches(old, new):
        yield f'start server "{new.id}": {_command_line(new)}'
    before, after = (old or new).entry.tool_filter, new.entry.tool_filter
    if set(before.deny) - set(after.deny) or _widens(before.allow or None, after.allow or None):
        yield f'offer more tools of server "{new.id}"'
    declared = old.entry.annotations if old else {}
    for name in sorted(declared.keys() | new.entry.annotations.keys()):
        was, now = declared.get(name, Annotations()), new.entry.annotations.get(name, Annotations())
        changed = [key for key in _LOOSENS if getattr(was, key) != getattr(now, key)]
        if any(getattr(now, key) in (None, _LOOSENS[key]) for key in changed):
            yield f'declare "{name}" of server "{new.id}" as {jsondata.readable(now.model_dump(exclude_none=True))}'


def _command_line(server: ServerSpec) -> str:
    # Whoever writes the entry also chooses what counts as a secret, and could hide a script that way.
    # So only what looks like a credential is masked here, and never the program.
    entry, mask = server.entry, server.masker.only(_CREDENTIAL.fullmatch).text
    if entry.command is None:
        headers = [*entry.headers, *entry.user_headers]
        return mask(entry.url or "") + (f" with the headers {', '.join(headers)}" if headers else "")
    env = [f"{name}={MASK if SECRET_NAME.search(name) else shlex.quote(mask(v))}" for name, v in entry.env.items()]
    line = " ".join([*env, shlex.join([entry.command, *map(mask, entry.args)])])
    sandbox = f"the sandbox {entry.sandbox.model_dump_json()}" if entry.sandbox else "no sandbox"
    return f"{line} (in {entry.cwd}, with {sandbox})"


def _widens(before: tuple[str, ...] | None, after: tuple[str, ...] | None) -> bool:
    return before is not None and (after is None or not set(after) <= set(before))


def _policy(old: Policy, new: Policy) -> Iterator[str]:
    # No stated tier is the default, but it also gives way to whatever another layer states.
    if new.tier != old.tier and (new.tier is None or TIERS.index(new.tier) > TIERS.index(old.tier or "ask")):
        yield f"change the tier from {old.tier or 'the default'} to {new.tier or 'the default'}"
    if old.read_only and not new.read_only:
        yield "allow tools that are not read-only"
    if _widens(old.allow, new.allow):
        yield f"allow {'all tools' if new.allow is None else ', '.join(sorted(set(new.allow) - set(old.allow or ())))}"
    yield from (f"stop denying {pattern}" for pattern in old.deny if pattern not in new.deny)
    yield from (f"stop asking about {pattern}" for pattern in old.ask if pattern not in new.ask)
    yield from (f"run {name} unasked" for name in new.auto_approve if name not in old.auto_approve)
    for pattern, paths in old.hidden_arguments.items():
        shown = [path for path in paths if path not in new.hidden_arguments.get(pattern, ())]
        yield from (f"show the argument {path} of {pattern}" for path in shown)
    for pattern in sorted({*old.fixed_arguments, *new.fixed_arguments}):
        if old.fixed_arguments.get(pattern) != new.fixed_arguments.get(pattern):
            yield f"fix the arguments of {pattern} as {jsondata.readable(new.fixed_arguments.get(pattern, {}))}"
