"""`quantise`: a matrix as narrow elements, with a scale for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit import pipelines
from cktile_jit.dtypes import DType, DTypes, bit_width, float_limits, value_range
from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm import Quantised
from cktile_jit.ops.gemm.arguments import read_dtype
from cktile_jit.ops.gemm.views import matrix_of
from cktile_jit.pipelines import HALVES, WHOLE, Format
from cktile_jit.runtime import empty_like, zeros_like
from cktile_jit.runtime.following import is_compiling, is_followed

INPUTS = DTypes(*HALVES.names, "float32")
_WAVES, _ELEMENTS = 4, 4096
#: A block of up to this many elements stays in registers, and is read once.
_MOST_ELEMENTS = 128 * 128
_ROW_TILE, _LARGE_TILE = 2048, (32, 128)


class Recipe(NamedTuple):
    """What the kernels make, and in which tiles."""

    form: Format
    tile: tuple[int, int]
    #: Where the extremes of a block come from: its "tile", a first pass along its "row", or
    #: an earlier "launch".
    extremes: str

    @property
    def has_zero(self) -> bool:
        return self.form.dtype in (ck.uint4, ck.uint8)

    @property
    def counts(self) -> tuple[int, int]:
        """Of the blocks in a tile."""
        return ck.ceil_div(self.tile[0], self.form.rows), ck.ceil_div(self.tile[1], self.form.group)


def quantise(
    x: Any, dtype: Any, block: Sequence[int | None] = (1, None), *, scale_dtype: Any = None
) -> Quantised:
    """`x` of (..., rows, k) as elements of `dtype`, with a scale for each `block` of (rows, k).

    The lengths are powers of two, or None for a whole axis. Each block's greatest magnitude becomes
    the type's greatest value; uint4 and uint8 get zero points, and span its least to its greatest.
    Scales are float32 by default, and float8_e8m0fnu ones are rounded up. 4-bit elements come two
    to a byte. For the `b` of a product, quantise weights of (n, k) and take `.T`.
    """
    if is_compiling() or is_followed((x,)):
        from cktile_jit.torch.quantising import follow

        if (followed := follow(x, dtype, block, scale_dtype)) is not None:
            return followed
    found, form = read("quantise", "x", x, INPUTS), format_for(dtype, block, scale_dtype)
    elements, scale, *zeros = (empty_like(x, *each) for each in results_for(found.shape, form))
    (*batches, m, k), recipe = found.shape, _recipe(form)
    across = 1 if recipe.extremes == "row" else -(-k // recipe.tile[1])
    if math.prod(found.shape):
        grid, extremes = math.prod(batches) * -(-m // recipe.tile[0]) * across, 0
        if recipe.extremes == "launch":
            extremes = zeros_like(x, (2, *scale.shape), ck.int32)
            extremes_kernel.launch(grid, x, extremes, recipe=recipe)
        quantise_kernel.launch(grid, x, extremes, elements, scale, *(zeros or [0]), recipe=recipe)
    return Quantised(elements, scale, zeros[0] if zeros else None, stated_type(form), tuple(block))


def format_for(dtype: Any, block: Any, scale_dtype: Any) -> Format:
    """What `quantise` is asked to make."""
    scale = ck.float32 if scale_dtype is None else read_dtype(scale_dtype)
    form = Format(read_dtype(dtype), scale, block)
    if bit_width(form.dtype) > 8:
        raise ck.TileError(f"quantise makes elements of 4 or 8 bits, not {form.dtype}")
    return form


def results_for(shape: Sequence[int], form: Format) -> list[tuple[tuple[int, ...], Any]]:
    """The shapes and types of the elements, the scales and any zero points."""
    packing = 8 // bit_width(form.dtype)
    if len(shape) < 2 or shape[-1] % packing:
        raise ck.TileError(
            f"`x` of quantise has shape {tuple(shape)}; it needs two axes or more, and for 4-bit "
            "elements an even last one"
        )
    *batches, m, k = shape
    counts = *batches, (m + form.rows - 1) // form.rows, (k + form.group - 1) // form.group
    elements = (*batches, m, k // packing), ck.uint8 if packing > 1 else form.dtype
    return [elements, (counts, form.scale), *[(counts, ck.uint8)] * _recipe(form).has_zero]


def stated_type(form: Format) -> DType | None:
    """That of elements which are held in uint8. Unless it is stated, they may be taken for fp4."""
    return form.dtype if bit_width(form.dtype) == 4 or form.dtype == ck.uint8 else None


def _recipe(form: Format) -> Recipe:
    if (form.rows, form.group) == (1, WHOLE):
        return Recipe(form, (1, _ROW_TILE), "row")
    width = max(form.group, _LARGE_TILE[1])
    if form.rows * width <= _MOST_ELEMENTS:
        return Recipe(form, (max(form.rows, _ELEMENTS // width), width), "tile")
    return Recipe(form, _LARGE_TILE, "launch")


@ck.tile_kernel
def extremes_kernel(x: Any, extremes: Any, *, recipe: Recipe) -> None:
    """Raise each block's extremes by one tile's. Magnitudes order as their bits do, NaN on top."""
    batch, origin = _place(x, recipe)
    for side, values in enumerate(_extremes(_load(x, batch, origin, recipe), recipe)):
        window = _per_block(ck.make_naive_tensor_view(extremes)[side], batch, origin, recipe)
        ck.atomic_max(window, abs(values).view(ck.int32))


@ck.tile_kernel
def quantise_kernel(
    x: Any, extremes: Any, elements: Any, scales: Any, zeros: Any, *, recipe: Recipe
) -> None:
    """One tile, or one row."""
    (batch, origin), form, view = _place(x, recipe), recipe.form, ck.make_naive_tensor_view
    tile, width = _load(x, batch, origin, recipe), recipe.tile[1]
    rest = width, x.shape[-1], width
    if recipe.extremes == "launch":
        lanes = _by_blocks(tile, recipe).distribution.reduced((1, 3))
        windows = [_per_block(view(extremes)[side], batch, origin, recipe) for side in (0, 1)]
        found = [ck.load_tile(window, lanes).view(ck.float32) for window in windows]
    else:
        high = low = tile
        if recipe.extremes == "row":
            for column in range(*rest):
                further = _load(x, batch, (origin[0], column), recipe)
                high, low = ck.maximum(high, further), ck.minimum(low, further)
        found = _extremes(high, recipe, low)

    scale, zero = _scale_for(found, recipe)
    # Tiles that share a block all find its scale, and the first stores it.
    if origin[0] % form.rows == 0 and origin[1] % form.group == 0:
        ck.store_tile(_per_block(view(scales), batch, origin, recipe), scale)
        if zero is not None:
            ck.store_tile(_per_block(view(zeros), batch, origin, recipe), zero.astype(ck.uint8))

    def store(tile: Any, column: Any) -> None:
        narrow = _narrowed(tile, scale, zero, recipe).view(elements.dtype)
        corner = origin[0], column // (width // narrow.lengths[1])
        ck.store_tile(
            ck.make_tile_window(matrix_of(view(elements), batch), narrow.lengths, corner), narrow
        )

    store(tile, origin[1])
    if recipe.extremes == "row":
        for column in range(*rest):
            store(_load(x, batch, (origin[0], column), recipe), column)


def _place(x: Any, recipe: Recipe) -> tuple[Sequence[Any], tuple[Any, Any]]:
    (*batches, m, k), (height, width) = x.shape, recipe.tile
    across = 1 if recipe.extremes == "row" else ck.ceil_div(k, width)
    *batch, row, column = pipelines.unravel(
        ck.block_id(0), [*batches, ck.ceil_div(m, height), across]
    )
    return batch, (row * height, column * width)


def _load(x: Any, batch: Sequence[Any], origin: Sequence[Any], recipe: Recipe) -> Any:
    # Eight elements a lane fill a word even as nibbles.
    lanes = ck.coalesced_distribution(recipe.tile, ck.float16, _WAVES)
    matrix = matrix_of(ck.make_naive_tensor_view(x), batch)
    return ck.load_tile(ck.make_tile_window(matrix, recipe.tile, origin, lanes)).astype(ck.float32)


def _per_block(view: Any, batch: Sequence[Any], origin: Sequence[Any], recipe: Recipe) -> Any:
    """The window on a tile's blocks, in an array that has a value for each."""
    corner = origin[0] // recipe.form.rows, origin[1] // recipe.form.group
    return ck.make_tile_window(matrix_of(view, batch), recipe.counts, corner)


