"""As much of torch as a launch sees, on the copy of HIP in the folder `lib` beside this file.

It allocates as torch does with `backend:cudaMallocAsync`.
"""

import copy
import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

hip = ctypes.CDLL(str(Path(__file__).with_name("lib") / "libamdhip64.so"))
strided, float32 = "strided", "float32"
_current = [0]


def is_grad_enabled():
    return True


def _call(function, *args):
    status = getattr(hip, function)(*map(ctypes.c_size_t, args))
    assert status == 0, f"{function} gave {status}"


class Tensor:
    device, layout, is_cpu = SimpleNamespace(type="cuda", index=0), strided, False
    requires_grad = False

    def __init__(self, shape, dtype):
        self._like, address = np.empty(shape, dtype), ctypes.c_size_t()
        self.shape, self.dtype = self._like.shape, str(self._like.dtype)
        _call("hipMallocAsync", ctypes.addressof(address), self._like.nbytes, _current[-1])
        self._address = address.value
        self._storage = SimpleNamespace(start=self._address, nbytes=self._like.nbytes.__int__)

    def data_ptr(self):
        return self._address

    def untyped_storage(self):
        return self._storage

    def storage_offset(self):
        return (self._address - self._storage.start) // self._like.itemsize

    def numel(self):
        return self._like.size

    def __getitem__(self, index):
        view = copy.copy(self)
        view._like = self._like[index]
        view.shape = view._like.shape
        view._address += view._like.ctypes.data - self._like.ctypes.data
        return view

    def stride(self):
        return tuple(stride // self._like.itemsize for stride in self._like.strides)

    def is_neg(self):
        return False

    def cuda(self):
        return self

    cpu = cuda

    def numpy(self):
        _call("hipDeviceSynchronize")
        low, high = np.lib.array_utils.byte_bounds(self._like)
        _call("hipMemcpyDtoH", low, self._address, high - low)
        return self._like.copy()


def empty(shape, dtype, device):
    return Tensor(shape, dtype)


def _empty_strided(shape, strides, dtype):
    made = Tensor(shape, dtype)
    assert made.stride() == strides
    return made


def tensor(array):
    made = Tensor(array.shape, array.dtype)
    _call("hipMemcpyHtoD", made.data_ptr(), array.ctypes.data, array.nbytes)
    return made


class _TensorGuards:
    def __init__(self, *known, dynamic_dims_sizes, dynamic_dims_strides):
        self.dtypes, self.strides = [each.dtype for each in known], dynamic_dims_strides

    def check(self, *tensors):
        return all(
            (tensor.dtype, len(tensor.shape)) == (dtype, len(strides))
            and all(
                fixed in (None, own) for fixed, own in zip(strides, tensor.stride(), strict=True)
            )
            for tensor, dtype, strides in zip(tensors, self.dtypes, self.strides, strict=True)
        )


class CUDAGraph(ctypes.c_size_t):
    def replay(self):
        _call("hipGraphLaunch", self.value, _current[-1])


@contextmanager
def _graph(graph, capture_error_mode="global"):
    stream = ctypes.c_size_t()
    _call("hipStreamCreateWithFlags", ctypes.addressof(stream), 1)
    _call("hipStreamBeginCapture", stream.value, 0)
    _current.append(stream.value)
    try:
        yield
    finally:
        _call("hipStreamEndCapture", _current.pop(), ctypes.addressof(graph))


cuda = sys.modules[f"{__name__}.cuda"] = SimpleNamespace(
    CUDAGraph=CUDAGraph,
    graph=_graph,
    is_initialized=lambda: True,
    current_stream=lambda: SimpleNamespace(cuda_stream=_current[-1]),
)
autograd = SimpleNamespace(
    graph=SimpleNamespace(increment_version=lambda tensor: None),
    forward_ad=SimpleNamespace(_current_level=-1),
)
compiler = SimpleNamespace(is_dynamo_compiling=lambda: False)
_C = SimpleNamespace(
    _cuda_getCurrentRawStream=lambda ordinal: _current[-1],
    _len_torch_dispatch_stack=lambda: 0,
    _dispatch_tls_is_dispatch_key_included=lambda key: False,
    DispatchKey=SimpleNamespace(PreDispatch=None),
    _are_functorch_transforms_active=lambda: False,
    _is_tracing=lambda: False,
    _cuda_getDevice=lambda: 0,
    _dynamo=SimpleNamespace(
        guards=SimpleNamespace(TensorGuards=_TensorGuards, _empty_strided_cuda=_empty_strided)
    ),
)
