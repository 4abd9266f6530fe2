"""Arrays of every library, seen one way. None is imported before one of its arrays arrives."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cktile_jit.backends.discovery import find_driver
from cktile_jit.backends.driver import plain_handle
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.errors import TileError
from cktile_jit.runtime import dlpack
from cktile_jit.runtime.capture import is_captured, refuse_in_capture
from cktile_jit.runtime.grid import integers
from cktile_jit.runtime.modes import current_dry_run

_dtype_of = cache(as_dtype)
#: Workspaces that a graph's replays write to. Nothing tells us when the graph is gone.
_captured_workspaces: list[Any] = []


class Reader(NamedTuple):
    """Source that reads one library's device arrays, for a plan."""

    #: Sets {at} to the address of {a}. With the library's `tester`, it says whether {a} has a
    #: known array's dtype, device and unit axis.
    condition: str
    #: What {0}, {1} and so on stand for.
    constants: tuple[Any, ...]
    #: The attributes that give the geometry, and the bytes that a stride counts.
    shape: str = "shape"
    strides: str = "strides"
    stride_bytes: int = 1


class Array(NamedTuple):
    """Where an array's elements lie. As in NumPy, `strides` count bytes."""

    #: Of the element at index zero.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    read_only: bool
    #: For an array on a GPU, gives the stream that its library is working on.
    stream: Callable[[], int] | None
    library: Library
    #: Keeps the memory alive.
    owner: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def on_device(self) -> bool:
        return self.stream is not None

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address, and the one past the highest. Equal if there are no elements."""
        if 0 in self.shape:
            return self.address, self.address
        low, high = self.address, self.address + self.dtype.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += stride * (length - 1)
            else:
                high += stride * (length - 1)
        return low, high

    def layout(self) -> Array:
        """The same, without a hold on the memory or its library."""
        return self._replace(stream=None, library=_NO_LIBRARY, owner=None)


class Library:
    """How to read and make one library's arrays."""

    name: str
    #: Whether its arrays come by a protocol, which leaves it to us to wait for their stream.
    is_exchanged = False
    #: Whether it works on a stream that it does not name, which so cannot wait for a launch.
    hides_stream = False
    #: Whether memory that it gives out during a capture stays the graph's when it is freed.
    reserves_for_graphs = False

    def describe(self, array: Any) -> Array:
        raise TileError(
            f"{type(array).__name__} is not an array; use NumPy, torch, CuPy or numba-hip arrays, "
            "or anything that offers DLPack or `__cuda_array_interface__`"
        )

    def reader(self, known: Array, unit_axis: int | None) -> Reader | None:
        """For device arrays that can be launched on without describing them."""
        return None

    def tester(self, *known: tuple[Array, int | None]) -> Callable[..., bool] | None:
        """What a `reader` leaves out, as one function of arrays like these with their unit axes."""
        return None

    def write_marker(self) -> Callable[[Any], None] | None:
        """What tells the library that one of its arrays has been written, if it wants to know."""
        return None

    def allocator(self, known: Array, is_workspace: bool) -> tuple[str, tuple[Any, ...]]:
        """Source that makes a row-major array like `known` for a plan, and what {0}... stand for.

        It may use the {shape}, the {strides} in elements, and an array {like} on the same device.
        """
        if is_workspace:
            return "{0}({like}, {shape}, {1})", (workspace_like, known.dtype)
        return "{0}({like}, {shape}, {1}, False)", (self.new, known.dtype)

    def ordinal(self, array: Any, address: int) -> int | None:
        """The GPU that holds a device array, if the driver knows it."""
        driver = find_driver()
        return driver.ordinal_of(address) if driver and address else None

    def stated_ordinal(self, array: Any) -> int | None:
        """The GPU that the library itself says that a device array is on."""
        return None

    def new(self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Any:
        raise TileError(
            f"cannot make a new array like this {type(like).__name__}; make the result with its "
            "own library and pass it in, as `out=` for a ready kernel"
        )


class _NumPy(Library):
    name = "NumPy"

    def describe(self, array: Any) -> Array:
        if np.any(getattr(array, "_mask", False)):
            raise TileError("a kernel cannot see the array's mask; pass `.filled(...)` or `.data`")
        array = np.asarray(array)
        dtype, read_only = _dtype_of(array.dtype), not array.flags.writeable
        return Array(
            array.ctypes.data, array.shape, array.strides, dtype, read_only, None, self, array
        )

    def new(self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Any:
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)


class _Torch(Library):
    name, reserves_for_graphs = "torch", True

    def __init__(self) -> None:
        # A meta tensor has no memory. In a dry run its storage gets an address, apart from all
        # others, so that views keep their alignment and their overlaps.
        self._meta_addresses: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._unused_addresses = itertools.count(2**60, 2**40)

    def reader(self, known: Array, unit_axis: int | None) -> Reader:
        shape = "numel()," if known.ndim == 1 else "shape"  # It need not build a `torch.Size`.
        # A view of freed storage has its offset for an address, and no offset is as large as this.
        has_memory = "(({at} := {a}.data_ptr()) > 2**40 or {at} and {a}.untyped_storage().nbytes())"
        return Reader(has_memory, (), shape, "stride()", known.dtype.itemsize)

    def tester(self, *known: tuple[Array, int | None]) -> Callable[..., bool]:
        # torch.compile's own test of tensors: layout, device, dtype and chosen strides in one
        # call, which takes a third of the time of reading them.
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards(
            *[array.owner for array, _ in known],
            dynamic_dims_sizes=[[None] * array.ndim for array, _ in known],
            dynamic_dims_strides=[
                [1 if axis == unit else None for axis in range(array.ndim)] for array, unit in known
            ],
        )
        return guards.check

    def write_marker(self) -> Callable[[Any], None]:
        # Or a backward pass would use a saved tensor that has changed, without a word.
        return sys.modules["torch"].autograd.graph.increment_version

    def allocator(self, known: Array, is_workspace: bool) -> tuple[str, tuple[Any, ...]]:
        # torch.compile's own allocation takes a third of the time, but only on the current device.
        source = (
            "{0}({shape}, ({strides}), {1}) if {2}() == {3} else {4}({like}, {shape}, {5}, False)"
        )
        native, tensor = sys.modules["torch"]._C, known.owner
        allocate, current = native._dynamo.guards._empty_strided_cuda, native._cuda_getDevice
        return source, (allocate, tensor.dtype, current, tensor.device.index, self.new, known.dtype)

    def describe(self, tensor: Any) -> Array:
        torch, place = sys.modules["torch"], tensor.device
        is_imagined = place.type == "meta" and current_dry_run.get()
        if place.type not in ("cpu", "cuda") and not is_imagined:
            raise TileError(f"the tensor is on '{place}'; move it with `.cpu()` or `.cuda()`")
        if tensor.is_neg():
            raise TileError("the tensor is negated lazily; call `.resolve_neg()` on it first")
        try:
            address = self._meta_address(tensor) if is_imagined else tensor.data_ptr()
            strides = tensor.stride()
        except RuntimeError:
            address = strides = 0
        if tensor.layout != torch.strided or (not address and tensor.numel()):
            raise TileError(
                f"this {type(tensor).__name__} ({tensor.layout}) has no dense memory of its own; "
                "if its storage was not freed, use `.to_dense()` or `.to_local()`, and under "
                "torch.compile `register_torch_op`"
            )
        dtype = _dtype_of(str(tensor.dtype).removeprefix("torch."))
        strides = tuple(stride * dtype.itemsize for stride in strides)
        # The public `current_stream()` builds an object, which takes longer than a whole launch.
        on_gpu = place.type == "cuda"
        stream = partial(torch._C._cuda_getCurrentRawStream, place.index) if on_gpu else None
        array = Array(address, tuple(tensor.shape), strides, dtype, False, stream, self, tensor)
        needed = array.extent[1] - address + tensor.storage_offset() * dtype.itemsize
        if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
            raise TileError(
                f"the tensor needs {needed} bytes of storage, and has {held}: it was freed or "
                "shrunk, as FSDP does with parameters; gather the tensor first"
            )
        return array

    def _meta_address(self, tensor: Any) -> int:
        if (storage := tensor.untyped_storage()) not in self._meta_addresses:
            self._meta_addresses[storage] = next(self._unused_addresses)
        return self._meta_addresses[storage] + tensor.storage_offset() * tensor.element_size()

    def stated_ordinal(self, tensor: Any) -> int:
        return tensor.device.index

    def new(self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Any:
        torch = sys.modules["torch"]
        make = torch.zeros if zeroed else torch.empty
        return make(shape, dtype=_torch_dtype(dtype), device=like.device)


@cache
def _torch_dtype(dtype: DType) -> Any:
    if not hasattr(torch := sys.modules["torch"], dtype.name):
        raise TileError(f"torch has no dtype {dtype.name}; use NumPy arrays or another dtype")
    return getattr(torch, dtype.name)


class _CuPy(Library):
    name = "CuPy"

    def reader(self, known: Array, unit_axis: int | None) -> Reader:
        placed = "(memory := {a}.data).device_id == {1} and ({at} := memory.ptr)"
        condition = f"{_has_elements(known, unit_axis)} and {placed}"
        return Reader(condition, (known.dtype, known.owner.data.device_id))

    def describe(self, array: Any) -> Array:
        current, ordinal = sys.modules["cupy"].cuda.get_current_stream, array.data.device_id
        geometry = array.data.ptr, array.shape, array.strides, _dtype_of(array.dtype)
        return Array(*geometry, False, lambda: current(ordinal).ptr, self, array)

    def stated_ordinal(self, array: Any) -> int:
        return array.data.device_id

    def new(self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Any:
        cupy = sys.modules["cupy"]
        with like.device:
            return cupy.zeros(shape, dtype) if zeroed else cupy.empty(shape, dtype)


class _NumbaHip(Library):
    name = "numba-hip"

    def __init__(self) -> None:
        # Reaching an array's device and address takes microseconds, and neither can change.
        self._places: WeakKeyDictionary[Any, tuple[int | None, int]] = WeakKeyDictionary()

    def reader(self, known: Array, unit_axis: int | None) -> Reader:
        placed = "(place := {1}({a}))[0] == {2} and {a}.stream is {3} and ({at} := place[1])"
        constants = known.dtype, self._place, self._place(known.owner)[0], known.owner.stream
        return Reader(f"{_has_elements(known, unit_axis)} and {placed}", constants)

    def _place(self, array: Any) -> tuple[int | None, int]:
        place = self._places.get(array)
        if place is None:
            address = int(array.device_ctypes_pointer or 0) if array.size else 0
            place = self._places[array] = self.ordinal(array, address), address
        return place

    def ordinal(self, array: Any, address: int) -> int | None:
        # Memory that numba-hip only wraps is filed under whichever device was current.
        if address and getattr(array.gpu_data.owner, "is_managed", False):
            return array.gpu_data.context.device.id
        return super().ordinal(array, address)

    def describe(self, array: Any) -> Array:
        geometry = self._place(array)[1], array.shape, array.strides, _dtype_of(array.dtype)
        return Array(*geometry, False, _always(int(array.stream)), self, array)

    def new(self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Any:
        hip, driver = sys.modules["numba.hip"], find_driver()
        assert driver is not None
        refuse_in_capture(
            [plain_handle(int(like.stream))],
            "numba-hip would allocate from the driver",
            "make the array before the capture, and pass it as `out=` to a ready kernel",
        )
        ordinal, _ = self._place(like)
        device = driver.devices[driver.current_ordinal() if ordinal is None else ordinal]
        with driver.using(device.ordinal):
            array = hip.device_array(shape, dtype, stream=like.stream)
        if zeroed and array.size:
            device.zero(self.describe(array).address, array.nbytes, int(like.stream))
        return array


DLPACK_IN_CAPTURE = (
    "a launch on an array that comes by DLPack must wait for the GPU",
    "convert it before the capture, as with `torch.from_dlpack`",
)


class _DLPack(Library):
    name, is_exchanged, hides_stream = "DLPack", True, True

    def describe(self, array: Any) -> Array:
        refuse_in_capture((), *DLPACK_IN_CAPTURE)  # The export itself may wait.
        found = dlpack.read(array)
        strides = _byte_strides(found.shape, found.strides, found.dtype)
        geometry = found.address, found.shape, strides, found.dtype
        # The exporter has made the default stream wait for its own.
        stream = _always(0) if found.on_device else None
        return Array(*geometry, found.read_only, stream, self, found.capsule)


class _ArrayInterface(Library):
    name, is_exchanged = "__cuda_array_interface__", True

    def describe(self, array: Any) -> Array:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TileError("the array has a mask; fill its masked elements and pass its data")
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
        if not address and 0 not in shape:
            raise TileError("the array has elements, but no memory: its address is null")
        dtype = as_dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or _byte_strides(shape, None, dtype))
        stream = _always(interface.get("stream") or 0)
        return Array(address or 0, shape, strides, dtype, read_only, stream, self, array)


#: Libraries by their arrays' base class, and then by a protocol that the arrays offer.
_BY_CLASS = (
    ("numpy", "ndarray", _NumPy()),
    ("builtins", "memoryview", _NumPy()),
    ("torch", "Tensor", _Torch()),
    ("cupy", "ndarray", _CuPy()),
    ("numba.hip.hipdrv.devicearray", "DeviceNDArray", _NumbaHip()),
)
_BY_PROTOCOL = (
    ("__dlpack__", _DLPack()),
    ("__cuda_array_interface__", _ArrayInterface()),
    ("__array_interface__", _NumPy()),
)
_NO_LIBRARY = Library()


def library_of(array: Any) -> Library | None:
    """The library that can read `array`, if it is one."""
    known = _library_of_class(array.__class__)
    if known or isinstance(array, type):  # `np.float32` itself has the protocols' attributes.
        return known
    return next((found for name, found in _BY_PROTOCOL if hasattr(array, name)), None)


@cache
def _library_of_class(kind: Any) -> Library | None:
    for module, name, library in _BY_CLASS:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return library
    return None


def describe(array: Any) -> Array:
    """The address, shape, strides and dtype of any array that a kernel can take.

    The result may stand for the array in this module's functions, and in `target_for` and its kin.
    """
    if type(array) is Array:
        return array
    return (library_of(array) or _NO_LIBRARY).describe(array)


def empty_like(array: Any, shape: Sequence[int] | int | None = None, dtype: Any = None) -> Any:
    """A new row-major array of the same library, on the same device."""
    return _new(array, shape, dtype, zeroed=False)


def zeros_like(array: Any, shape: Sequence[int] | int | None = None, dtype: Any = None) -> Any:
    """`empty_like`, zeroed in the order of the stream that a launch on it would use."""
    return _new(array, shape, dtype, zeroed=True)


def workspace_like(array: Any, shape: Sequence[int], dtype: DType) -> Any:
    """`empty_like`, for an array that its maker drops while a captured graph may still use it."""
    workspace, like = empty_like(array, shape, dtype), describe(array)
    if like.stream and not like.library.reserves_for_graphs and is_captured(like.stream()):
        _captured_workspaces.append(workspace)
    return workspace


def _new(array: Any, shape: Any, dtype: Any, zeroed: bool) -> Any:
    like = describe(array)
    lengths = like.shape if shape is None else integers(shape)
    if lengths is None:
        raise TileError(f"a shape is an integer or a tuple of them, not {shape!r}")
    if min(lengths, default=0) < 0:
        raise TileError(f"the shape {lengths} has a negative length")
    dtype = like.dtype if dtype is None else as_dtype(dtype)
    return like.library.new(like.owner if array is like else array, lengths, dtype, zeroed)


def _has_elements(known: Array, unit_axis: int | None) -> str:
    """The part of a `Reader`'s condition for arrays with NumPy's attributes. {0} is the dtype."""
    unit = "" if unit_axis is None else f" and {{a}}.strides[{unit_axis}] == {known.dtype.itemsize}"
    return "{a}.dtype == {0}" + unit


def _always(stream: int) -> Callable[[], int]:
    return partial(int, plain_handle(stream))


def _byte_strides(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: DType
) -> tuple[int, ...]:
    """From strides in elements, where None stands for row-major."""
    if strides is None:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(stride * dtype.itemsize for stride in strides)
