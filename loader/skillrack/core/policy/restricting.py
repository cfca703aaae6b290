"""Rules of `deny` and `ask` that have conditions. They err towards matching.

A rule matches if, for each of its conditions, the glob matches some spelling of some value that the tool may read.
"""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from skillrack.core.policy import globs, paths, urls
from skillrack.core.schema.deadline import CheckTime
from skillrack.core.schema.traversal import subschemas
from skillrack.model.call import PathContext
from skillrack.model.rules import ANY_FIELD, Condition, Rule, escape_glob, is_path_field
from skillrack.support import jsondata, system
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import replace_surrogates

Defaults = Mapping[str, list[Any]]
"""A schema's default values, by the case-folded name of their field at any depth."""

_ROOT = re.compile(r"(?:[a-z]:)?/|~[^/]*/")
_FILE_URL = re.compile(r"file:(?://[^/]*)?")
_LEADING_PARENTS = re.compile(r"(?:~[^/]*/)?(?:\.\./)*")
_STARTS_LIKE_JSON = re.compile(r'\s*[\[{"0-9-]')
# This prefix starts every spelling that is not an absolute path.
_RELATIVE = "\x01/"


class UntestableError(Exception):
    """A value is too long or too deep to be tested, and so matches every condition."""


def schema_defaults(schema: JsonObject) -> Defaults:
    """Return the defaults that `schema` declares."""
    defaults: dict[str, list[Any]] = {}
    for subschema in subschemas(schema):
        properties = subschema.get("properties")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            if isinstance(field, dict) and "default" in field:
                defaults.setdefault(name.casefold(), []).append(field["default"])
    return defaults


@dataclasses.dataclass
class RestrictedValues:
    """The values of one call, as restricting rules read them."""

    spellings: Sequence[JsonObject]
    """The call's arguments, in each form that they take on their way to the tool."""
    defaults: Defaults
    context: PathContext
    check_time: CheckTime
    _texts: dict[tuple[str, bool, bool], set[str]] = dataclasses.field(default_factory=dict)

    def first_match(self, rules: Iterable[Rule]) -> Rule | None:
        """Return the first of `rules` whose conditions all hold."""
        return next((rule for rule in rules if all(map(self._meets, rule.conditions))), None)

    def _meets(self, condition: Condition) -> bool:
        self.check_time()
        key = condition.field, condition.is_url, condition.value.startswith(("[", "{"))
        try:
            if key not in self._texts:
                self._texts[key] = set(map(_mark_relative, self._texts_of(*key)))
        except UntestableError:
            return True
        texts = self._texts[key]
        return bool(texts) and any(map(_compile(*self._globs(condition)), texts))

    def _globs(self, condition: Condition) -> Iterator[str]:
        """Yield the glob as it is written, and as it reads with its home folder and its links resolved."""
        yield condition.value
        if condition.is_url:
            yield urls.canonical_glob(condition.value, lenient=True)
            return
        glob = system.with_slashes(paths.expand_home(condition.value))
        yield glob
        fixed = paths.fixed_part(glob)
        for real in paths.resolve(fixed, self.context) if PurePath(fixed).root else ():
            yield f"{escape_glob(real)}/{glob[len(fixed) :]}"

    def _texts_of(self, field: str, as_url: bool, with_containers: bool) -> Iterator[str]:
        found = self._find(list(self.spellings), tuple(field.split(".")))
        seen = set()
        for name, value in self._walk(found, field):
            if isinstance(value, str):
                if (name, value) in seen:
                    continue
                seen.add((name, value))
                if as_url and urls.has_overlong_authority(value):
                    raise UntestableError
                for text in {value, *(urls.possible_spellings(value) if as_url else self._resolved(name, value))}:
                    yield from _spellings(text)
            elif with_containers or not isinstance(value, dict | list):
                yield globs.json_text(value).casefold()

    def _find(self, value: Any, path: tuple[str, ...]) -> list[Any]:
        """Return every value that a lenient tool may find at `path`: in any letter case, in lists, or as a default."""
        self.check_time()
        if not path:
            return [value]
        if isinstance(value, list):
            return [found for item in value for found in self._find(item, path)] or self._find({}, path)
        if path[0] == ANY_FIELD:
            given = {name.casefold() for name, each in self._walk([value], "") if each is not None}
            return [value, *(each for name in self.defaults.keys() - given for each in self.defaults[name])]
        if isinstance(value, str) and (decoded := decode(value)):
            return self._find(decoded, path)
        name = path[0].casefold()
        children = []
        for key, child in value.items() if isinstance(value, dict) else ():
            first, dot, rest = key.partition(".")
            if first.casefold() == name:
                # Some servers read the key "options.force" as a path.
                children.append({rest: child} if dot else child)
        # A tool that reads names exactly takes its default for a field in another letter case, and many do for null.
        if not isinstance(value, dict) or value.get(path[0]) is None:
            children += self.defaults.get(name) or ([{}] if len(path) > 1 and not children else [])
        return [found for child in children for found in self._find(child, path[1:])]

    def _walk(self, values: list[Any], field: str) -> Iterator[tuple[str, Any]]:
        """Yield each value and key at any depth, also inside JSON text, after the name of its field."""
        waiting = [(field, value) for value in values]
        while waiting:
            self.check_time()
            name, value = waiting.pop()
            yield name, value
            if isinstance(value, dict):
                waiting += [*value.items(), *(("", key) for key in value)]
            elif isinstance(value, list):
                waiting += [(name, item) for item in value]
            elif isinstance(value, str):
                waiting += [(name, decoded) for decoded in decode(value)]

    def _resolved(self, field: str, text: str) -> set[str]:
        """Return the other paths under which the system knows the file that `text` may name."""
        path = system.with_slashes(_as_path(text))
        if system.is_opaque(path):
            raise UntestableError
        plain = system.plain_spelling(path)
        return {plain}.union(*(self._real_paths(field, each) for each in {path, plain}))

    def _real_paths(self, field: str, path: str) -> set[str]:
        """Return the real paths of `path`, if its field holds paths or it leads through a link."""
        if is_path_field(field):
            if len(path) > paths.MAX_PATH_LENGTH and "/../" in path:
                raise UntestableError
            return paths.resolve(path, self.context) if path else set()
        if not path or "\n" in paths.normalize(path) or not paths.may_lead_through_link(path, self.context):
            return set()
        real = paths.resolve(path, self.context)
        if not real or PurePath(path).anchor:
            return real
        # Any word is a relative path, and a rule on the working folder must not match every word.
        return real - {os.path.normpath(paths.absolute(path, self.context.working_folder or ""))}


