"""`draw`: the picture that suits a thing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cktile_jit.dtypes import as_dtype
from cktile_jit.errors import TileError
from cktile_jit.layout import (
    Distribution,
    Encoding,
    Generic2dBlockShape,
    TensorDescriptor,
    as_distribution,
)
from cktile_jit.layout.arguments import as_int, as_ints, as_tuple
from cktile_jit.layout.lds import lds_accesses
from cktile_jit.layout.waves import WAVE_SIZES, resolve_wave_size
from cktile_jit.pictures.memory import memory_panels
from cktile_jit.pictures.owners import LEGEND, Owners
from cktile_jit.pictures.panel import Panel
from cktile_jit.pictures.picture import Picture
from cktile_jit.targets import Target, current_target, get_target

_OPERANDS = {"a": "A (m, k)", "b": "B (n, k)", "c": "C (m, n)"}


def draw(
    thing: Any,
    *,
    title: str | None = None,
    region: Sequence[slice | int] | None = None,
    target: str | Target | None = None,
    warp_size: int | None = None,
    dtype: Any = None,
    read: Distribution | Encoding | None = None,
    write: Distribution | Encoding | None = None,
) -> Picture:
    """A picture of a distribution, of a matrix instruction's operands, an LDS layout or a timing.

    A distribution may also be an encoding, or anything with a `.distribution`. A matrix instruction
    is a row of `mma_ops`, or a `WaveWiseMma`. Their cells read as follows:

    - `W2 L9 r0-7`: lane 9 of wave 2 holds these neighbours as its elements 0 to 7.
    - `L3,19` or `L3,..`: two lanes, or more, hold copies. A note above the grid lists them.
    - `W1 r+8`: this block is laid out like the first, but in wave 1 and 8 elements further on.

    A large tile is drawn twice: whole in blocks, and its first block in full. A grid of more than
    32 rows or columns leaves out its middle, and `region`, such as `numpy.s_[16:32, :8]`, shows any
    part element by element. With more than two dimensions, the last runs across and the others
    down. The wave size is `warp_size`, or that of `target` or of the running kernel. Failing those,
    it is the length of the last P dimension if that is 32 or 64, and otherwise 64.

    An LDS layout is a view, or a descriptor with its `dtype`. The first grid is the tile, with each
    element's banks, and the second is memory, with one line of banks to a row. `read` or `write`
    takes a distribution. The picture then counts the conflict cycles of that access at the tile's
    first corner on `target`, and marks the slowest phase. Marked cells in one column of the second
    grid are a conflict.

    Example:

        mma = ck.WaveWiseMma(ck.float16, ck.float16, ck.float32, (16, 16, 32), target="gfx942")
        layout = ck.make_swizzled_descriptor((16, 64), ck.float16)
        print(ck.draw(layout, dtype=ck.float16, target="gfx942", read=mma.a))
    """
    gpu = current_target() if target is None else get_target(target)
    heading = [] if title is None else [str(title)]
    if callable(getattr(thing, "timeline", None)):
        if any(option is not None for option in (region, target, warp_size, dtype, read, write)):
            raise TileError("a timing's picture takes only a title; `.timeline(...)` has options")
        picture = thing.timeline()
        return replace(picture, heading=(*heading, *picture.heading))
    descriptor = getattr(thing, "descriptor", thing)
    if isinstance(descriptor, TensorDescriptor):
        dtype = getattr(thing, "dtype", None) if dtype is None else dtype
        return Picture(tuple(heading), tuple(_layout(descriptor, dtype, gpu, read, write, region)))
    if any(option is not None for option in (dtype, read, write)):
        raise TileError(
            f"dtype, read and write describe an LDS layout, not {thing!r}; "
            "leave them out, or draw a descriptor or an LDS view"
        )
    if warp_size is not None:
        warp_size = resolve_wave_size(warp_size, "a picture")
    elif gpu is not None:
        warp_size = gpu.wave_size

    if all(isinstance(getattr(thing, x, None), Distribution | Encoding) for x in _OPERANDS):
        if region is not None:
            raise TileError("a region is a part of one operand; draw `.a`, `.b` or `.c` with it")
        name = getattr(getattr(thing, "op", thing), "name", type(thing).__name__)
        panels = [panel for x in _OPERANDS for panel in _operand(thing, x, warp_size)]
        return Picture((*(heading or [str(name)]), LEGEND), tuple(panels))

    if isinstance(thing, Generic2dBlockShape) and thing.warp_size is None:
        thing = replace(thing, warp_size=warp_size)
    layout = getattr(thing, "distribution", thing)
    if not isinstance(layout, Distribution | Encoding):
        raise TileError(
            f"cannot draw {thing!r}; draw a distribution, an encoding, a block shape, a tile, a "
            "matrix instruction, a WaveWiseMma, an LDS view, a descriptor or a report's timing"
        )
    distribution = as_distribution(layout)
    panels = _owners(distribution, warp_size).panels("", _ranges(region, distribution.lengths))
    return Picture((*(heading or ["Distribution"]), LEGEND), tuple(panels))


def _operand(instruction: Any, operand: str, warp_size: int | None) -> list[Panel]:
    distribution = as_distribution(getattr(instruction, operand))
    dtype = getattr(instruction, f"{operand}_dtype", None)
    name = _OPERANDS[operand] + ("" if dtype is None else f" {as_dtype(dtype)}")
    return _owners(distribution, warp_size).panels(f"{name}: ", None)


def _owners(distribution: Distribution, warp_size: int | None) -> Owners:
    """Failing `warp_size`, the last P dimension is the lanes, as is CK's convention."""
    last = distribution.p_lengths[-1] if distribution.p_lengths else 1
    return Owners(distribution, warp_size or (last if last in WAVE_SIZES else max(WAVE_SIZES)))


