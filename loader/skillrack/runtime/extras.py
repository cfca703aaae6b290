"""The error for a feature whose optional dependencies are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from skillrack.types.errors import ConfigError


def install_hint(extra: str) -> str:
    """Return a sentence that says how to install `extra`."""
    return f'Run `pip install ".[{extra}]"` in a clone of skillrack, or `pip install "skillrack[{extra}] @ git+URL"`.'


@contextmanager
def requires_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into a ConfigError with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{feature} needs the extra "{extra}": {error.name} is not installed.'
        raise ConfigError(message, install_hint(extra)) from error


@contextmanager
def requires_framework(extra: str) -> Iterator[None]:
    """Add the install command to a failed import in an adapter. It stays an ImportError, which importers catch."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'This adapter needs the extra "{extra}": {error.name} is not installed. {install_hint(extra)}'
        raise ModuleNotFoundError(message, name=error.name) from error
