"""Host arrays on their way to a kernel and back, with their strides and overlaps kept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import permutations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cktile_jit.backends.driver import Device
from cktile_jit.errors import TileError
from cktile_jit.runtime.arguments import Argument, is_regular, stepping_strides
from cktile_jit.runtime.arrays import Array
from cktile_jit.signature import MAX_ACCESS_BYTES

#: An array goes to a GPU with the gaps between its elements, unless they multiply its size by this.
_SPARSE = 4
#: A copy keeps its original's place within this many bytes, and so its cache lines' boundaries.
_ALIGNMENT = 256


class Region(NamedTuple):
    """A range of host memory, and the arguments that overlap in it."""

    low: int
    high: int
    members: list[int]


class HostArrays:
    """A launch's arguments, with copies in place of host arrays that will not do as they are.

    Unless `filled`, the copies have only their layout, and the originals are not read.
    """

    def __init__(
        self, names: Sequence[str], arguments: Sequence[Argument], to_gpu: bool, filled: bool
    ) -> None:
        self.names, self.arguments, self._filled = names, list(arguments), filled
        self._originals = _host_arrays(arguments)
        #: Arguments whose common memory went to separate copies.
        self._parted: list[tuple[int, int]] = []
        for region in regions(self._originals):
            arrays = [self._originals[index] for index in region.members]
            is_sparse = to_gpu and len({a[:4] for a in arrays}) == 1 and _is_sparse(arrays[0])
            if is_sparse or not (all(map(is_regular, arrays)) or self._shift(region)):
                self._copy_apart(region)

    def _shift(self, region: Region) -> bool:
        """Copy a region whole, to where all its arrays are aligned, if there is such a place."""
        arrays = {index: self._originals[index] for index in region.members}
        widest = max(arrays.values(), key=lambda array: array.dtype.itemsize)
        start = (region.low - widest.address) % MAX_ACCESS_BYTES
        if not all(is_regular(moved(a, start - region.low, None)) for a in arrays.values()):
            return False
        memory = _aligned_bytes(start + region.high - region.low)[start:]
        if self._filled:
            memory[:] = numpy_at(region.low, memory.shape, (1,), 1)
        for index, array in arrays.items():
            self.arguments[index] = moved(array, memory.ctypes.data - region.low, memory)
        return True

    def _copy_apart(self, region: Region) -> None:
        copies: dict[Any, Array] = {}
        for index in region.members:
            array = self._originals[index]
            if array[:4] not in copies:
                copies[array[:4]] = _dense_copy(array, self._filled)
            self.arguments[index] = copies[array[:4]]
        self._parted += [
            (a, b)
            for a, b in permutations(region.members, 2)
            if self.arguments[a] is not self.arguments[b]
        ]

    @contextmanager
    def written_back(self, writes: Collection[int]) -> Iterator[None]:
        """Afterwards, bring what the kernel wrote from the copies to the originals."""
        for a, b in self._parted:
            first, second = self._originals[a], self._originals[b]
            if a in writes and np.shares_memory(_elements(first), _elements(second)):
                raise TileError(
                    f"`{self.names[a]}` is written and overlaps `{self.names[b]}`, and no copy can "
                    f"align both (strides {first.strides} and {second.strides} bytes); copy one"
                )
        yield
        for index, original in self._originals.items():
            copy = self.arguments[index]
            if index in writes and isinstance(copy, Array) and copy is not original:
                _elements(original)[...] = _elements(copy)


@contextmanager
def mirrored(
    arguments: Sequence[Argument], writes: Collection[int], device: Device, stream: int
) -> Iterator[list[Argument]]:
    """The arguments, with host arrays copied to the device. Those that are written come back."""
    arrays, placed = _host_arrays(arguments), list(arguments)
    if not arrays:
        yield placed
        return
    with ExitStack() as allocations:
        shifts = {}
        for low, high, members in regions(arrays):
            start = low % MAX_ACCESS_BYTES  # The kernel was compiled for the host's alignment.
            address = allocations.enter_context(device.memory(start + high - low)) + start
            device.copy_in(address, low, high - low, stream)
            for index in members:
                shifts[index] = address - low
                placed[index] = moved(arrays[index], address - low, None)
        yield placed

        with_gaps = []
        for index in shifts.keys() & writes:
            array, (low, high) = arrays[index], arrays[index].extent
            landing = low
            if not (_elements(array).flags.c_contiguous or _elements(array).flags.f_contiguous):
                # The gaps are not ours to write: another thread may be working there.
                memory = np.empty(high - low, np.uint8)
                landing = memory.ctypes.data
                with_gaps.append((array, moved(array, landing - low, memory)))
            device.copy_out(landing, low + shifts[index], high - low, stream)
        device.synchronize(stream)
        for array, copy in with_gaps:
            _elements(array)[...] = _elements(copy)


def _host_arrays(arguments: Sequence[Argument]) -> dict[int, Array]:
    return {
        index: array
        for index, array in enumerate(arguments)
        if isinstance(array, Array) and not array.on_device and 0 not in array.shape
    }


def regions(arrays: dict[int, Array]) -> list[Region]:
    """The ranges of memory that the arrays lie in, merged where they overlap."""
    found: list[Region] = []
    for (low, high), index in sorted((array.extent, index) for index, array in arrays.items()):
        if found and low < found[-1].high:
            last = found.pop()
            found.append(Region(last.low, max(last.high, high), [*last.members, index]))
        else:
            found.append(Region(low, high, [index]))
    return found


def redirected(
    arguments: Sequence[Argument], writes: Collection[int], allocate: Callable[[int], int]
) -> tuple[list[Argument], list[tuple[int, int, int]]]:
    """The arguments, with new memory for what is written; and `(to, source, nbytes)` to fill it.

    Arrays that overlap move together, so that an operation in place stays one.
    """
    arrays = {n: a for n, a in enumerate(arguments) if isinstance(a, Array) and 0 not in a.shape}
    working, copies = list(arguments), []
    for low, high, members in regions(arrays):
        if any(index in writes for index in members):
            start = allocate(low % _ALIGNMENT + high - low) + low % _ALIGNMENT
            copies.append((start, low, high - low))
            for index in members:
                working[index] = moved(arrays[index], start - low, None)
    return working, copies


def _is_sparse(array: Array) -> bool:
    low, high = array.extent
    return high - low > _SPARSE * _elements(array).nbytes


def moved(array: Array, distance: int, owner: Any) -> Array:
    """The same layout, `distance` bytes further on, in memory that `owner` keeps alive."""
    return array._replace(address=array.address + distance, owner=owner)


def _dense_copy(array: Array, filled: bool) -> Array:
    """Row-major, except that a broadcast axis stays one."""
    elements = _elements(array)
    copy = _aligned_bytes(elements.nbytes).view(elements.dtype).reshape(elements.shape)
    if filled:
        copy[...] = elements
    dense = array._replace(address=copy.ctypes.data, strides=copy.strides, owner=copy)
    return dense._replace(strides=tuple(stepping_strides(dense._replace(shape=copy.shape))))


def _aligned_bytes(count: int) -> NDArray[np.uint8]:
    memory = np.empty(count + MAX_ACCESS_BYTES, np.uint8)
    start = -memory.ctypes.data % MAX_ACCESS_BYTES
    return memory[start : start + count]


def _elements(array: Array) -> NDArray[Any]:
    """The bits of an array's elements, with its broadcast axes cut to length 1."""
    strides = stepping_strides(array)
    shape = tuple(n if stride else 1 for n, stride in zip(array.shape, strides, strict=True))
    return numpy_at(array.address, shape, strides, array.dtype.itemsize)


def numpy_at(
    address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> NDArray[Any]:
    """Unsigned integers at these addresses. If they are a GPU's, the array must never be read."""
    geometry = {"data": (address, False), "shape": tuple(shape), "strides": tuple(strides)}
    interface = {"version": 3, "typestr": f"<u{itemsize}", **geometry}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
