"""As much of CuPy as a launch sees, on the copy of HIP in the folder `lib` beside this file."""

import ctypes
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

hip = ctypes.CDLL(str(Path(__file__).with_name("lib") / "libamdhip64.so.7"))
current = SimpleNamespace(ptr=0)
cuda = SimpleNamespace(get_current_stream=lambda ordinal: current)


def _call(function, *args):
    status = getattr(hip, function)(*map(ctypes.c_size_t, args))
    assert status == 0, f"{function} gave {status}"


class ndarray:
    device = nullcontext()

    def __init__(self, shape, dtype):
        self._like, address = np.empty(shape, dtype), ctypes.c_size_t()
        self.shape, self.strides, self.dtype = shape, self._like.strides, self._like.dtype
        _call("hipMalloc", ctypes.addressof(address), self._like.nbytes)
        self.data = SimpleNamespace(ptr=address.value, device_id=0)

    def get(self):
        _call("hipDeviceSynchronize")
        _call("hipMemcpyDtoH", self._like.ctypes.data, self.data.ptr, self._like.nbytes)
        return self._like.copy()


empty = ndarray


def asarray(array):
    made = ndarray(array.shape, array.dtype)
    _call("hipMemcpyHtoD", made.data.ptr, array.ctypes.data, array.nbytes)
    return made
