"""Finds the modules that a skill's scripts import although nothing declares a package for them."""

import ast
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from skillrack.backends.sandbox.packages import Package, parse_package
from skillrack.cli import lookup
from skillrack.cli.doctor import quote_names
from skillrack.sources.scripts import dependencies, imports
from skillrack.sources.scripts.dependencies import python_package
from skillrack.sources.skills.access import Access
from skillrack.sources.skills.interpreters import INTERPRETERS
from skillrack.support.errors import Diagnostic
from skillrack.view import View


def check(view: View, sandbox_packages: Sequence[str]) -> Iterator[Diagnostic]:
    """Check the scripts of every skill in use. Each of them also has `sandbox_packages`."""
    if source := lookup.skill_source(view):
        packages = list(filter(None, map(parse_package, sandbox_packages)))
        for skill in source.in_use():
            if files := [os.path.realpath(os.path.join(skill.folder, path)) for path in source.files(skill)]:
                yield from _check_skill(source.access(skill), files, packages)


def _check_skill(access: Access, files: Sequence[str], sandbox_packages: Collection[Package]) -> Iterator[Diagnostic]:
    own_modules = {part.partition(".")[0] for file in files for part in Path(os.path.relpath(file, access.root)).parts}
    # A plugin's scripts often import its shared modules.
    own_modules |= {path.stem for path in Path(access.root).glob("*")}
    scripts = {
        file: interpreter
        for file in files
        if (interpreter := INTERPRETERS.get(Path(file).suffix)) in ("python3", "node") and "/node_modules/" not in file
    }
    # A module that other scripts import has their packages, so each declaration counts for all scripts of the skill.
    declared = set(sandbox_packages)
    errors = {}
    for script in scripts:
        try:
            declared.update(dependencies.for_script(access, script))
        except dependencies.DeclarationError as error:
            errors[error.path] = str(error)
    for path, message in errors.items():
        yield Diagnostic("error", "skill_bad_dependency", path, message, "List only package names and versions.")
    if errors:
        return
    missing: dict[str, tuple[str, int]] = {}
    for script, interpreter in scripts.items():
        find_missing = _missing_in_python if interpreter == "python3" else _missing_in_javascript
        with suppress(dependencies.DeclarationError, SyntaxError, ValueError, RecursionError, MemoryError):
            for module, line in find_missing(dependencies.read_text(script), declared):
                if module not in own_modules:
                    missing.setdefault(module, (script, line))
    if missing:
        script, line = next(iter(missing.values()))
        message = f"the skill's scripts import {quote_names(sorted(missing))}, which nothing declares."
        hint = "List their packages in a PEP 723 header, a requirements.txt or a package.json."
        yield Diagnostic("warning", "skill_undeclared_import", script, message, hint, line)


def _missing_in_python(source: str, declared: Collection[Package]) -> Iterator[tuple[str, int]]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    # A package's modules are not known until it is installed, so `google-genai` is taken to have `google`.
    names = {package.name for package in declared if package.ecosystem == "python"}
    names |= {word for name in names for word in (*name.split("-"), name.removeprefix("py"))}
    for module, line in imports.python_imports(tree):
        if names.isdisjoint((python_package(module), module.lower().replace("_", "-"))):
            yield module, line


def _missing_in_javascript(source: str, declared: Collection[Package]) -> Iterator[tuple[str, int]]:
    names = {package.name for package in declared if package.ecosystem == "npm"}
    return ((name, line) for name, line in imports.node_imports(source) if name not in names)
