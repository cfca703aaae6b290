"""The definitions of the sandbox's tools, how a call of one runs, and which skills' files it may read."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from skillrack.backends.sandbox.bubblewrap import BubblewrapExecutor
from skillrack.backends.sandbox.packages import MAX_PACKAGES
from skillrack.backends.sandbox.sandbox import Needs, Sandbox
from skillrack.backends.sandbox.setting import SandboxSetting
from skillrack.core.policy.restricting import path_test
from skillrack.model.binding import BuiltinPart, Caller, Invocation, ToolArguments, ToolBinding, ToolLookup, Workspace
from skillrack.model.result import Result, raw_content, replace_result
from skillrack.model.tool import SCRIPT_RUNNER, Tool, builtin_tool
from skillrack.sources.scripts import dependencies, files
from skillrack.sources.scripts.digest import files_digest
from skillrack.sources.skill_files import FILE_PARAMETERS, FileArguments
from skillrack.sources.skills.access import Access, Location, SkillLookup, locate, locate_again
from skillrack.sources.skills.folder import is_dotfile
from skillrack.sources.skills.interpreters import command_for, interpreter_of
from skillrack.support.errors import ToolError
from skillrack.support.files import is_inside
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import join_first, shorten

# The call's timeout is this much longer than the sandbox's, which does not count the time to prepare the command.
_PREPARATION_SECONDS = 30
# Each readable folder adds to a command's start. Past this, it gets the skills that it names and the last called.
_MAX_READABLE_SKILLS = 100
_STRINGS = {"type": "array", "items": {"type": "string"}, "default": []}
_PACKAGES_DESCRIPTION = 'All packages to add, such as "pypdf" or "npm:docx".'
# Saved approvals are bound to the tools' definitions in version 0.2.0, which had this text. It must not change.
_PACKAGES_DESCRIPTION_FOR_APPROVALS = 'Packages to add for this call only, such as "pypdf" or "npm:docx".'
_MAX_NAMED_FILES = 10
# In a process namespace of its own, signal 0 to process -1 tells whether any other process is left.
_REPORT_KILLED = (
    '"$@"; status=$?; kill -0 -1 2>/dev/null && '
    'echo "[Background processes were killed, because the command has ended.]" >&2; exit $status'
)

_Command = tuple[list[str], Needs]


class _ScriptArguments(FileArguments):
    def __init__(self, sent: JsonObject, values: JsonObject, location: Location, caller: Caller) -> None:
        super().__init__(sent, values | {"file": location.file}, location.skills, location.paths)
        self._access = location.access
        self._caller = caller

    async def code_digest(self) -> str:
        return await self._caller.in_thread(files_digest, self._access)


@dataclass(frozen=True)
class SandboxTools:
    """The tools that a registry has with this sandbox."""

    skills: SkillLookup | None
    sandbox: Sandbox
    setting: SandboxSetting
    workspace: Workspace

    def bindings(self) -> Iterator[ToolBinding]:
        bindings = [self._script_runner(self.skills)] if self.skills else []
        bindings += [self._command_runner()] if self.sandbox.shell else []
        bindings += files.file_tools(self.sandbox, self._prepare_file_access) if self.sandbox.files else []
        timeout = self.sandbox.timeout + _PREPARATION_SECONDS
        for each in bindings:
            run = each.run if each.tool.read_only else partial(self._run_and_load_skills, each)
            builtin = replace(each.builtin, workspace=self.workspace)
            yield replace(each, run=run, builtin=builtin, revision=self.sandbox, timeout=timeout)

    def _script_runner(self, skills: SkillLookup) -> ToolBinding:
        """Return `run_skill_script`, which runs a script of one of `skills`."""

        async def convert_arguments(arguments: JsonObject, caller: Caller) -> ToolArguments:
            packages = await dependencies.convert_packages(self.sandbox, arguments, caller)
            converted = _ScriptArguments(arguments, packages.values, await locate(skills, arguments, caller), caller)
            converted.already_approved = packages.already_approved
            return converted

        async def run(invocation: Invocation) -> Result:
            sandbox = self._for_call(invocation)
            location = await locate_again(skills, invocation)
            return await _run(sandbox, invocation, partial(_script_command, skills, sandbox, invocation, location))

        start = "Run a script that comes with a skill, in a sandbox whose workspace is the working folder."
        end = f"It is stopped after {self.sandbox.timeout:g} s, and the processes that it starts end with it."
        parameters = {**FILE_PARAMETERS, "args": _STRINGS}
        define = partial(self._definition, SCRIPT_RUNNER.name, [*FILE_PARAMETERS], parameters)
        builtin = self._builtin_part(define(start, _PACKAGES_DESCRIPTION_FOR_APPROVALS))
        tool = define(f"{start} {end}", _PACKAGES_DESCRIPTION)
        return ToolBinding(tool, run, convert_arguments=convert_arguments, builtin=builtin)

    def _command_runner(self) -> ToolBinding:
        """Return `run_command`, which runs a shell command that can read the caller's skills."""

        async def run(invocation: Invocation) -> Result:
            command = invocation.arguments["command"]
            needs = partial(_command_needs, self.skills, invocation.view, command)
            return await _run(self._for_call(invocation), invocation, lambda: (["bash", "-c", command], needs()))

        timeout = self.sandbox.timeout
        start = "Run a bash command in a sandbox. Only files in the working folder are kept between calls. "
        network = "" if self.sandbox.network is True else f" {about_network(self.sandbox)}"
        approved = f"{start}Each skill's folder is readable, at the path that the skill gives.{network}"
        description = (
            f"{start}It is stopped after {timeout:g} s. Background processes are killed when it ends, so start a "
            f"server and its client in one command. It can read the folder of a skill that you have called.{network}"
        )
        parameters: JsonObject = {"command": {"type": "string"}}
        seconds = {"type": "number", "exclusiveMinimum": 0, "description": f"In seconds, up to {timeout:g}."}
        define = partial(self._definition, "run_command", ["command"])
        builtin = self._builtin_part(define(parameters, approved, _PACKAGES_DESCRIPTION_FOR_APPROVALS))
        tool = define(parameters | {"timeout": seconds}, description, _PACKAGES_DESCRIPTION)
        convert = partial(dependencies.convert_packages, self.sandbox)
        return ToolBinding(tool, run, convert_arguments=convert, builtin=builtin, yields_name=True)

    def _definition(self, name: str, required: list[str], parameters: JsonObject, text: str, packages: str) -> Tool:
        """`text` describes the tool, and `packages` its argument of that name."""
        about = packages if self.sandbox.install else "Leave empty: this sandbox does not install packages."
        parameters = parameters | {"packages": {**_STRINGS, "maxItems": MAX_PACKAGES, "description": about}}
        return builtin_tool(name, text, parameters, required, destructiveHint=True)

    def _builtin_part(self, approved_as: Tool) -> BuiltinPart:
        """Remembered answers hold a hash of `approved_as`, so a change to its words would invalidate them all."""
        explicit = frozenset({"packages"})
        is_open = self.sandbox.network is True
        return BuiltinPart(explicit_arguments=explicit, has_whole_network=is_open, approved_as=approved_as)

    def _for_call(self, invocation: Invocation) -> Sandbox:
        return self.setting.for_call(self.sandbox, invocation.context, invocation.view)

    async def _prepare_file_access(self, invocation: Invocation, text: str) -> tuple[Sandbox, Needs]:
        sandbox = self._for_call(invocation)
        return sandbox, await invocation.in_thread(_command_needs, self.skills, invocation.view, text)

    async def _run_and_load_skills(self, binding: ToolBinding, invocation: Invocation) -> Result:
        return _with_notes(await binding.run(invocation), await self.workspace.load_skills(invocation))


