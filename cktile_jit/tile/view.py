"""Views, which see memory through a descriptor, and windows onto them. Each leads to the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cktile_jit.dtypes import DType, as_dtype, is_integer
from cktile_jit.emit.arguments import Array
from cktile_jit.emit.carried import Alternatives, Carried
from cktile_jit.emit.uniformity import uniformity
from cktile_jit.emit.unwrapped import as_index
from cktile_jit.emit.values import Scalar, as_scalar, describe
from cktile_jit.errors import TileError
from cktile_jit.intrinsics.types import Space
from cktile_jit.layout import (
    Distribution,
    TensorDescriptor,
    Transform,
    make_embed_transform,
    make_freeze_transform,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_packed,
    make_pass_through_transform,
    transform_tensor_descriptor,
)
from cktile_jit.layout.arguments import as_axes, as_int, as_ints, as_tuple
from cktile_jit.layout.transforms import Freeze, PassThrough, is_static
from cktile_jit.tile.coordinate import Anchors, move_anchors
from cktile_jit.tile.narrowing import advanced, indexing, shortened
from cktile_jit.tile.slicing import read_subscript
from cktile_jit.tile.tensor import DistributedTensor


@dataclass(frozen=True, eq=False, repr=False)
class TensorView(Carried):
    """An array or a piece of LDS, with dimensions. Outside them, nothing is read or written.

    `view[i, j]` and `view[:, j]` drop dimensions, at run-time indices.

    On AMD GPUs, a lane outside the view is given an offset past the end of its buffer. So a bounds
    check costs a comparison and a select, and no branch. Views with a negative stride, and all
    views on NVIDIA GPUs, use pointers and predicated accesses instead. So does a view of 2 GiB or
    more if the window gathers, or steps along an axis with a stride of 4 MiB. A slice such as
    `experts[i]` counts by its own size, if the wave's lanes agree on `i`.

    A view's lengths, and the elements that it spans, may reach 2**31. The origin of a window that
    moves or gathers may reach 1.5 * 2**30. The simulator checks both limits. Neither applies to a
    view of 2 GiB or more, or along a length of type int64.
    """

    dtype: DType
    descriptor: TensorDescriptor
    space: Space
    #: In bytes: an address, or an offset into the block's LDS.
    address: Any
    #: The arguments or the LDS allocations that it may be a view of.
    owners: Alternatives
    #: Whether every element lies less than 2**31 bytes past the address, and none before it.
    compact: bool = True
    #: If not, the array's axes at each index of which it would be.
    outer_axes: tuple[int, ...] = ()
    #: Whether it comes of a second descriptor over an LDS allocation.
    is_alias: bool = False

    carried = ("descriptor", "address", "owners")

    @property
    def lengths(self) -> tuple[Any, ...]:
        return self.descriptor.lengths

    shape = lengths

    @property
    def ndim(self) -> int:
        return self.descriptor.ndim

    def view(self, dtype: Any) -> TensorView:
        """The same memory as another type of the same size."""
        dtype = as_dtype(dtype)
        if dtype.itemsize != self.dtype.itemsize:
            raise TileError(
                f"cannot view a {self!r} as {dtype}, of another size; view its tiles, "
                "or for LDS, use `make_lds_view(lengths, dtype, over=view)`"
            )
        return replace(self, dtype=dtype)

    def transpose(self, *axes: Any) -> TensorView:
        """The dimensions in another order (reversed by default)."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        order = as_axes(
            as_ints(order or range(self.ndim)[::-1], "axes", count=self.ndim), self.ndim
        )
        kept = [make_pass_through_transform(self.lengths[dim]) for dim in order]
        return transform_tensor_view(self, kept, order, range(self.ndim))

    @property
    def T(self) -> TensorView:
        return self.transpose()

    def __getitem__(self, key: Any) -> Any:
        """`view[i, j]` drops leading dimensions. Static slices of an LDS view give a window."""
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > self.ndim:
            raise TileError(f"{len(items)} indices are too many for a {self!r}")
        items += (slice(None),) * (self.ndim - len(items))
        parts = [item for item in items if isinstance(item, slice)]
        transforms, uppers, kept = [], [], iter(range(self.ndim))
        for item, length in zip(items, self.lengths, strict=True):
            whole = isinstance(item, slice)
            transforms.append(
                make_pass_through_transform(length) if whole else make_freeze_transform(item)
            )
            uppers.append([next(kept)] if whole else [])
        view = self
        if len(parts) < self.ndim:
            view = transform_tensor_view(self, transforms, range(self.ndim), uppers)
        if all(part.start is part.stop is part.step is None for part in parts):
            return view
        return as_window(view)[tuple(parts)]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TileError("a view is not assigned to; use `store_tile`, or `store_scalar`")

    def __repr__(self) -> str:
        shape = "x".join(str(n) if isinstance(n, int) else "?" for n in self.lengths) or "0-D"
        memory = "LDS" if self.space is Space.LDS else "global memory"
        return f"{shape} view of {self.dtype} in {memory}"


