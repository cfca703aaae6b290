"""Finds the plugins at one path: a plugin, a folder of plugins, or a marketplace."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from skillrack.sources.config.dialects import path_in
from skillrack.sources.config.document import Document, TransientReadError, lookup
from skillrack.sources.config.lockfile import installed_folder, read_lock
from skillrack.sources.folders import LOCK_NAME, LockedPlugins
from skillrack.sources.plugins.package import (
    COMPONENTS,
    MANIFESTS,
    MARKETPLACE_FILES,
    Package,
    read_document,
    read_package,
    source_paths,
)
from skillrack.sources.skills.folder import is_ignored_folder
from skillrack.support import limits
from skillrack.support.errors import ConfigError, Diagnostic
from skillrack.support.text import shorten
from skillrack.support.watcher import stamps

# The largest public marketplaces have a few hundred. Each is read again when any of them changes.
MAX_PLUGINS = 2_000
MAX_LISTED = 20_000
# Many plugins can share one file, so the size of the repository does not bound what is parsed.
MAX_SCAN_BYTES = 32 * limits.MIB

_Key = tuple[str, str]
"""A plugin's folder, and its name in a marketplace."""


@dataclass
class Discovery:
    """The result of one scan of a path."""

    packages: dict[_Key, Package] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    seen: dict[str, stamps.Stamp] = field(default_factory=dict)
    """The stamp of each path that the outcome depends on."""
    must_retry: bool = False
    """A read has failed for a reason that may pass."""
    parsed_bytes: int = 0

    def is_stale(self) -> bool:
        """Whether another scan might find something else."""
        return self.must_retry or any(stamps.current(path) != stamp for path, stamp in self.seen.items())

    def exists(self, *parts: str) -> bool:
        """Whether the path exists. It is added to `seen`."""
        path = os.path.join(*parts)
        self.seen.setdefault(path, stamps.to_keep(stamps.current(path)))
        return os.path.lexists(path)

    def count_parsed(self, paths: Iterable[str]) -> None:
        """Count files that are about to be parsed. Raises ConfigError past the limit."""
        for path in filter(self.exists, paths):
            # A broken symlink exists, but has no stamp.
            if stamp := stamps.current(path):
                _inode, size, *_ = stamp
                self.parsed_bytes += size
            if self.parsed_bytes > MAX_SCAN_BYTES:
                message = f"the plugins' configs are past the limit of {limits.format_size(MAX_SCAN_BYTES)} in all."
                raise ConfigError(message, "Give the plugins that you use.", path)

    def report(self, error: ConfigError, outcome: str) -> None:
        """Add the diagnostic for `error`, followed by a sentence on its `outcome`."""
        self.must_retry = self.must_retry or isinstance(error, TransientReadError)
        message = f"{error.message} {outcome}"
        self.diagnostics.append(Diagnostic("error", "plugin_invalid", error.source, message, error.hint, error.line))


def discover(path: str, previous: Discovery | None = None) -> Discovery:
    """Read the plugins at the absolute `path`. One that has broken keeps its version in `previous`. Blocks."""
    found = Discovery()
    last_good = previous.packages if previous else {}
    try:
        candidates = list(islice(_candidates(path, found), MAX_PLUGINS + 1))
    except ConfigError as error:
        found.report(error, "Its plugins stay as they were." if last_good else "No plugin is loaded from it.")
        found.packages = last_good
        return found
    if len(candidates) > MAX_PLUGINS:
        message = f"it has more than the limit of {MAX_PLUGINS:,} plugins, and the rest are not loaded."
        found.diagnostics.append(Diagnostic("error", "plugin_invalid", path, message, "Give the ones that you use."))
    for folder, listing in candidates[:MAX_PLUGINS]:
        key = folder, str(listing.data.get("name")) if listing else ""
        for name in (*MANIFESTS, *COMPONENTS):
            found.exists(folder, name)
        try:
            found.count_parsed(os.path.join(folder, name) for name in MANIFESTS)
            package = found.packages[key] = read_package(folder, listing)
        except ConfigError as error:
            outcome = "Its last good version stays in use." if key in last_good else "The plugin is not loaded."
            found.report(error, outcome)
            if key in last_good:
                found.packages[key] = last_good[key]
        else:
            found.diagnostics += package.diagnostics
            for component in (*package.plugin.skill_paths, *package.plugin.command_paths):
                found.exists(component)
    return found


