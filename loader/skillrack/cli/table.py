"""Plain-text tables. Only the last column is truncated, so that names can be copied; `rich.table` cuts them too."""

from collections.abc import Sequence

from skillrack.cli.output import Line, Span, Style, text_and_style
from skillrack.support.text import printable

_GAP = 2
# A last column that would be narrower than this is not useful, and is omitted.
_MIN_LAST_COLUMN = 12


def table(rows: Sequence[Sequence[Span]], width: int | None, heading: Sequence[str] = ()) -> list[Line]:
    """Lay out `rows` in at most `width` columns. With None, nothing is truncated."""
    titles: list[Sequence[Span]] = [[(title, "dim") for title in heading]] if heading and rows else []
    cells = [[_cell(span) for span in row] for row in (*titles, *rows)]
    widths = [max(_length(text) for text, _ in column) + _GAP for column in list(zip(*cells, strict=True))[:-1]]
    room = None if width is None else width - sum(widths)
    is_useless = room is not None and room < _MIN_LAST_COLUMN and any(_length(row[-1][0]) > room for row in cells)
    if is_useless and len(widths) > 1:
        return table([row[:-1] for row in rows], width, heading[:-1])
    lines: list[Line] = []
    for *first, (last, style) in cells:
        line: list[Span] = []
        for cell, column in zip(first, widths, strict=True):
            line += (cell, " " * (column - _length(cell[0])))
        shown = last if room is None else _truncate(last, max(room, _MIN_LAST_COLUMN))
        lines.append([*line, (shown, style)] if shown else line[:-1])
    return lines


def _cell(span: Span) -> tuple[str, Style]:
    """The text on one line, escaped first so that its width is measured correctly."""
    text, style = text_and_style(span)
    return printable(" ".join(text.split())), style


def _length(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _truncate(text: str, room: int) -> str:
    from rich.cells import set_cell_size

    return text if _length(text) <= room else set_cell_size(text, room - 1).rstrip() + "…"
