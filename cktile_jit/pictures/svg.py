"""Panels as one SVG image. It has no style sheet, which would leak into a notebook."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from cktile_jit.pictures.panel import Cell, Panel, printable
from cktile_jit.pictures.timeline import Timeline

# In pixels. Monospaced glyphs are a little over 0.6 of the font's size wide.
_FONT, _GLYPH, _LINE, _PADDING = 11, 7, 14, 4
_MARGIN, _GAP = 12, 24
_PAGE_WIDTH = 1100
_MIN_TEXT_COLUMNS = 44
_TRACK_WIDTH = 800

_FONTS = "Menlo,Consolas,'DejaVu Sans Mono',monospace"


class _Box(NamedTuple):
    width: int
    height: int
    markup: str


def render_svg(heading: Sequence[str], panels: Sequence[Panel | Timeline]) -> str:
    """The heading on top, then the panels from left to right, on as many shelves as they need."""
    boxes = [_timeline(each) if isinstance(each, Timeline) else _panel(each) for each in panels]
    placed, x, y, bottom, right = [], _MARGIN, _MARGIN, _MARGIN, 0
    for box in boxes:
        if x > _MARGIN and x + box.width > _PAGE_WIDTH:
            x, y = _MARGIN, bottom + _GAP
        placed.append((x, y, box))
        right, bottom = max(right, x + box.width), max(bottom, y + box.height)
        x += box.width + _GAP
    top = _caption(heading, right - _MARGIN)
    shift = top.height + _LINE if heading else 0
    placed = [(_MARGIN, _MARGIN, top), *((x, y + shift, box) for x, y, box in placed)]
    width, height = right + _MARGIN, bottom + shift + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{_FONTS}" font-size="{_FONT}">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *(f'<g transform="translate({x} {y})">\n{box.markup}\n</g>' for x, y, box in placed),
            "</svg>\n",
        ]
    )


def _text(x: int, line_top: int, content: str, style: str = "") -> str:
    return f'<text x="{x}" y="{line_top + _FONT}"{style}>{html.escape(content, quote=False)}</text>'


def _caption(paragraphs: Sequence[str], width: int) -> _Box:
    """A bold title and its notes, wrapped to `width`."""
    columns = max(width // _GLYPH, _MIN_TEXT_COLUMNS)
    lines = [
        (line, ' fill="#444"' if number else ' font-weight="bold"')
        for number, paragraph in enumerate(paragraphs)
        for line in textwrap.wrap(printable(paragraph), columns)
    ]
    markup = "\n".join(_text(0, i * _LINE, line, style) for i, (line, style) in enumerate(lines))
    return _Box(
        max((len(line) for line, _ in lines), default=0) * _GLYPH, len(lines) * _LINE, markup
    )


def _timeline(timeline: Timeline) -> _Box:
    left = max(len(track.label) for track in timeline.tracks) * _GLYPH + _PADDING
    width, scale = left + _TRACK_WIDTH, _TRACK_WIDTH / timeline.length
    caption = _caption([timeline.title], width)
    top = caption.height + _LINE + 2 * _PADDING
    bottom = top + len(timeline.tracks) * (_LINE + 2)
    markup = [caption.markup]
    for tick in timeline.ticks():
        x = left + round(tick * scale)
        markup.append(f'<path d="M{x} {top}V{bottom}" stroke="#ddd"/>')
        markup.append(_text(x, top - _LINE, str(tick), ' text-anchor="middle" fill="#666"'))
    for row, track in enumerate(timeline.tracks):
        y = top + row * (_LINE + 2)
        markup.append(_text(left - _PADDING, y, track.label, ' text-anchor="end" fill="#666"'))
        for activity, spans in track.merged().items():
            bars = (
                f"M{left + a * scale:.1f} {y + _LINE // 2}h{(b - a) * scale:.1f}" for a, b in spans
            )
            paint = f'stroke="#{bytes(activity.colour).hex()}" stroke-width="{_LINE}"'
            markup.append(f'<path d="{"".join(bars)}" {paint}/>')
    x, y = left, bottom + _LINE // 2
    for activity in timeline.activities():
        length = _LINE + (len(activity.name) + 3) * _GLYPH
        if x + length > width:
            x, y = left, y + _LINE + _PADDING
        swatch = f'width="{_LINE}" height="{_LINE}" fill="#{bytes(activity.colour).hex()}"'
        markup += f'<rect x="{x}" y="{y}" {swatch}/>', _text(x + _LINE + _PADDING, y, activity.name)
        x += length
    return _Box(width, y + _LINE, "\n".join(markup))


def _panel(panel: Panel) -> _Box:
    cells, columns = [cell for row in panel.cells for cell in row], len(panel.column_labels)
    # A cell's words share a line unless that would make the grid too wide.
    stacked = max(len(" ".join(cell.words)) for cell in cells) * _GLYPH * columns > _PAGE_WIDTH / 2

    def lines_of(cell: Cell) -> tuple[str, ...]:
        return cell.words if stacked else (" ".join(cell.words),)

    texts = [*panel.column_labels, *(line for cell in cells for line in lines_of(cell))]
    cell_width = max(map(len, texts)) * _GLYPH + 2 * _PADDING
    cell_height = max(len(lines_of(cell)) for cell in cells) * _LINE + _PADDING
    left = max(map(len, panel.row_labels)) * _GLYPH + _PADDING
    width = left + columns * cell_width
    caption = _caption([panel.title, *panel.notes], width)
    top = caption.height + _LINE + 2 * _PADDING

    fills, outlines, words, labels = [], [], [], []
    for column, label in enumerate(panel.column_labels):
        labels.append(_text(left + column * cell_width + cell_width // 2, top - _LINE, label))
    for row, label in enumerate(panel.row_labels):
        y = top + row * cell_height
        middle = y + (cell_height - _LINE) // 2
        labels.append(_text(left - _PADDING, middle, label, ' text-anchor="end"'))
        for column, cell in enumerate(panel.cells[row]):
            x, lines = left + column * cell_width, lines_of(cell)
            rectangle = f'<rect x="{x}" y="{y}" width="{cell_width}" height="{cell_height}"'
            fills.append(f'{rectangle} fill="#{bytes(cell.colour).hex()}"/>')
            outlines += [f"{rectangle}/>"] * cell.marked
            first = y + (cell_height - len(lines) * _LINE) // 2
            words += [_text(x + cell_width // 2, first + i * _LINE, s) for i, s in enumerate(lines)]
    layers = (
        ('stroke="#fff"', fills),
        ('fill="none" stroke="#000" stroke-width="2"', outlines),
        ('text-anchor="middle"', words),
        ('text-anchor="middle" fill="#666"', labels),
    )
    markup = [caption.markup, *(f"<g {style}>{''.join(items)}</g>" for style, items in layers)]
    height = top + len(panel.cells) * cell_height
    return _Box(max(width, caption.width), height, "\n".join(markup))
