"""The program that the file tools run inside the sandbox, so that they reach exactly what a command reaches.

It reads one request from stdin, and writes its answer to stdout, or a message for the model to stderr. It is given to
Python as text, and so imports only the standard library. Importing json and typing would double its time.
"""

import os
import sys
from binascii import b2a_base64
from io import BufferedReader
from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class RefusalError(Exception):
    """The message completes a sentence that names the file."""


def check_path(path: str, resolved: str | None) -> None:
    """Refuse a path that does not lead where the rules saw it lead. `resolved` is None outside the workspace."""
    relative = os.path.relpath(os.path.realpath(path))
    if resolved != (None if relative.split(os.sep)[0] == os.pardir else relative):
        raise RefusalError("it leads elsewhere inside the sandbox. Give its path relative to the workspace")
    # Opening a pipe would block until the timeout.
    if os.path.exists(path) and not os.path.isfile(path):
        raise RefusalError("it is a folder" if os.path.isdir(path) else "it is not a regular file")


def read_text(path: str, offset: int, limit: int, max_bytes: int) -> bytes:
    """Return whole lines from the line `offset` on, and a note if the file has more."""
    with open(path, "rb") as file:
        if b"\0" in file.peek():
            raise RefusalError(f"it is a binary file of {os.path.getsize(path):,} bytes, and no image or PDF")
        lines: list[bytes] = []
        for line in islice(_lines(file, max_bytes), offset - 1, None):
            max_bytes -= len(line)
            if len(lines) == limit or (lines and max_bytes < 0):
                return b"".join(lines) + b"[The file goes on. Read more with offset=%d.]" % (offset + len(lines))
            lines.append(line)
    if offset > 1 and not lines:
        raise RefusalError(f"it has fewer than {offset} lines")
    return b"".join(lines)


def _lines(file: BufferedReader, max_bytes: int) -> "Iterator[bytes]":
    while line := file.readline(max_bytes):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(max_bytes)
        is_cut = len(line) == max_bytes and not line.endswith(b"\n")
        yield line + b"[The rest of this line is left out.]\n" if is_cut else line


def read_bytes(path: str, start: int, count: int, max_bytes: int) -> bytes:
    """Return a part of the file as base64."""
    _check_size(path, max_bytes)
    with open(path, "rb") as file:
        file.seek(start)
        return b2a_base64(file.read(count), newline=False)


def write(path: str, content: str) -> bytes:
    """Create or replace the file, and create its folders."""
    data = content.encode()
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
    return b""


def edit(path: str, old: str, new: str, max_bytes: int) -> bytes:
    """Replace the one occurrence of `old`. All other bytes stay as they are, whatever the file's encoding."""
    _check_size(path, max_bytes)
    before, after = old.encode(), new.encode()
    with open(path, "r+b") as file:
        data = file.read()
        # A model writes "\n" also for a file whose lines all end in "\r\n".
        if data.count(b"\r\n") == data.count(b"\n") > 0 and b"\r" not in before:
            before, after = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (before, after))
        start = data.find(before)
        if start < 0:
            raise RefusalError("`old` does not occur in it. Read the file, and copy the text exactly")
        if data.find(before, start + 1) >= 0:
            raise RefusalError("`old` occurs more than once. Add the lines around it")
        file.seek(start)
        file.write(after + data[start + len(before) :])
        file.truncate()
    return b""


def _check_size(path: str, max_bytes: int) -> None:
    if os.path.getsize(path) > max_bytes:
        raise RefusalError(f"it is larger than the limit of {max_bytes // 2**20} MiB")


if __name__ == "__main__":
    request = eval(sys.stdin.read())
    try:
        check_path(request["path"], request.pop("resolved"))
        sys.stdout.buffer.write(globals()[request.pop("function")](**request))
    except (RefusalError, UnicodeError) as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(error.strerror)