async def _run(sandbox: Sandbox, invocation: Invocation, prepare: Callable[[], _Command]) -> Result:
    """Run the command that `prepare` returns. That function may block."""
    (argv, needs), before = await invocation.in_thread(lambda: (prepare(), files.list_files(sandbox.workspace)))
    requested = invocation.arguments["packages"]
    needs.packages += requested
    needs.optional_packages = dependencies.kept_packages(sandbox, invocation.view, needs.packages)
    needs.on_installed = partial(dependencies.keep_packages, invocation.view, requested)
    if isinstance(sandbox.executor, BubblewrapExecutor):
        needs.launcher = ("/bin/sh", "-c", _REPORT_KILLED, "sh")
    steps = count(1)
    completed = await sandbox.run_with(
        argv,
        needs,
        timeout=min(sandbox.timeout, invocation.arguments.get("timeout", sandbox.timeout)),
        report=lambda message: invocation.progress(next(steps), None, message),
        caller_timed_out=lambda: invocation.timed_out,
    )
    after = await invocation.in_thread(files.list_files, sandbox.workspace)
    result = _with_files(completed.as_result(), after.changed_since(before), is_complete=after.is_complete)
    if result.error:
        await dependencies.add_hints(result.error, completed, sandbox, argv, needs, invocation)
    return result


