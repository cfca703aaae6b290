"""Finds what a script imports, for `skillrack doctor` and for the hint of a command that lacks a module.

For that hint this file runs inside the sandbox: it reads one request from stdin, and prints the missing modules.
It is given to Python as text, and so imports only the standard library.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_NODE_IMPORT = re.compile(
    r"""^(?![ \t]*+(?://|\*)).{0,200}?(?:\brequire\(|\bfrom |^import )["']((?:@[\w.-]+/)?\w[\w.-]*)[/"']"""
)
_NODE_MODULES = frozenset(
    """assert async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns domain
    events fs http http2 https inspector module net os path perf_hooks process punycode querystring readline repl stream
    string_decoder timers tls trace_events tty url util v8 vm wasi worker_threads zlib""".split()  # noqa: SIM905
)


def python_imports(node: ast.AST, *, skip_try: bool = False) -> Iterator[tuple[str, int]]:
    """Yield each module outside the standard library that Python code imports, with the line's number."""
    if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [str(node.module)]
        modules = (name.partition(".")[0] for name in names)
        yield from ((module, node.lineno) for module in modules if module not in sys.stdlib_module_names)
    elif not isinstance(node, ast.expr) and not (skip_try and isinstance(node, ast.Try)):
        for child in ast.iter_child_nodes(node):
            yield from python_imports(child, skip_try=skip_try)


def node_imports(source: str) -> Iterator[tuple[str, int]]:
    """Yield each package that JavaScript code imports, with the line's number."""
    for number, line in enumerate(source.splitlines(), 1):
        if (match := _NODE_IMPORT.match(line)) and match[1] not in _NODE_MODULES:
            yield match[1], number


def missing_in_python(scripts: list[str], command: str) -> list[str]:
    """Return the modules that cannot be found, of those that a command, its scripts and the modules beside them import.

    A script's import inside `try` is taken to be optional.
    """
    # Code that is given to Python on the command line has no file.
    statements = re.findall(r"""(?:^|[;"']) *(import [\w., ]+|from [\w.]+ import \w)""", command, re.MULTILINE)
    folders = [os.getcwd(), *map(os.path.dirname, scripts)]
    missing = []
    waiting = [*statements, *scripts]
    for source in waiting:
        with suppress(OSError, SyntaxError, ValueError):
            code = source if source in statements else Path(source).read_bytes()
            for module, _ in python_imports(ast.parse(code), skip_try=True):
                if own := PathFinder.find_spec(module, folders):
                    waiting += [own.origin] if own.origin and own.origin not in waiting else []
                elif not find_spec(module):
                    missing.append(module)
    return missing


def missing_in_node(scripts: list[str]) -> list[str]:
    """Return the packages that cannot be found, of those that the scripts import."""
    return [
        name
        for script in map(Path, scripts)
        for name, _ in node_imports(script.read_text(encoding="utf-8"))
        if not any((folder / "node_modules" / name).exists() for folder in script.parents)
    ]


if __name__ == "__main__":
    request = ast.literal_eval(sys.stdin.read())
    sys.stdout.write(" ".join(globals()[request.pop("function")](**request)))