def path_test(written: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether any of these globs of restricting rules matches an absolute path."""
    matches = _compile(*map(paths.expand_home, written))
    return lambda path: matches(replace_surrogates(paths.fold(path)))


def decode(text: str) -> list[Any]:
    """Return a list with the value of JSON text, which some servers decode. For other text the list is empty."""
    if len(text) > globs.MAX_VALUE_LENGTH:
        raise UntestableError
    try:
        decoded = [_DECODER.decode(text)] if _STARTS_LIKE_JSON.match(text) else []
    except json.JSONDecodeError:
        return []
    except RecursionError:
        raise UntestableError from None
    if jsondata.too_deep(decoded, 1):
        raise UntestableError
    return decoded


def _keep_duplicates(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Parsers disagree on which value of a repeated key counts, so such a key gets a list of all its values."""
    values: dict[str, list[Any]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return {key: each[0] if len(each) == 1 else each for key, each in values.items()}


# Python refuses to convert a number of thousands of digits. As a float it equals no number in a rule.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_keep_duplicates, parse_int=lambda digits: int(digits) if len(digits) < 500 else math.inf
)


def _as_path(text: str) -> str:
    """Return `text` without what tools take off a path: spaces, quotes, and the parts of a `file:` URL."""
    path = text.partition("\0")[0].strip().strip("\"'")
    if url := _FILE_URL.match(path.lower()):
        return unquote(re.split("[?#]", path[url.end() :], maxsplit=1)[0])
    return path


def _spellings(text: str) -> Iterator[str]:
    """Yield every path that a tool may take `text` for."""
    for spelling in {paths.fold(each) for each in {text, unquote(text)}}:
        slashed = spelling.replace("\\", "/")
        for path in {slashed.strip(), _as_path(slashed)}:
            normalized = paths.normalize(path)
            # Without its leading "../" or "~/", a relative path can be compared with the end of an absolute glob.
            yield from (spelling, path, normalized, _LEADING_PARENTS.sub("", normalized, count=1))


def _mark_relative(text: str) -> str:
    return replace_surrogates(text if text[:1] == "/" else _RELATIVE + text)


@lru_cache(maxsize=10_000)
def _compile(*written: str) -> Callable[[str], bool]:
    found: set[str] = set()
    for glob in {paths.fold(each) for text in written for each in (text, globs.json_form(text) or text)}:
        path = paths.normalize(glob.replace("\\", "/")) if glob else glob
        for each in (glob, path, _LEADING_PARENTS.sub("", path, count=1)):
            # A relative glob matches the end of any path.
            found.add(each if each.startswith("/") else f"**/{each}")
        found.update(_RELATIVE + end for end in _ends(path))
    return globs.compile_globs(found, star="[^/]*", double_star=r"[\s\S]*", contents=r"(?:/[\s\S]*)?")


def _ends(glob: str) -> list[str]:
    """Return what an absolute glob looks like from each folder along it, since a relative path may start in any."""
    root = _ROOT.match(glob)
    segments = glob[root.end() :].split("/") if root else []
    ends = ("/".join(segments[start:]) for start in range(len(segments)))
    # An end of wildcards alone would match every word.
    return [end for end in ends if end.strip("*/")]