def _by_blocks(tile: Any, recipe: Recipe) -> Any:
    (rows, columns), (height, width) = recipe.counts, recipe.tile
    return tile.reshape(rows, height // rows, columns, width // columns)


def _extremes(high: Any, recipe: Recipe, low: Any = None) -> list[Any]:
    """How far each block reaches above zero and below it; or with no zero point, either way."""
    above, below = high, -(high if low is None else low)
    reaches = (
        [ck.maximum(above, 0), ck.maximum(below, 0)]
        if recipe.has_zero
        else [ck.maximum(above, below)]
    )
    return [ck.block_tile_reduce(_by_blocks(x, recipe), ck.maximum, axis=(1, 3)) for x in reaches]


def _scale_for(extremes: Sequence[Any], recipe: Recipe) -> tuple[Any, Any]:
    """The scales as they are stored, and the zero points as floats."""
    span, top = sum(extremes[1:], extremes[0]), value_range(recipe.form.dtype)[1]
    dtype: DType = recipe.form.scale or ck.float32
    # A block of zeros needs a scale that can divide, too.
    least = max(float(float_limits(dtype).smallest_subnormal), 2.0**-126)
    exact = ck.maximum(span / top, least)
    if dtype == ck.float8_e8m0fnu:
        exponent = (abs(exact).view(ck.uint32) + 0x7FFFFF) >> 23
        scale = ck.minimum(exponent, 255).astype(ck.uint8).view(dtype)
    else:
        scale = exact.astype(dtype)
    if not recipe.has_zero:
        return scale, None
    # NaN becomes 0, as it does in the elements, so that a block with an infinity stands for NaN.
    return scale, ck.fmin(ck.fmax(ck.rint(extremes[1] / scale.astype(ck.float32)), 0), top)


def _narrowed(tile: Any, scale: Any, zero: Any, recipe: Recipe) -> Any:
    if zero is None:
        return ck.quantise(tile, scale, recipe.form.dtype)
    steps = ck.rint(_by_blocks(tile, recipe) / scale.astype(ck.float32)[:, None, :, None])
    values = (steps + zero[:, None, :, None]).reshape(tile.lengths)
    return values.astype(recipe.form.dtype, saturate=True)
