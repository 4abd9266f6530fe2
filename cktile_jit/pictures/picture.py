"""A finished picture, which shows itself in a terminal, in a notebook or as a file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int
from cktile_jit.pictures.panel import Panel
from cktile_jit.pictures.svg import render_svg
from cktile_jit.pictures.text import render_text
from cktile_jit.pictures.timeline import Timeline


@dataclass(frozen=True, repr=False)
class Picture:
    """Print it, leave it as the last value of a notebook's cell, or `save` it.

    Titles and names are always shown as plain text, and never as markup or terminal codes.
    """

    #: A title, then notes on the whole picture.
    heading: tuple[str, ...]
    panels: tuple[Panel | Timeline, ...]

    def text(self, width: int = 100, color: bool = False) -> str:
        """Tables at most `width` characters wide, with ANSI colours if asked."""
        return render_text(self.heading, self.panels, as_int(width, "width", minimum=1), color)

    def svg(self) -> str:
        return render_svg(self.heading, self.panels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.svg` or a `.txt` file."""
        formats = {".svg": self.svg, ".txt": lambda: f"{self}\n"}
        render = isinstance(path, str | os.PathLike) and formats.get(Path(path).suffix.lower())
        if not render:
            raise TileError(
                f"cannot save a picture as {path!r}; name a file ending in .svg or .txt"
            )
        try:
            Path(path).write_text(render(), encoding="utf-8")
        except OSError as error:
            raise TileError(
                f"cannot write {os.fspath(path)!r}: {error.strerror}; "
                "name a file in a folder that exists and is writable"
            ) from None

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()
