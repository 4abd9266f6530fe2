"""As much of CuPy as a launch sees, on the copy of HIP in the folder `lib` beside this file."""

import ctypes
import sys
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

hip = ctypes.CDLL(str(Path(__file__).with_name("lib") / "libamdhip64.so.7"))
_current = [SimpleNamespace(ptr=0)]
#: Freed memory by size. As CuPy's pool, it knows nothing of graphs.
_pool = defaultdict(list)


def _call(function, *args):
    status = getattr(hip, function)(*map(ctypes.c_size_t, args))
    assert status == 0, f"{function} gave {status}"


class ndarray:
    device = nullcontext()

    def __init__(self, shape, dtype):
        self._like, address = np.empty(shape, dtype), ctypes.c_size_t()
        self.shape, self.strides, self.dtype = shape, self._like.strides, self._like.dtype
        if not (freed := _pool[self._like.nbytes]):
            _call("hipMallocAsync", ctypes.addressof(address), self._like.nbytes, 0)
        self.data = SimpleNamespace(ptr=address.value or freed.pop(), device_id=0)

    def __del__(self):
        _pool[self._like.nbytes].append(self.data.ptr)

    def get(self):
        _call("hipDeviceSynchronize")
        _call("hipMemcpyDtoH", self._like.ctypes.data, self.data.ptr, self._like.nbytes)
        return self._like.copy()


empty = ndarray


def asarray(array):
    made = ndarray(array.shape, array.dtype)
    _call("hipMemcpyHtoD", made.data.ptr, array.ctypes.data, array.nbytes)
    return made


class Stream:
    def __init__(self, non_blocking):
        handle = ctypes.c_size_t()
        _call("hipStreamCreateWithFlags", ctypes.addressof(handle), non_blocking)
        self.ptr = handle.value

    def __enter__(self):
        _current.append(self)
        return self

    def __exit__(self, *error):
        _current.pop()

    def begin_capture(self):
        _call("hipStreamBeginCapture", self.ptr, 2)

    def end_capture(self):
        graph = ctypes.c_size_t()
        _call("hipStreamEndCapture", self.ptr, ctypes.addressof(graph))
        return SimpleNamespace(launch=lambda: _call("hipGraphLaunch", graph.value, self.ptr))


cuda = sys.modules[f"{__name__}.cuda"] = SimpleNamespace(
    Stream=Stream, get_current_stream=lambda ordinal: _current[-1]
)
