"""Where Python's integers, which are exact, become a window's coordinates, which are 32-bit.

That is so in a view that spans under 2 GiB, where 64 bits would only slow a kernel's loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cktile_jit.dtypes import int32, int64
from cktile_jit.emit.debugging import assertion
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import FAR, Scalar, as_python_int, clamped, facts_of, kind_of
from cktile_jit.layout.descriptor import Stage
from cktile_jit.layout.transforms import Embed, Unmerge, dot, product
from cktile_jit.tile.index import Index, once, typed

_LONGEST_AXIS = 1 << 30
_REMEDY = "give the view a length of type int64, which makes its coordinates 64-bit"


@contextmanager
def indexing(compact: bool) -> Iterator[None]:
    """Surrounds work on one view. A compact one has 32 bits beside large arrays too."""
    trace = current_trace()
    outside = trace.index_dtype
    trace.index_dtype = trace.compact_index_dtype if compact else outside
    try:
        yield
    finally:
        trace.index_dtype = outside


def _reach(length: Any) -> int | None:
    """How far from zero a coordinate along this length may be; None if it has 64 bits."""
    is_wide = (
        length.dtype == int64 and not length.weak
        if isinstance(length, Scalar)
        else length >= 1 << 31
    )
    if is_wide or current_trace().index_dtype == int64:
        return None
    return FAR if facts_of(length).high <= _LONGEST_AXIS else 1 << 31


def narrowed(coordinate: Any, length: Any) -> Any:
    """One that is far outside the view stays outside it."""
    return (
        clamped(coordinate)
        if isinstance(coordinate, Scalar) and _reach(length) == FAR
        else coordinate
    )


def advanced(start: Any, step: Any, length: Any, *, checked: bool) -> Any:
    """`start + step`. A loop that moves a window must not pay for a test of overflow."""
    end = start + step
    if not isinstance(end, Scalar) or end is start or _reach(length) is None:
        return end
    if checked:
        require_within_reach(start, length)
        require_within_reach(end, length)
    elif kind_of(start).dtype == int64:
        return end
    return as_python_int(typed(start).astype(int32) + typed(step).astype(int32))


def require_within_reach(coordinate: Any, length: Any) -> None:
    reach = _reach(length)
    if reach and isinstance(coordinate, Scalar):
        low, high, _ = coordinate.facts.in_type(coordinate.dtype)
        if max(-low, high) >= reach:
            message = f"a window that moves or gathers must stay within {reach} of its view's start"
            assertion(abs(coordinate) < reach, lambda: f"{message}; {_REMEDY}")


def shortened(stage: Stage) -> Stage:
    """With lengths of 32 bits. They, and the places below that they lead to, must fit those."""
    for transform, _, _ in stage.steps:
        if isinstance(transform, Embed):
            last = [abs(length - 1) for length in transform.up_lengths]
            _short(dot(last, map(abs, transform.coefficients)))
        elif isinstance(transform, Unmerge):
            _short(product(transform.up_lengths))
    return stage._replace(lengths=tuple(map(_short, stage.lengths)))


def _short(span: Any) -> Any:
    if not isinstance(span, Scalar) or span.dtype != int64 or not _reach(span):
        return span
    assertion(span < 1 << 31, lambda: f"a view spans {span} elements, which is too many; {_REMEDY}")
    return clamped(span, (1 << 31) - 1)


def parameter(value: Any) -> Index:
    """A parameter of a view. Among arrays under 2 GiB, what lies past 32 bits is outside anyway."""
    is_wide = isinstance(value, Scalar) and value.weak and value.dtype == int64
    if is_wide and current_trace().index_dtype == int32:
        return Index.of(once(lambda *_: clamped(value, (1 << 31) - 1), value._ir, parameter))
    return Index.of(value)
