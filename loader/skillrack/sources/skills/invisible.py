"""Reporting the Unicode tag characters that are removed from a skill and its files."""

from collections.abc import Iterable, Iterator

from skillrack.support import limits
from skillrack.support.errors import Diagnostic, DiagnosticError
from skillrack.support.files import read_bounded
from skillrack.support.text import remove_tag_characters

CODE = "skill_invisible_text"


def warning(line: int | None) -> DiagnosticError:
    """Return the warning for a file with tag characters, the first of them on `line`."""
    message = "the file has Unicode tag characters, which models read and editors do not show. They are removed."
    hint = "Delete the characters U+E0000 to U+E007F, and check where the file came from: they can hide instructions."
    return DiagnosticError(CODE, message, hint, line)


def remove_tags(text: str) -> tuple[str, DiagnosticError | None]:
    """Return `text` without tag characters, and a warning if it had any."""
    cleaned = remove_tag_characters(text)
    if cleaned is text:
        return text, None
    lines = enumerate(text.split("\n"), 1)
    return cleaned, warning(next(number for number, line in lines if remove_tag_characters(line) != line))


def check_files(paths: Iterable[str]) -> Iterator[Diagnostic]:
    """Read bundled files, and yield a warning for each text file with tag characters. Blocks.

    Loading a skill does not read its files, so this is for a check that is asked for, such as `skillrack doctor`.
    """
    for path in paths:
        try:
            text = read_bounded(path, limits.BUNDLED_FILE_BYTES)[0].decode()
        except (OSError, UnicodeDecodeError):
            continue  # `read_skill_file` would not return it as text either.
        if found := remove_tags(text)[1]:
            yield found.diagnostic(path)
