"""Quantised operands: their formats, and the scales that go with a window of their elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType, DTypes, as_dtype, bit_width, is_integer
from cktile_jit.emit.values import describe, facts_of
from cktile_jit.families.schema.tiles import WHOLE
from cktile_jit.layout.arguments import as_int, as_tuple, is_power_of_two
from cktile_jit.pipelines.products import FP8
from cktile_jit.pipelines.walks import emptied, first_rows

NIBBLES = DTypes("float4_e2m1fn", "int4", "uint4")
#: The 16-bit floats.
HALVES = DTypes("float16", "bfloat16")
#: What a `Format`'s elements may be.
ELEMENT_TYPES = DTypes(*HALVES.names, *FP8.names, "int8", "uint8", *NIBBLES.names)
#: What its scales may be.
SCALE_TYPES = DTypes("float32", *HALVES.names, "float8_e8m0fnu", "float8_e4m3fn")
#: What may hold several elements, the first in its lowest bits.
WORDS = DTypes("uint8", "int32", "uint32")


@dataclass(frozen=True, init=False)
class Format:
    """An operand of (row, k): elements of `dtype`, and one `scale` for each `block` of them.

    The block's lengths are powers of two, or None for the whole axis. An element stands for
    `(element - zero) * scale`, where only weights that meet 16-bit floats may have a zero point.
    """

    dtype: DType
    scale: DType | None
    rows: int
    #: The elements along k that share a scale.
    group: int

    def __init__(self, dtype: Any, scale: Any = None, block: Sequence[Any] = (None, None)) -> None:
        dtype, scale = as_dtype(dtype), None if scale is None else as_dtype(scale)
        for found, allowed, what in (
            (dtype, ELEMENT_TYPES, "elements"),
            (scale, SCALE_TYPES, "scales"),
        ):
            if found is not None and found not in allowed:
                raise ck.TileError(f"{what} cannot be {found}; use {', '.join(allowed.names)}")
        lengths = as_tuple(block, "the block (rows, k) of a scale", 2)
        rows, group = (WHOLE if x is None else as_int(x, "a block's length", 1) for x in lengths)
        if not (is_power_of_two(rows) and is_power_of_two(group)):
            raise ck.TileError(f"the lengths of a scale's block must be powers of two: {lengths}")
        vars(self).update(dtype=dtype, scale=scale, rows=rows, group=group)

    @property
    def varies(self) -> bool:
        """Whether the scales change along k, and so cannot wait until after the loop."""
        return self.scale is not None and self.group < WHOLE

    def packing(self, stored: DType) -> int:
        """How many elements each item of an array of this type holds; 0 if it cannot hold them."""
        if stored == self.dtype:
            return 1
        return bit_width(stored) // bit_width(self.dtype) if stored in WORDS else 0


@dataclass(init=False)
class ScaleLoader:
    """Loads the scales, or the zero points, of a window's rows as tiles of (rows, groups).

    Where all the rows share a scale, the tiles have one row. A number is given back as it is.
    """

    def __init__(
        self, scales: Any, form: Format, operand: ck.TileWindow, distribution: ck.Distribution,
        *, is_padded: bool = False,
    ) -> None:  # fmt: skip
        """If it `is_padded`, tiles keep the whole `distribution`, which may have spare rows."""
        self.group, self.window = form.group, scales
        if not isinstance(scales, ck.TensorView):
            return
        row, rows, indices = operand.origin[0], operand.lengths[0], None
        if not is_padded and shares_rows(form, operand):
            row = 0 if form.rows == WHOLE else row // form.rows
            distribution = distribution.reduced(0).expanded(0)
        elif form.rows > 1 or operand.gathered[0] is not None:
            own = (place,) = ck.tile_indices(distribution.reduced(1))
            if (gathered := operand.gathered[0]) is not None:
                copies = ck.concatenate([gathered[:, 0]] * (distribution.lengths[0] // rows))
                own = (ck.convert_tile(copies, place.distribution),)
            row, indices = 0, ck.where(place < rows, (row + own[0]) // form.rows, -1)
        elif rows < distribution.lengths[0]:
            scales = first_rows(scales, ck.minimum(ck.maximum(row + rows, 0), scales.lengths[0]))
        window = ck.make_tile_window(scales, distribution.lengths, (row, 0), distribution)
        self.window = window if indices is None else ck.make_gather_window(window, indices)

    def __call__(self, k: Any, *, is_whole: bool = False) -> Any:
        """Those of the tile that starts at element `k`.

        With `is_whole`, a tile that reaches past the end of K gets some other tile's, unchecked.
        """
        window = self.window
        if not isinstance(window, ck.TileWindow):
            return window
        if self.group == WHOLE:
            return ck.load_tile(window)
        width, groups = window.lengths[1], window.view.lengths[1]
        place = k // (self.group * width)
        if is_whole:
            place = ck.maximum(ck.minimum(place, groups // width - 1), 0)
            window = replace(emptied(window, unless=groups >= width), in_bounds=(False, True))
        return ck.load_tile(replace(window, origin=(window.origin[0], place * width)))


def shares_rows(form: Format, operand: ck.TileWindow) -> bool:
    """Whether all the rows of a window are sure to lie in one block."""
    rows, is_gathered = operand.lengths[0], operand.gathered[0] is not None
    is_aligned = not is_gathered and facts_of(operand.origin[0]).multiple % rows == 0
    return form.rows == WHOLE or (is_aligned and form.rows % rows == 0)


def as_float32(scales: Any) -> Any:
    """A tile or a number."""
    is_tile = isinstance(scales, ck.DistributedTensor)
    return scales.astype(ck.float32) if is_tile else ck.cast(scales, ck.float32)


def side_by_side(column: ck.Distribution, count: int) -> ck.Distribution:
    """The distribution in which each lane holds `count` columns of the rows of a 1-D one."""
    elements = *column.element_digits, ck.Digit(count, 1, 1)
    return ck.Distribution.from_digits(2, column.thread_digits, elements, column.p_lengths)


def scaled_sums(sums: Any, scales: Any, form: Format, operand: ck.TileWindow, side: int) -> Any:
    """The sums, times an operand's scales that do not change along k. A is side 0."""
    column = side_by_side(sums.distribution.reduced(1 - side), 1)
    factors = as_float32(ScaleLoader(scales, form, operand, column)(0))
    is_across = side and isinstance(factors, ck.DistributedTensor)
    return sums.astype(ck.float32) * (factors.T if is_across else factors)


