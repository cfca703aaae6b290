"""A script's packages: those that a PEP 723 header, requirements.txt or package.json declares, and others.

The others are those that a call asks for, that a conversation keeps, and that a failed command lacks.

Only names and versions are read, and no installer is given these files. So an index that they name has no effect.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile
from pathlib import Path

from skillrack.backends.sandbox.execution import Completed
from skillrack.backends.sandbox.packages import MAX_PACKAGES, NPM_PREFIX, Package, parse_package
from skillrack.backends.sandbox.sandbox import Needs, Sandbox
from skillrack.core.conversation import MAX_KEPT_PACKAGES
from skillrack.core.scope import Scope
from skillrack.model.binding import Caller, Invocation, ToolArguments, ToolLookup
from skillrack.model.tool import SCRIPT_RUNNER
from skillrack.sources.scripts.files import run_in_sandbox
from skillrack.sources.skills.access import Access, resolve
from skillrack.sources.skills.interpreters import interpreter_of
from skillrack.support import limits
from skillrack.support.errors import ToolError, UserError, invalid_arguments
from skillrack.support.files import read_bounded
from skillrack.support.jsondata import JsonObject

MAX_REQUIREMENTS_FILES = 20

_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)")
# Other options choose an index or a way to build, and are ignored.
_IGNORED_OPTION = re.compile(r"-(?!e|-editable)")

HOST_HINT = 'List packages in the sandbox\'s "packages", or turn on its "install".'
# Well-known packages whose module has another name.
_PYTHON_PACKAGES = {
    "PIL": "pillow",
    "Bio": "biopython",
    "Crypto": "pycryptodome",
    "OpenSSL": "pyopenssl",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "frontmatter": "python-frontmatter",
    "git": "gitpython",
    "jwt": "pyjwt",
    "magic": "python-magic",
    "pdfminer": "pdfminer-six",
    "pptx": "python-pptx",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_PYTHON_ERROR = re.compile(r"No module named '?([A-Za-z]\w{0,99})")
_UV_ERROR = re.compile(r"because the network was disabled|Network connectivity is disabled|uv: command not found")
_TRACEBACK_FILE = re.compile(r'^  File "(/[^"\n]+)", line \d+, in <module>', re.MULTILINE)
_NODE_SCRIPT = re.compile(r"(?:Require stack:\n- | imported from )(/.+)")
_NODE_ERROR = re.compile(r"Cannot find (?:module|package) '((?:@[\w.-]{1,100}/)?\w[\w.-]{0,100})[/']")


class DeclarationError(UserError, ValueError):
    """A declaration that cannot be read or installed. `path` is its file."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(
            f"in {os.path.basename(path)}, {problem.rstrip('.')}.", "The skill's author must fix that file."
        )
        self.path = path


def for_script(access: Access, script: str) -> list[Package]:
    """Return what `script` declares, and the files in its folder and above it in the skill. Blocks.

    A Python script gets only Python's packages, a JavaScript one only npm's, and any other both.

    Raises:
        DeclarationError: A file does not parse, or requires something other than a name with versions.
    """
    interpreter = " ".join(interpreter_of(script))
    top = access.folder if Path(script).is_relative_to(access.folder) else access.root
    folders = [str(folder) for folder in reversed(Path(script).parents) if folder.is_relative_to(top)]
    packages = _parse(script, ["npm:tsx"] if interpreter == "tsx" else [])
    for folder in folders:
        if interpreter not in ("node", "tsx"):
            packages += _requirements(access, os.path.join(folder, "requirements.txt"), set())
        if interpreter != "python3" and (path := _existing(access, os.path.join(folder, "package.json"))):
            packages += _parse(path, _npm_dependencies(path))
    if interpreter == "python3":
        packages += _parse(script, _header_dependencies(script))
    return packages


def read_text(path: str) -> str:
    """Return a script's or a declaration's text. Raises DeclarationError."""
    try:
        return read_bounded(path, limits.BUNDLED_FILE_BYTES)[0].decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise DeclarationError(path, f"nothing can be read: {error.strerror}") from None


def _existing(access: Access, path: str) -> str | None:
    file = resolve(access.root, path) if os.path.isfile(path) else None
    return file if file and not access.excludes(file) else None


def _parse(path: str, requirements: list[str]) -> list[Package]:
    if len(requirements) > MAX_PACKAGES:
        raise DeclarationError(path, f"there are more than the limit of {MAX_PACKAGES} packages")
    try:
        return list(filter(None, map(parse_package, requirements)))
    except ValueError as error:
        raise DeclarationError(path, str(error)) from None


def _requirements(access: Access, path: str, seen: set[str]) -> Iterator[Package]:
    file = _existing(access, path)
    if file is None or file in seen:
        return
    seen.add(file)
    if len(seen) > MAX_REQUIREMENTS_FILES:
        raise DeclarationError(file, f"the included files pass the limit of {MAX_REQUIREMENTS_FILES}")
    requirements = []
    for raw_line in re.sub(r"\\\r?\n", " ", read_text(file)).splitlines():
        line = re.split(r"(?:^|\s)#|\s--hash", raw_line, maxsplit=1)[0].strip()
        if include := _INCLUDE.fullmatch(line):
            included = os.path.join(os.path.dirname(file), include[1])
            if _existing(access, included) is None:
                raise DeclarationError(file, "-r names something that is not a file of the skill")
            yield from _requirements(access, included, seen)
        elif line and not _IGNORED_OPTION.match(line):
            requirements.append(line)
    yield from _parse(file, requirements)


