"""Panels as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from cktile_jit.pictures.panel import WHITE, Cell, Colour, Panel, printable
from cktile_jit.pictures.timeline import Activity, Timeline


def render_text(
    heading: Sequence[str], panels: Sequence[Panel | Timeline], width: int, colour: bool
) -> str:
    blocks = ["\n".join(_wrapped(heading, width))] if heading else []
    for panel in panels:
        if isinstance(panel, Timeline):
            blocks.append("\n".join(_timeline_lines(panel, width, colour)))
        else:
            blocks.append("\n".join(_panel_lines(panel, width, colour)))
    return "\n\n".join(blocks)


def _wrapped(paragraphs: Sequence[str], width: int) -> list[str]:
    return [line for text in paragraphs for line in textwrap.wrap(printable(text), width)]


def _panel_lines(panel: Panel, width: int, colour: bool) -> Iterator[str]:
    """Columns that pass `width` continue in another table below."""
    yield from _wrapped([panel.title, *panel.notes], width)
    margin = max(map(len, panel.row_labels))
    texts = [_content(cell) for row in panel.cells for cell in row]
    cell_width = max(map(len, [*texts, *panel.column_labels])) + 2
    count = len(panel.column_labels)
    tables = -(-count // max((width - margin - 2) // cell_width, 1))
    per_table = -(-count // tables)
    for start in range(0, count, per_table):
        part = slice(start, start + per_table)
        labels = panel.column_labels[part]
        yield (" " * (margin + 2) + "".join(f" {x}".ljust(cell_width) for x in labels)).rstrip()
        yield " " * (margin + 1) + "+" + "-" * (cell_width * len(labels) - 1)
        for label, row in zip(panel.row_labels, panel.cells, strict=True):
            cells = "".join(_padded(cell, cell_width, colour) for cell in row[part])
            yield f"{label:>{margin}} |{cells}".rstrip()


def _timeline_lines(timeline: Timeline, width: int, colour: bool) -> Iterator[str]:
    margin = max(len(track.label) for track in timeline.tracks)
    columns = max(width - margin - 2, 1)

    def letter(activity: Activity | None) -> str:
        return _coloured(activity.letter, activity.colour, colour) if activity else " "

    yield from _wrapped([timeline.title], width)
    scale = ""
    for tick in timeline.ticks():
        column = round(tick / timeline.length * columns)
        if len(scale) <= column <= columns - len(str(tick)):
            scale = f"{scale:<{column}}{tick} "
    yield f"{'':{margin}}  {scale}".rstrip()
    for track in timeline.tracks:
        letters = map(letter, track.sampled(timeline.length, columns))
        yield f"{track.label:>{margin}} |{''.join(letters)}".rstrip()
    legend = (f"{each.letter} {each.name}".replace(" ", "\0") for each in timeline.activities())
    yield from (line.replace("\0", " ") for line in textwrap.wrap("   ".join(legend), width))


def _content(cell: Cell) -> str:
    return " ".join(cell.words)


def _padded(cell: Cell, width: int, colour: bool) -> str:
    text = (f"[{_content(cell)}]" if cell.marked else f" {_content(cell)}").ljust(width)
    return _coloured(text, cell.colour, colour)


def _coloured(text: str, colour: Colour, wanted: bool) -> str:
    if not wanted or colour == WHITE:
        return text
    red, green, blue = colour
    return f"\x1b[30;48;2;{red};{green};{blue}m{text}\x1b[0m"