def check_operand(
    name: str, form: Format, lengths: tuple[int, int], window: Any, scale: Any, zero: Any = None
) -> None:
    """Refuse a window of (rows, k) elements, its scales or its zero points, if they do not fit."""
    (rows, depth), is_window = lengths, isinstance(window, ck.TileWindow)
    packing = form.packing(window.dtype) if is_window else 0
    if not packing or window.lengths != (rows, depth // packing) or window.gathered[1] is not None:
        raise ck.TileError(
            f"`{name}` must be a {rows}x{depth} window of {form.dtype}, or a narrower one of "
            f"{' or '.join(WORDS.names)} that packs them along k, but it is {describe(window)}"
        )
    if (scale is None) != (form.scale is None):
        raise ck.TileError(f"`{name}_scale` must be given just if the format has one: {form}")
    for what, given in (f"{name}_scale", scale), (f"{name}_zero", zero):
        is_view = isinstance(given, ck.TensorView) and given.ndim == 2
        is_number = isinstance(given, int | float | ck.Scalar)
        if given is scale and is_view and given.dtype != form.scale:
            raise ck.TileError(f"`{what}` is {given.dtype}, but the format says {form.scale}")
        if not (given is None or is_view or (is_number and not (given is scale and form.varies))):
            raise ck.TileError(
                f"`{what}` must be a view of (blocks of rows, groups along k), or one number for "
                f"all, but it is {describe(given)}; see `make_naive_tensor_view`"
            )
    if zero is not None and not is_integer(form.dtype):
        raise ck.TileError(f"only integers have zero points, and `{name}` holds {form.dtype}")
    if form.varies:
        if depth % form.group and form.group % depth:
            raise ck.TileError(
                f"steps of {depth} along k would cut groups of {form.group} unevenly"
            )
        if facts_of(window.origin[1]).multiple * packing % min(depth & -depth, form.group):
            raise ck.TileError(
                f"`{name}` must start at a multiple of its steps along k, or of its scales' group; "
                "if it does, say so with `ck.assume(k, multiple=...)`"
            )
