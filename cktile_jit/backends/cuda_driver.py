"""NVIDIA GPUs, through cuda-bindings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from cuda.bindings import driver as cuda

from cktile_jit.backends.driver import Driver, Function
from cktile_jit.backends.toolchain import Resources
from cktile_jit.errors import TileError

_ABSENT = (cuda.CUresult.CUDA_ERROR_NO_DEVICE, cuda.CUresult.CUDA_ERROR_STUB_LIBRARY)
_DEVICE, _FUNCTION = cuda.CUdevice_attribute, cuda.CUfunction_attribute
_JIT = cuda.CUjit_option
#: Room for what the driver's assembler has to say against a kernel.
_LOG_BYTES = 2048


class CudaDriver(Driver):
    name = "CUDA"
    api = cuda
    extra_end = 0
    functions: ClassVar[Mapping[str, str]] = {
        "start": "cuInit",
        "count": "cuDeviceGetCount",
        "name": "cuDeviceGetName",
        "device_attribute": "cuDeviceGetAttribute",
        "retain": "cuDevicePrimaryCtxRetain",
        "set_context": "cuCtxSetCurrent",
        "load": "cuModuleLoadDataEx",
        "find": "cuModuleGetFunction",
        "get_attribute": "cuFuncGetAttribute",
        "set_attribute": "cuFuncSetAttribute",
        "launch": "cuLaunchKernel",
        "allocate": "cuMemAlloc",
        "free": "cuMemFree",
        "copy_in": "cuMemcpyHtoD",
        "copy_in_on_stream": "cuMemcpyHtoDAsync",
        "copy_out": "cuMemcpyDtoH",
        "copy_out_on_stream": "cuMemcpyDtoHAsync",
        "copy": "cuMemcpyDtoDAsync",
        "fill": "cuMemsetD8Async",
        "synchronize_device": "cuCtxSynchronize",
        "synchronize_stream": "cuStreamSynchronize",
        "is_capturing": "cuStreamIsCapturing",
        "create_event": "cuEventCreate",
        "destroy_event": "cuEventDestroy",
        "record_event": "cuEventRecord",
        "synchronize_event": "cuEventSynchronize",
        "wait_event": "cuStreamWaitEvent",
        "elapsed": "cuEventElapsedTime",
    }

    def __init__(self) -> None:
        self._contexts: dict[int, Any] = {}
        if cuda.cuInit(0)[0] in _ABSENT:
            super().__init__(0)
        else:
            self.call("start", 0, doing="to start")
            super().__init__(self.call("count", doing="to count the GPUs"))

    def take_error(self, status: Any) -> str:
        return (cuda.cuGetErrorString(status)[1] or b"no description").decode()

    def identify(self, ordinal: int) -> tuple[str, str]:
        doing = f"to describe device {ordinal}"
        major, minor = (
            self.call("device_attribute", attribute, ordinal, doing=doing)
            for attribute in (
                _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = self.call("name", 256, ordinal, doing=doing).partition(b"\0")[0]
        return name.decode(), f"sm_{major}{minor}"

    def current_ordinal(self) -> int:
        _, context = cuda.cuCtxGetCurrent()
        return int(cuda.cuCtxGetDevice()[1] or 0) if int(context or 0) else 0

    def ordinal_of(self, address: int) -> int | None:
        attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cuda.cuPointerGetAttribute(attribute, address)
        return None if status else int(ordinal)

    @contextmanager
    def using(self, ordinal: int) -> Iterator[None]:
        doing = f"to select device {ordinal}"
        if ordinal not in self._contexts:
            self._contexts[ordinal] = self.call("retain", ordinal, doing=doing)
        _, before = cuda.cuCtxGetCurrent()
        self.call("set_context", self._contexts[ordinal], doing=doing)
        try:
            yield
        finally:
            # A new thread has no context, and keeps device 0's, as it would under CUDA's runtime.
            if before is not None and (int(before) or ordinal):
                cuda.cuCtxSetCurrent(before)

    def load(self, code: bytes, name: str, lds_bytes: int) -> tuple[Any, int]:
        doing = f"to load {name}"
        log = bytearray(_LOG_BYTES)
        options = [_JIT.CU_JIT_ERROR_LOG_BUFFER, _JIT.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            module = self.call("load", code + b"\0", 2, options, [log, len(log)], doing=doing)
        except TileError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise TileError(f"{error.message}\n{said}".strip()) from None
        handle = self.call("find", module, name.encode(), doing=doing)
        # Only shared memory that is sized at launch, and asked for like this, may pass 48 KiB.
        limit = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("set_attribute", handle, limit, lds_bytes, doing=doing)
        return handle, lds_bytes

    def resources(self, function: Function) -> Resources:
        """Local memory counts as spilled words."""
        registers, local_bytes = (
            function.device.call("get_attribute", what, function.handle, doing="to count registers")
            for what in (
                _FUNCTION.CU_FUNC_ATTRIBUTE_NUM_REGS,
                _FUNCTION.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
            )
        )
        return Resources(registers, 0, 0, local_bytes // 4, local_bytes)
