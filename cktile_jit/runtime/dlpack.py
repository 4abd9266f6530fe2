"""Reads a DLPack capsule. It is left unconsumed, so that dropping it releases the tensor."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from cktile_jit.dtypes import BY_NAME, DType
from cktile_jit.errors import TileError

#: `DLDeviceType`: the CPU and pinned memory; CUDA, ROCm and managed memory.
_HOST, _DEVICE = (1, 3, 11), (2, 10, 13)
#: `DLDataTypeCode`, as the names that a width completes.
_TYPE_CODES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    6: "bool",
    10: "float{}_e4m3fn",
    11: "float{}_e4m3fnuz",
    12: "float{}_e5m2",
    13: "float{}_e5m2fnuz",
    14: "float{}_e8m0fnu",
}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    address: int
    shape: tuple[int, ...]
    #: In elements; None for row-major.
    strides: tuple[int, ...] | None
    dtype: DType
    read_only: bool
    on_device: bool
    capsule: Any


def read(array: Any) -> Exported:
    """Export `array`, ready for use on the default stream."""
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1))
        except TypeError:  # An exporter from before version 1.
            capsule = array.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise TileError(f"this {type(array).__name__} refuses DLPack export: {error}") from None

    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(pointer)
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor, flags = _Tensor.from_address(pointer), 0

    if tensor.device_type not in _HOST + _DEVICE:
        raise TileError(
            f"the array is on DLPack device type {tensor.device_type}; "
            "move it to the CPU or to an AMD or NVIDIA GPU"
        )
    dtype = BY_NAME.get(_TYPE_CODES.get(tensor.code, "").format(tensor.bits))
    if dtype is None or tensor.lanes != 1 or tensor.bits != 8 * dtype.itemsize:
        raise TileError(
            f"DLPack type code {tensor.code} with {tensor.lanes} lanes of {tensor.bits} bits is "
            f"not a supported dtype; use one of {', '.join(BY_NAME)}"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if not tensor.data and 0 not in shape:
        raise TileError("the array has elements, but no memory: its address is null")
    return Exported(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=shape,
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=dtype,
        # What a kernel wrote to a copy would be lost.
        read_only=bool(flags & (_READ_ONLY | _COPIED)),
        on_device=tensor.device_type in _DEVICE,
        capsule=capsule,
    )
