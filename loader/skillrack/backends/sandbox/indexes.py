"""Where the host gets its packages.

uv and npm read their own settings. uv does not read pip's, so a host that has only those would reach the public index.
"""

import configparser
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import site_config_dir, user_config_dir

from skillrack.backends.sandbox.execution import not_run
from skillrack.backends.sandbox.packages import Ecosystem
from skillrack.support.errors import ToolError

_SOURCE_VARIABLE = re.compile(r"UV_(?:\w+_)?(?:INDEX|INDEX_URL|FIND_LINKS)")
_SOURCE_KEYS = ("index", "index-url", "extra-index-url", "find-links", "no-index")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_TRUE = ("1", "y", "yes", "t", "true", "on")
_USER_AND_PASSWORD = re.compile(r"://[^\s/]*@")


def uv_options() -> tuple[list[str], dict[str, str]]:
    """Return the options and variables that give uv the settings of pip, unless uv has a default index of its own.

    An address may have a password, so it is never an option, which other users can see. Raises ToolError.
    """
    if _uv_has_default_index():
        return [], {}
    pip = _pip_settings()
    extra_indexes = map(_location, pip.get("extra-index-url", "").split())
    links = map(_location, pip.get("find-links", "").split())
    # pip skips a folder that does not exist, and uv fails.
    links_found = [link for link in links if "://" in link or os.path.exists(link)]
    authorities = _location(pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE", ""))
    variables = {
        "UV_DEFAULT_INDEX": _location(pip.get("index-url") or pip.get("pypi-url", "")),
        "UV_EXTRA_INDEX_URL": _extended_variable("UV_EXTRA_INDEX_URL", " ", *extra_indexes),
        "UV_FIND_LINKS": _extended_variable("UV_FIND_LINKS", ",", *links_found),
        "UV_INSECURE_HOST": _extended_variable("UV_INSECURE_HOST", " ", *pip.get("trusted-host", "").split()),
        "SSL_CERT_DIR" if os.path.isdir(authorities) else "SSL_CERT_FILE": authorities,
        "SSL_CLIENT_CERT": _location(pip.get("client-cert", "")),
    }
    variables = {name: value for name, value in variables.items() if value}
    if proxy := pip.get("proxy"):
        # pip sends every request through this proxy, whatever the variables say.
        proxies = dict.fromkeys(_PROXY_VARIABLES, proxy if "://" in proxy else f"http://{proxy}") | {"NO_PROXY": ""}
        variables |= proxies | {name.lower(): value for name, value in proxies.items()}
    return ["--no-index"] if pip.get("no-index", "").lower() in _TRUE else [], variables


def sources(ecosystem: Ecosystem) -> str:
    """Return the settings that say where packages come from, without passwords, which change. Raises ToolError."""
    found: list[Any]
    if ecosystem == "python":
        options, variables = uv_options()
        found = sorted(item for item in (os.environ | variables).items() if _SOURCE_VARIABLE.fullmatch(item[0]))
        found += [options, *([table.get(key) for key in _SOURCE_KEYS] for table in _uv_tables())]
    else:
        settings = {name.lower(): value for name, value in os.environ.items() if name.lower().startswith("npm_config_")}
        found = sorted(item for item in settings.items() if item[0].endswith(("registry", "config")))
        with suppress(OSError):
            text = Path(settings.get("npm_config_userconfig", "~/.npmrc")).expanduser().read_text(errors="replace")
            found += [line for line in text.splitlines() if line.partition("=")[0].rstrip().endswith("registry")]
    return _USER_AND_PASSWORD.sub("://", repr(found))


def _extended_variable(variable: str, separator: str, *values: str) -> str:
    return separator.join(filter(None, (os.environ.get(variable), *values)))


def _location(text: str) -> str:
    """Return a URL as it is and a path as an absolute one, since the installer has another working folder."""
    return text if not text or "://" in text else os.path.abspath(os.path.expanduser(text))


def _uv_has_default_index() -> bool:
    if os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return True
    for table in _uv_tables():
        indexes = table["index"] if isinstance(table.get("index"), list) else []
        has_default = any(isinstance(index, dict) and index.get("default") for index in indexes)
        if has_default or table.get("index-url") or table.get("no-index"):
            return True
    return False


def _uv_tables() -> Iterator[dict[str, Any]]:
    """Yield the top table and the table `pip` of each file that uv reads."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [named]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        # uv follows the XDG rules on macOS too, and reads only the first of the system's files.
        folders = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep), "/etc"]
        system_files = [file for folder in folders if os.path.isfile(file := f"{folder}/uv/uv.toml")]
        files = [f"{_xdg_config_home()}/uv/uv.toml", *system_files[:1]]
    for file in filter(os.path.isfile, files):
        try:
            table = tomllib.loads(Path(file).read_text("utf-8-sig"))
        except (OSError, ValueError):
            raise _unreadable(file) from None
        yield from (each for each in (table, table.get("pip")) if isinstance(each, dict))


def _pip_settings() -> dict[str, str]:
    """Return the settings that `pip install` would have, by the names of its options."""
    parser = configparser.RawConfigParser(strict=False)
    parser.optionxform = _option_name  # type: ignore[method-assign, assignment]
    for file in _pip_files():
        try:
            parser.read(file, "utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            raise _unreadable(file) from None
    sections = [parser[name] for name in ("global", "install") if name in parser]
    variables = {_option_name(name[4:]): os.environ[name] for name in os.environ if name.startswith("PIP_")}
    return {key: value for settings in (*sections, variables) for key, value in settings.items() if value}


def _pip_files() -> list[str]:
    """Return pip's config files. A later one overrides an earlier one."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = [*site_config_dir("pip", multipath=True).split(os.pathsep), "/etc"]
    user = [os.path.expanduser("~/.pip"), f"{_xdg_config_home()}/pip", user_config_dir("pip")]
    folders = [*system, *([] if os.path.exists(named) else user), sys.prefix]
    return [*(f"{folder}/pip.conf" for folder in folders), named]


def _option_name(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _xdg_config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _unreadable(file: str) -> ToolError:
    # The parser's own message is left out, because it quotes a line that may have a password.
    advice = f"Fix the syntax or the permissions of {file}."
    return not_run("the settings for the package index cannot be read.", advice)