def _script_command(skills: SkillLookup, sandbox: Sandbox, invocation: Invocation, location: Location) -> _Command:
    """Blocks, and raises ToolError."""
    access, script = location.access, location.file
    interpreter = interpreter_of(script)
    needs = _skill_files(skills, invocation.view, [access])
    needs.env = access.env
    needs.import_path.append(access.folder)
    if interpreter != ["python3"]:
        needs.add_node()
        needs.add_uv()
    # The model may have written a skill that commands can change, so its packages need approval, as `packages` do.
    is_writable = any(is_inside(access.root, path) or is_inside(path, access.root) for path in sandbox.writable)
    try:
        needs.packages = dependencies.for_script(access, script) if sandbox.install and not is_writable else []
    except dependencies.DeclarationError as error:
        raise ToolError("unavailable", f"The script was not run: {error.message}", developer_hint=error.hint) from None
    return [*command_for(script, interpreter), *invocation.arguments.get("args", ())], needs


def about_network(sandbox: Sandbox) -> str:
    """Return a sentence that says what commands can reach."""
    if isinstance(sandbox.network, tuple):
        hosts = shorten(", ".join(sandbox.network), 500)
        return f"The network reaches only {hosts}, through the proxy in $HTTPS_PROXY."
    return "The network is open." if sandbox.network else "There is no network, so pip and npm cannot install anything."


def _with_files(result: Result, changed: list[str], *, is_complete: bool) -> Result:
    result = replace_result(result, structured=result.structured | {"files": changed, "files_complete": is_complete})
    if not changed:
        return result
    names = join_first(changed, _MAX_NAMED_FILES, partial(shorten, length=200))
    if not is_complete:
        names += ". The workspace is large, so this list may be incomplete"
    return _with_notes(result, [f"Files created or changed: {names}"])


def _with_notes(result: Result, notes: list[str]) -> Result:
    if not notes:
        return result
    text = "\n".join(f"[{note}]" for note in notes)
    if error := result.error:
        error = ToolError(
            error.code, f"{error.message}\n{text}", error.details, error.hint, developer_hint=error.developer_hint
        )
    return replace_result(result, content=[*filter(None, raw_content(result)), text], error=error)


def _command_needs(skills: SkillLookup | None, view: ToolLookup, command: str) -> Needs:
    """Blocks."""
    needs = _skill_files(skills, view, _visible(skills, view, command)) if skills else Needs()
    needs.add_node()
    needs.add_uv()
    return needs


def _visible(skills: SkillLookup, view: ToolLookup, command: str) -> list[Access]:
    visible = [skill for skill in skills.in_use() if not skill.is_command and view.has(skill.identity)]
    if len(visible) > _MAX_READABLE_SKILLS:
        called = [skill for skill in visible if skill.identity in skills.last_called]
        called.sort(key=lambda skill: skills.last_called[skill.identity], reverse=True)
        visible = [skill for skill in visible if skill.folder in command] + called[:_MAX_READABLE_SKILLS]
    return [skills.access(skill) for skill in visible]


def _skill_files(skills: SkillLookup, view: ToolLookup, accesses: list[Access]) -> Needs:
    """Give a command these skills' files, and no more of them than `read_skill_file` would give its caller. Blocks."""
    needs = Needs(links={path: target for access in accesses for path, target in access.links.items()})
    is_denied = path_test(view.denied_paths) if view.denied_paths else None
    owners = {path: access for access in accesses for path in access.readable()}
    for path, access in owners.items():
        is_hidden = partial(_is_hidden, skills, view, access, is_denied)
        if not is_hidden(path):
            needs.readable.append(path)
            for hidden in _hidden_below(path, is_hidden):
                needs.hidden += [hidden, *_link_target(hidden, path)]
    return needs


def _link_target(hidden: str, top: str) -> list[str]:
    """A link has the contents of its target, so that is hidden too. A dotfile is hidden only for its name."""
    if os.path.basename(hidden).startswith(".") or not os.path.islink(hidden):
        return []
    real = os.path.realpath(hidden)
    return [real] if os.path.isfile(real) or is_inside(os.path.dirname(real), top) else []


def _hidden_below(top: str, is_hidden: Callable[[str], bool]) -> Iterator[str]:
    folders = [top]
    while folders:
        try:
            entries = list(os.scandir(folders.pop()))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        for entry in entries:
            if is_dotfile(entry.name) or is_hidden(entry.path):
                yield entry.path
            # Installed packages need their own dotfiles, such as .bin and .pnpm.
            elif entry.is_dir(follow_symlinks=False) and entry.name != "node_modules":
                folders.append(entry.path)


def _is_hidden(
    skills: SkillLookup, view: ToolLookup, access: Access, is_denied: Callable[[str], bool] | None, path: str
) -> bool:
    """Whether a deny rule names `path`, or it is a skill that the caller cannot see, or instructions to approve."""
    if is_denied and is_denied(path):
        return True
    if not path.startswith(access.folder + os.sep):
        return False
    as_found = access.found_at + path.removeprefix(access.folder)
    if nested := skills.at(as_found):
        return not view.has(nested.identity)
    owner = skills.at(os.path.dirname(as_found))
    return owner is not None and as_found == owner.path and not view.has(owner.identity, without_approval=True)