def _candidates(path: str, found: Discovery) -> Iterator[tuple[str, Document | None]]:
    """Yield the folder of each plugin, with its entry in a marketplace."""

    def has_any(folder: str, names: tuple[str, ...]) -> bool:
        return any(found.exists(folder, name) for name in names)

    if isinstance(path, LockedPlugins):
        lock = Path(path).with_name(LOCK_NAME)
        names = read_lock(lock).installed["plugins"] if found.exists(str(lock)) else ()
        for name in names:
            yield from _candidates(str(installed_folder(lock, "plugins", name)), found)
    elif not found.exists(path) or not os.path.isdir(path):
        hint = "Check the path. If skillrack.lock lists the plugin, run `skillrack sync`."
        found.diagnostics.append(Diagnostic("warning", "plugin_missing", path, "there is no such folder.", hint))
    elif has_any(path, MANIFESTS):
        yield path, None
    elif marketplace := next(
        (read_document(path, name) for name in MARKETPLACE_FILES if found.exists(path, name)), None
    ):
        yield from _listed(path, marketplace, found)
    else:
        children = _subfolders(path)
        # A subfolder with a manifest is a plugin, even if its name is "skills" or "commands".
        is_plugin = has_any(path, COMPONENTS) and not any(has_any(child, MANIFESTS) for child in children)
        folders = [path] if is_plugin else [child for child in children if has_any(child, (*MANIFESTS, *COMPONENTS))]
        yield from ((folder, None) for folder in folders)
        if children and not folders:
            hint = "A plugin has plugin.json or .claude-plugin/plugin.json. Give a folder of skills as skills."
            found.diagnostics.append(Diagnostic("warning", "plugin_missing", path, "it has no plugin.", hint))


def _subfolders(path: str) -> list[str]:
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise TransientReadError(error, path) from None
    paths = (os.path.join(path, name) for name in names if name[0] != "." and not is_ignored_folder(name))
    return list(filter(os.path.isdir, paths))


def _listed(root: str, marketplace: Document, found: Discovery) -> Iterator[tuple[str, Document]]:
    entries = marketplace.data.get("plugins")
    if not isinstance(entries, list):
        hint = 'Write "plugins": [{"name": ..., "source": ...}].'
        raise marketplace.error('"plugins" is not a list.', hint)
    if len(entries) > MAX_LISTED:
        message = f"it lists more than the limit of {MAX_LISTED:,} plugins."
        raise marketplace.error(message, "Give the ones that you use.")
    remote = []
    for entry in entries:
        name = shorten(str(lookup(entry, "name")))
        source = lookup(entry, "source")
        options = source_paths(marketplace.data, source)
        if isinstance(source, Mapping) and not options:
            remote.append(name)
            continue
        folders = filter(None, (path_in(root, option) for option in options))
        if folder := next((each for each in folders if found.exists(each) and os.path.isdir(each)), None):
            yield folder, Document(entry, marketplace.source)
        else:
            message = f'the "source" of the plugin "{name}" is not a folder inside the marketplace.'
            found.report(marketplace.error(message, "Fix the path."), "The plugin is not loaded.")
    if remote:
        message = f"plugins in other repositories are not downloaded ({len(remote):,}, such as {remote[0]})."
        hint = "Install the ones that you want with `skillrack add`."
        found.diagnostics.append(Diagnostic("info", "plugin_not_supported", marketplace.source, message, hint))