def _layout(
    descriptor: TensorDescriptor, dtype: Any, gpu: Target | None, read: Any, write: Any, region: Any
) -> list[Panel]:
    if dtype is None:
        raise TileError("a descriptor counts elements, and banks count bytes; pass dtype= as well")
    if read is not None and write is not None:
        raise TileError("a picture shows one access; pass read= or write=, not both")
    kind, distribution = ("read", read) if write is None else ("write", write)
    accesses = None
    if distribution is not None:
        if gpu is None:
            raise TileError("bank conflicts differ between GPUs; pass target=, such as 'gfx942'")
        accesses = lds_accesses(descriptor, dtype, distribution, gpu, kind)
    ranges = _ranges(region, as_ints(descriptor.lengths, "lengths"))
    return memory_panels(descriptor, as_dtype(dtype), gpu, accesses, ranges)


def _ranges(region: Any, lengths: tuple[int, ...]) -> list[range] | None:
    """The indices that a NumPy-style `region` picks in each dimension."""
    if region is None:
        return None
    parts = as_tuple(region, "region") if isinstance(region, tuple | list) else (region,)
    parts += (slice(None),) * (len(lengths) - len(parts))
    ranges = [_range(part, length) for part, length in zip(parts, lengths, strict=False)]
    if len(parts) > len(lengths) or not all(r and r.step == 1 for r in ranges):
        raise TileError(
            f"the region {region} picks no block of a tile of {lengths}; give an index or a slice "
            "without a step for each dimension, such as numpy.s_[0:16, 32:48]"
        )
    return ranges


def _range(part: Any, length: int) -> range:
    if not isinstance(part, slice):
        index = as_int(part, "an index of the region")
        part = slice(index, index + 1 or None) if -length <= index < length else slice(0)
    bounds = (
        None if x is None else as_int(x, "a bound of the region") for x in (part.start, part.stop)
    )
    return range(length)[slice(*bounds)] if part.step in (None, 1) else range(0)
