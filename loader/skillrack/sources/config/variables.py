"""Expands variables in a server's entry. An unset one fails that server; it never becomes empty or stays as written."""

import io
import os
import re
import sys
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skillrack.model.context_values import CONTEXT_FIELDS, CONTEXT_VARIABLE
from skillrack.sources.config.document import read_text
from skillrack.sources.config.schema import invalid
from skillrack.support import limits
from skillrack.support.errors import Diagnostic, DiagnosticError
from skillrack.support.text import shorten

# Levels of defaults within defaults. It also ends a cycle between the defaults of VS Code's inputs.
MAX_VARIABLE_DEPTH = 20
# Text that variables may add to one entry. Operating systems limit a command line and its environment to about this.
MAX_EXPANDED_SIZE = 1 * limits.MIB

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_REFERENCE = re.compile(
    r"(?P<escape>\$\$\{)"
    # A shell's ${1} and ${@} name no variable of ours, and stay as they are.
    r"|(?P<open>\$\{)(?=[ #!]?[A-Za-z_]|[/{])"
    rf"|\{{env:(?P<env>{_NAME})\}}|\{{file:(?P<file>[^{{}}]++)\}}|(?<=Bearer )\$(?P<bearer>{_NAME})"
    rf"|\{{\{{(?P<librechat>[A-Z][A-Z0-9_]*+)\}}\}}|\$(?P<gemini>{_NAME})"
)
_EXPRESSION = re.compile(
    rf"(?:(?:input:|(?P<option>user_config\.))(?P<input>[^:]++)|(?P<env>env:)?(?P<name>{_NAME}|/))"
    r"(?:(?P<operator>:?[-=?+])(?P<word>.*))?",
    re.DOTALL,
)
_CONTINUE_EXPRESSION = re.compile(r"\{\s*+(?:secrets|inputs|env)\.([\w-]++)\s*+\}")
# Probably one name with a hyphen, as in ${api-key}, and not a variable with a default.
_HYPHENATED_NAME = re.compile(r"(?=\w*[a-z])\w++-[\w-]++|\w++-[A-Z][A-Z0-9_-]*+")
_BARE_VARIABLE = re.compile(rf"\$({_NAME})")
_BRACES = re.compile("[{}]")
_ESCAPE_HINT = "To pass ${ on as text, write $${."


def read_dotenv(path: Path, diagnostics: list[Diagnostic]) -> dict[str, str]:
    """Return the variables of a .env file that need not exist."""
    try:
        return _parse_env(_read(path), path, diagnostics) if path.is_file() else {}
    except DiagnosticError as error:
        diagnostics.append(error.diagnostic(str(path)))
        return {}


def _parse_env(text: str, path: Path, diagnostics: list[Diagnostic]) -> dict[str, str]:
    # `dotenv_values` would print a warning about a bad line, without the file's name.
    from dotenv.parser import parse_stream

    statements = list(parse_stream(io.StringIO(text)))
    if bad := next((each.original for each in statements if each.error), None):
        line = bad.line + bad.string.removesuffix(bad.string.lstrip()).count("\n")
        message, hint = "this line is not NAME=value, and is ignored.", "Check its quotes, or start it with #."
        diagnostics.append(Diagnostic("warning", "server_file_unreadable", str(path), message, hint, line))
    return {each.key: each.value for each in statements if each.key and each.value is not None}


def _expand_home(text: str) -> str:
    return os.path.expanduser("~") + text[1:] if text == "~" or text.startswith(("~/", "~\\")) else text