@dataclass(frozen=True, eq=False, repr=False)
class TileWindow(Carried):
    """A part of a view, with JIT-time lengths and a run-time origin. It is immutable.

    `window[:, 32:64]` is a part of it, with JIT-time bounds.
    """

    view: TensorView
    lengths: tuple[int, ...]
    origin: tuple[Any, ...]
    distribution: Distribution | None
    #: For each dimension, whether the user promises that the window stays inside the view.
    in_bounds: tuple[bool, ...]
    anchors: Anchors
    #: For each dimension, the tile whose elements replace the coordinates along it, if any.
    gathered: tuple[DistributedTensor | None, ...]

    carried = ("view", "origin", "anchors", "gathered")

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    @property
    def is_gather(self) -> bool:
        """Whether it comes of `make_gather_window`."""
        return any(indices is not None for indices in self.gathered)

    @property
    def T(self) -> TileWindow:
        """The same elements, with the dimensions reversed."""
        order = range(self.ndim)[::-1]
        return replace(
            self,
            view=self.view.T,
            lengths=self.lengths[::-1],
            origin=self.origin[::-1],
            distribution=self.distribution and self.distribution.permuted(tuple(order)),
            in_bounds=self.in_bounds[::-1],
            gathered=tuple(each if each is None else each.T for each in self.gathered[::-1]),
        )

    def __getitem__(self, key: Any) -> TileWindow:
        parts = [
            part
            for part in read_subscript(key, self.lengths)
            if isinstance(part, range) and part.step == 1
        ]
        if len(parts) != self.ndim or any(item is None for item in np.index_exp[key]):
            raise TileError(
                "a window takes only slices without a step; to drop a dimension, index its view"
            )
        distribution = self.distribution
        for axis, part in enumerate(parts):
            try:
                distribution = distribution and distribution.sliced(axis, part.start, part.stop)
            except TileError:  # The slice can still be loaded, with a distribution of its own.
                distribution = None
        step = [
            part.start * (tile is None) for part, tile in zip(parts, self.gathered, strict=True)
        ]
        return replace(
            moved(self, step, checked=False),
            lengths=tuple(map(len, parts)),
            distribution=distribution,
            gathered=tuple(
                tile if tile is None else _sliced(tile, parts) for tile in self.gathered
            ),
        )

    def fields_of(self, other: Any) -> dict[str, Any] | None:
        """An LDS view that meets a window is the window onto all of itself."""
        whole = isinstance(other, TensorView) and is_static(*other.lengths)
        return dict(vars(as_window(other))) if whole else None

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.lengths))} window on a {self.view!r}"


def _sliced(indices: DistributedTensor, parts: Sequence[range]) -> DistributedTensor:
    pairs = zip(parts, indices.lengths, strict=True)
    return indices[tuple(slice(p.start, p.stop) if n > 1 else slice(None) for p, n in pairs)]


def make_naive_tensor_view(
    array: Any, lengths: Sequence[Any] | None = None, strides: Sequence[Any] | None = None
) -> TensorView:
    """A view of an array argument, with the array's own shape and strides.

    A 1-D array can be given other `lengths` and `strides` (in elements; row-major by default).
    What they would place outside the array is outside the view.
    """
    if not isinstance(array, Array):
        raise TileError(
            f"expected one of the kernel's array arguments, but this is {describe(array)}; "
            "pass arrays as positional parameters"
        )
    descriptor = make_naive_tensor_descriptor(array.shape, array.strides)
    compact = not (array.large or array.backwards)
    view = TensorView(
        array.dtype,
        descriptor,
        Space.GLOBAL,
        array.address,
        array.arguments,
        compact,
        array.outer_axes,
    )
    if lengths is None and strides is None:
        return view
    if array.ndim != 1 or lengths is None:
        raise TileError(
            f"lengths and strides reshape a 1-D array, but this is a {array!r}; "
            "flatten it, or use `transform_tensor_view`"
        )
    if strides is None:
        strides = make_naive_tensor_descriptor_packed(lengths).base_strides
    return transform_tensor_view(
        view, [make_embed_transform(lengths, strides)], [0], [range(len(lengths))]
    )


