"""`--module`: the @tool functions of a Python file or module."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from skillrack.cli import output
from skillrack.cli.logs import near_path
from skillrack.cli.status import Misuse
from skillrack.sources.functions.decorator import declaration, tool_name

Function = Callable[..., Any]


def tools(targets: Iterable[str]) -> list[Function]:
    found: dict[str, Function] = {}
    for target in dict.fromkeys(targets):
        functions = [value for value in vars(_imported(target)).values() if declaration(value)]
        if not functions:
            raise Misuse(f"--module {target}: it has no @tool function.", "Decorate one with @skillrack.tool.")
        for function in functions:
            name = tool_name(function)
            if found.setdefault(name, function) is not function:
                raise Misuse(f'--module {target}: two tools are named "{name}".', "Rename one with @tool(name=...).")
    return list(found.values())


def _imported(target: str) -> ModuleType:
    is_file = target.endswith(".py") or os.sep in target
    path = Path(os.path.expanduser(target)).resolve()
    if is_file and not path.is_file():
        raise Misuse(f"--module {target}: there is no such file.", "Name a Python file, or a module such as app.tools.")
    # As under `python FILE` or `python -m MODULE`, but last, so that a file there cannot replace one of our imports.
    sys.path.append(str(path.parent) if is_file else os.getcwd())
    output.reserve_stdout()
    try:
        return _from_file(path) if is_file else importlib.import_module(target)
    except (Exception, SystemExit) as error:
        raise Misuse(f"--module {target}: {_fault(error)}", "Mend it, so that Python can import it.") from None


def _from_file(path: Path) -> ModuleType:
    from importlib.machinery import SourceFileLoader

    known = sys.modules.get(path.stem)
    if known and getattr(known, "__file__", None) == str(path):
        return known
    # Under its own name if that is free, so that a neighbour which imports it gets the same module.
    rival = None if known or "." in path.stem else importlib.util.find_spec(path.stem)
    name = path.stem if rival and rival.origin == str(path) else f"_skillrack_module_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _fault(error: BaseException) -> str:
    """The exception, and the line of the user's own code that it came from."""
    if isinstance(error, SyntaxError):
        return f"{near_path(error.filename or '')}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    frames = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))]
    place = f"{near_path(frames[-1].filename)}:{frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}"