def _npm_dependencies(path: str) -> list[str]:
    text = read_text(path)
    try:
        return [
            f"{NPM_PREFIX}{name}@{range_ or '*'}" for name, range_ in json.loads(text).get("dependencies", {}).items()
        ]
    except (ValueError, AttributeError, RecursionError):
        raise DeclarationError(path, 'the text is not a JSON object with an object of "dependencies"') from None


def _header_dependencies(script: str) -> list[str]:
    lines = [line.rstrip() for line in read_text(script).splitlines()]
    comments = takewhile(lambda line: line.startswith("#"), dropwhile(lambda line: line != "# /// script", lines))
    block = [line[1:].removeprefix(" ") for line in comments]
    # PEP 723 says to ignore a block that is not closed.
    if "///" not in block:
        return []
    try:
        dependencies = tomllib.loads("\n".join(block[1 : block.index("///")])).get("dependencies", [])
    except (ValueError, RecursionError) as error:
        raise DeclarationError(script, f"the PEP 723 header is not valid TOML: {error}") from None
    if not isinstance(dependencies, list) or not all(isinstance(each, str) for each in dependencies):
        raise DeclarationError(script, 'the PEP 723 header\'s "dependencies" is not a list of strings')
    return dependencies


def python_package(module: str) -> str:
    """The likely name of the package that has the top-level `module`."""
    return _PYTHON_PACKAGES.get(module, module.lower().replace("_", "-"))


async def convert_packages(sandbox: Sandbox, arguments: JsonObject, caller: Caller) -> ToolArguments:
    """Leave in `packages` those that the caller lacks. This runs first, so nobody is asked about a call that fails."""
    try:
        packages = list(filter(None, map(parse_package, arguments.get("packages", ()))))
    except ValueError as error:
        raise invalid_arguments([("packages", str(error))]) from None
    present = [*filter(None, map(parse_package, sandbox.packages)), *kept_packages(sandbox, caller.view, ())]
    # A name without versions is satisfied by any version.
    satisfying = {each._replace(constraint=any_version): each for each in present for any_version in ("", "*")}
    packages = [satisfying.get(each, each) for each in packages]
    converted = ToolArguments(arguments, {**arguments, "packages": packages})
    if set(packages) <= set(present):
        converted.already_approved = frozenset({"packages"})
    elif not sandbox.install:
        message = "The call was not run: this sandbox does not install the packages that a call asks for."
        raise ToolError("denied", message, developer_hint=HOST_HINT)
    return converted


def kept_packages(sandbox: Sandbox, view: ToolLookup, others: Sequence[Package]) -> list[Package]:
    """Return the packages of the conversation's earlier calls, except for those that `others` name again."""
    conversation = view.conversation if isinstance(view, Scope) and sandbox.install else None
    return _except_named(conversation.packages, others) if conversation else []


def keep_packages(view: ToolLookup, packages: Sequence[Package]) -> None:
    """Give these packages, which were approved and could be installed, to the conversation's later commands."""
    if packages and isinstance(view, Scope) and (conversation := view.conversation):
        with conversation.lock:
            kept = [*_except_named(conversation.packages, packages), *packages]
            conversation.packages = tuple(map(str, kept[-MAX_KEPT_PACKAGES:]))


def _except_named(texts: Sequence[str], others: Sequence[Package]) -> list[Package]:
    names = {(each.ecosystem, each.name) for each in others}
    return [each for each in map(parse_package, texts) if each and (each.ecosystem, each.name) not in names]


async def add_hints(
    error: ToolError, completed: Completed, sandbox: Sandbox, argv: Sequence[str], needs: Needs, call: Invocation
) -> None:
    """Say in `error` how to add the modules whose absence made a command fail, if that is why it failed."""
    output = f"{completed.stderr}\n{completed.stdout}"
    if _UV_ERROR.search(output):
        runner = call.view.name_of(SCRIPT_RUNNER)
        instead = f"{runner} for a skill's script, and otherwise python3" if runner else "python3"
        error.hint = f"uv cannot install here. Use {instead}."
        return
    if match := _PYTHON_ERROR.search(output):
        scripts = [path for path in _TRACEBACK_FILE.findall(output) if "/site-packages/" not in path][:1]
        request = {"function": "missing_in_python", "scripts": scripts, "command": argv[-1]}
    elif match := _NODE_ERROR.search(output):
        request = {"function": "missing_in_node", "scripts": _NODE_SCRIPT.findall(output)[:1]}
    else:
        return
    modules = [match[1]]
    # The command's output names the scripts, so only a job may read them.
    with suppress(ToolError):
        found = await run_in_sandbox(sandbox, needs, "imports.py", request, "-P")
        modules += found.stdout.split()[:MAX_KEPT_PACKAGES]
    modules = list(dict.fromkeys(modules))
    packages = [python_package(each) if match.re is _PYTHON_ERROR else NPM_PREFIX + each for each in modules]
    names = ", ".join(modules)
    missing = f"The modules {names} are missing" if modules[1:] else f"The module {names} is missing"
    it = "them" if modules[1:] else "it"
    if sandbox.install:
        listed = json.dumps(list(dict.fromkeys([*map(str, call.arguments["packages"]), *packages])))
        error.hint = f"{missing}. Add what has {it}, probably with packages={listed}."
    else:
        error.hint = f"{missing}, and cannot be installed here. Do without {it}, or tell the user."
        error.developer_hint = f"What has {names} is probably {', '.join(map(json.dumps, packages))}. {HOST_HINT}"