def as_view(view: Any) -> TensorView:
    if not isinstance(view, TensorView):
        raise TileError(
            f"expected a view, but this is {describe(view)}; "
            "make one with `make_naive_tensor_view(array)` or `make_lds_view`"
        )
    return view


def transform_tensor_view(
    view: TensorView,
    transforms: Sequence[Transform],
    lower_dims: Sequence[Any],
    upper_dims: Sequence[Any],
) -> TensorView:
    """The same memory through one more stage of transforms, as `transform_tensor_descriptor`."""
    descriptor = as_view(view).descriptor
    descriptor = transform_tensor_descriptor(descriptor, transforms, lower_dims, upper_dims)
    *below, top = descriptor.stages
    with indexing(view.compact):
        descriptor = replace(descriptor, stages=(*below, shortened(top)))
    return _rebased(replace(view, descriptor=descriptor))


def _rebased(view: TensorView) -> TensorView:
    """One slice of a large array gets an address of its own, and so offsets of 32 bits."""
    indices = {axis: _frozen_index(view.descriptor, axis) for axis in view.outer_axes}
    if not indices or any(x is None or not uniformity(x) for x in indices.values()):
        return view
    # The indices stay in the descriptor, with no stride, to be checked against their lengths.
    strides = view.descriptor.base_strides
    nbytes = sum(x * strides[axis] for axis, x in indices.items()) * view.dtype.itemsize
    flat = tuple(0 if axis in indices else stride for axis, stride in enumerate(strides))
    return replace(
        view,
        descriptor=replace(view.descriptor, base_strides=flat),
        address=view.address + as_scalar(nbytes).astype(view.address.dtype),
        compact=True,
        outer_axes=(),
    )


def _frozen_index(descriptor: TensorDescriptor, axis: int) -> Any:
    """The `i` of a `view[i]` that has dropped this axis of the array, or None."""
    for stage in descriptor.stages:
        transform, _, upper_dims = next(step for step in stage.steps if axis in step.lower_dims)
        if not isinstance(transform, PassThrough):
            return transform.index if isinstance(transform, Freeze) else None
        (axis,) = upper_dims
    return None


def as_window(window: Any) -> TileWindow:
    """A window; or a view of static lengths, as the window onto all of it."""
    if isinstance(window, TileWindow):
        return window
    if isinstance(window, TensorView) and is_static(*window.lengths):
        origin, ndim = (0,) * window.ndim, window.ndim
        lengths = as_ints(window.lengths, f"the lengths of a window on a {window!r}", 1)
        anchors = move_anchors(window.descriptor, None, origin, origin)
        return TileWindow(window, lengths, origin, None, (False,) * ndim, anchors, (None,) * ndim)
    raise TileError(
        f"expected a window, but this is {describe(window)}; "
        "make one with `make_tile_window(view, lengths, origin)`"
    )


def moved(window: TileWindow, step: Sequence[Any], *, checked: bool = True) -> TileWindow:
    step = as_coordinates(step, "the step", window.ndim)
    view, advance = window.view, partial(advanced, checked=checked)
    with indexing(view.compact):
        origin = tuple(map(advance, window.origin, step, view.lengths))
        anchors = move_anchors(view.descriptor, window.anchors, window.origin, step)
    return replace(window, origin=origin, anchors=anchors)


def as_coordinates(values: Any, what: str, ndim: int) -> tuple[Any, ...]:
    def coordinate(value: Any) -> Any:
        if not isinstance(value, Scalar):
            return as_int(value, f"each item of {what}")
        if not is_integer(value.dtype):
            raise TileError(
                f"{what} must be integers, but one is {describe(value)}; divide with `//`"
            )
        return as_index(value)

    return tuple(map(coordinate, as_tuple(values, what, ndim)))