@dataclass(repr=False)
class Variables:
    """Expands the strings of one entry, and records what they used. Its methods raise DiagnosticError."""

    workspace: Path = Path()
    config_folder: Path = Path()
    dotenv: dict[str, str] = field(default_factory=dict)
    input_defaults: Mapping[str, str] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    """Variables that the environment cannot override."""
    dialect: str = ""
    """In "librechat", {{NAME}} is a variable too. In "gemini", $NAME is one anywhere, and stays if it is not set."""
    unexpanded: set[str] = field(default_factory=set)
    """The name in each $NAME that stayed as text because it is not set."""
    used: dict[str, str] = field(default_factory=dict)
    """The name and value of each variable that was expanded."""
    files: list[Path] = field(default_factory=list)
    """The files that were read."""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """Warnings about those files."""
    expanded_size: int = 0
    """The characters that variables and files have added."""

    def __post_init__(self) -> None:
        self._built_in = {
            "python": sys.executable,
            "userHome": os.path.expanduser("~"),
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "pathSeparator": os.sep,
            "/": os.sep,
            **self.constants,
        }
        # Claude Code and Gemini CLI set these for a plugin or an extension. The environment can override them.
        plugin_variables = {
            "CLAUDE_PLUGIN_ROOT": str(self.workspace),
            "extensionPath": str(self.config_folder),
            "workspacePath": os.getcwd(),
        }
        self.environment = ChainMap(self.constants, os.environ, self.dotenv, plugin_variables)

    def expand_env_value(self, text: str) -> str:
        """As `expand_path`, and a value that is only $NAME is a variable too. Elsewhere $NAME may be a shell's."""
        bare = _BARE_VARIABLE.fullmatch(text)
        return _expand_home(self._require(bare[1]) if bare else self.expand(text))

    def expand_path(self, text: str) -> str:
        """As `expand`, and a leading ~ is the home folder."""
        return _expand_home(self.expand(text))

    def expand(self, text: str, depth: int = 0, *, keep_context: bool = False) -> str:
        """Replace the variables in `text`. With `keep_context`, ${context:...} stays, to be filled in for each call."""
        if depth > MAX_VARIABLE_DEPTH:
            message = f"its variables are nested past the limit of {MAX_VARIABLE_DEPTH} levels."
            raise invalid(message, "Use fewer defaults within defaults.")
        parts = []
        position = 0
        while match := _REFERENCE.search(text, position):
            parts.append(text[position : match.start()])
            position = _expression_end(text, match.end()) if match["open"] else match.end()
            reference = text[match.start() : position]
            if not match["open"]:
                value = self._simple_reference(match)
            elif keep_context and CONTEXT_VARIABLE.fullmatch(reference):
                value = reference
            else:
                value = self._evaluate(reference[2:-1], depth + 1, keep_context=keep_context)
            # Counting at least one character also bounds the work for defaults that expand to nothing.
            self._count(len(value) + len(match[0]))
            parts.append(value)
        return "".join(parts) + text[position:]

    def read_env_file(self, path: str) -> dict[str, str]:
        """Return the variables of the .env file that an entry names."""
        self.files.append(self.workspace / self.expand_path(path))
        text = _read(self.files[-1])
        self._count(len(text))
        return _parse_env(text, self.files[-1], self.diagnostics)

    def _count(self, size: int) -> None:
        self.expanded_size += size
        if self.expanded_size > MAX_EXPANDED_SIZE:
            message = f"its variables expand past the limit of {limits.format_size(MAX_EXPANDED_SIZE)}."
            raise invalid(message, "Give the server the path of a file instead.")

    def _simple_reference(self, match: re.Match[str]) -> str:
        if match["escape"]:
            return "${"
        if match["file"]:
            path = self.config_folder / _expand_home(match["file"])
            self.files.append(path)
            # Such files usually hold a key, so the name says so to the maskers.
            content = self.used[f"secret {path.stem}"] = _read(path).strip()
            return content
        kind = str(match.lastgroup)
        if kind in ("librechat", "gemini") and kind != self.dialect:
            return match[0]
        if kind == "gemini" and match[kind] not in self.environment:
            self.unexpanded.add(match[kind])
            return match[0]
        return self._require(match[kind])

    def _evaluate(self, expression: str, depth: int, *, keep_context: bool) -> str:
        """Return the value of ${expression}, with the operators of a POSIX shell."""
        if continue_match := _CONTINUE_EXPRESSION.fullmatch(expression):
            return self._require(continue_match[1].replace("-", "_"))
        match = _EXPRESSION.fullmatch(expression)
        if not match:
            raise _unsupported(expression)
        name = match["name"] or re.sub(r"\W", "_", match["input"]).upper()
        if match["option"]:
            name = f"CLAUDE_PLUGIN_OPTION_{name}"
        is_built_in = name in self._built_in and not match["env"]
        value = self._built_in[name] if is_built_in else self.environment.get(name)
        if value is None and match["input"] in self.input_defaults:
            value = self.expand(self.input_defaults[match["input"]], depth, keep_context=keep_context)
        operator = match["operator"] or ""
        is_missing = value is None or (not value and operator.startswith(":"))
        if operator.endswith("+"):
            return "" if is_missing else self.expand(match["word"], depth, keep_context=keep_context)
        if is_missing and operator.endswith(("-", "=")):
            if _HYPHENATED_NAME.fullmatch(expression):
                message = f"${{{shorten(expression)}}} could be one name, or {name} with a default."
                hint = "Write a name with underscores, or a default after :- as in ${NAME:-default}."
                raise DiagnosticError("server_variable_unset", message, hint)
            value = self.expand(match["word"], depth, keep_context=keep_context)
        elif value is None or is_missing:
            raise unset(name, value, match["word"])
        elif not is_built_in:
            self.used[name] = value
        return value

    def _require(self, name: str) -> str:
        if name not in self.environment:
            raise unset(name)
        value = self.used[name] = self.environment[name]
        return value


def _expression_end(text: str, start: int) -> int:
    """Return the position after the brace that closes the expression which begins at `start`."""
    depth = 1
    for brace in _BRACES.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise invalid("a ${ has no closing brace.", f"Add the }}. {_ESCAPE_HINT}")


def unset(name: str, value: str | None = None, explanation: str | None = None) -> DiagnosticError:
    """Return the error for a variable that is not set, or is empty."""
    message = f"{name} is {'not set' if value is None else 'empty'}"
    if explanation:
        message += f": {shorten(explanation, 200).rstrip('.')}"
    return DiagnosticError("server_variable_unset", f"{message}.", "Export it, or put it in .env beside the config.")


def _unsupported(expression: str) -> DiagnosticError:
    hint = f"Use ${{NAME}} or ${{NAME:-default}}, and set NAME in the environment or in .env. {_ESCAPE_HINT}"
    if expression.startswith("context:"):
        hint = f'Only "user_headers" can use it, with {CONTEXT_FIELDS}.'
    # What follows the name in ${TOKEN:text} may be a secret that was meant as a default.
    shown = re.sub(r"^([A-Z][A-Z0-9_]*+:).+", r"\1...", expression, flags=re.DOTALL)
    return DiagnosticError("server_variable_unset", f"${{{shorten(shown)}}} cannot be expanded here.", hint)


def _read(path: Path) -> str:
    try:
        return read_text(path, MAX_EXPANDED_SIZE)
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}."
        raise DiagnosticError("server_file_unreadable", message, "Check the path.") from None
    except UnicodeDecodeError:
        raise DiagnosticError("server_file_unreadable", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
