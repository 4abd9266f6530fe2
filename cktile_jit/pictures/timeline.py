"""What a timeline shows, apart from how: tracks of coloured spans over a stretch of time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from cktile_jit.pictures.panel import Colour

_MOST_TICKS = 10


class Activity(NamedTuple):
    #: Stands for it in text.
    letter: str
    name: str
    colour: Colour


class Track(NamedTuple):
    label: str
    #: The start, the end and the activity of each, in order.
    spans: tuple[tuple[float, float, Activity], ...]

    def merged(self) -> dict[Activity, list[tuple[float, float]]]:
        """Each activity's spans, with those that touch joined."""
        found = defaultdict[Activity, list[tuple[float, float]]](list)
        for start, end, activity in self.spans:
            spans = found[activity]
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        return found

    def sampled(self, length: float, columns: int) -> list[Activity | None]:
        """The main activity in each of so many equal parts, unless that is two thirds empty."""
        step, shares = length / columns, [defaultdict[Activity, float](int) for _ in range(columns)]
        for start, end, activity in self.spans:
            for column in range(int(start / step), min(math.ceil(end / step), columns)):
                shares[column][activity] += min(end, (column + 1) * step) - max(
                    start, column * step
                )
        return [
            max(share, key=share.__getitem__) if 3 * sum(share.values()) >= step else None
            for share in shares
        ]


class Timeline(NamedTuple):
    title: str
    #: Time runs from 0 to this.
    length: float
    tracks: tuple[Track, ...]

    def ticks(self) -> range:
        steps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
        return range(
            0, math.ceil(self.length), next(n for n in steps if self.length <= _MOST_TICKS * n)
        )

    def activities(self) -> list[Activity]:
        return list(dict.fromkeys(span[2] for track in self.tracks for span in track.spans))
