"""What this machine has: a toolchain for each target, and perhaps a GPU.

Absent and broken are kept apart. What is absent is done without; what is broken is reported.
"""

from __future__ import annotations

import os
from functools import cache

from cktile_jit.backends import rocm
from cktile_jit.backends.driver import Device, Driver
from cktile_jit.backends.toolchain import Toolchain
from cktile_jit.errors import TileError
from cktile_jit.families.schema.family import AMDGCN
from cktile_jit.forks import delaying_forks
from cktile_jit.targets import Target

AMD_DEVICE_FILE, NVIDIA_DEVICE_FILE = "/dev/kfd", "/dev/nvidiactl"
_NO_AMD_DEVICE = f"there is no AMD device ({AMD_DEVICE_FILE}, from the amdgpu driver)"


def find_toolchain(target: Target) -> Toolchain:
    """numba-hip's for AMD targets where it is installed beside ROCm, and otherwise llvmlite."""
    asked = os.environ.get("CKTILE_TOOLCHAIN")
    if asked not in (None, "", "llvmlite", "numba-hip"):
        raise TileError(
            f"CKTILE_TOOLCHAIN is {asked!r}; use 'numba-hip' or 'llvmlite', or unset it"
        )
    if target.triple != AMDGCN or asked == "llvmlite":
        return _llvmlite()
    if missing := _missing_for_hip():
        if asked:
            raise TileError(f"CKTILE_TOOLCHAIN asks for numba-hip, but {missing}")
        return _llvmlite()
    return _numba_hip()


@cache
@delaying_forks()
def find_driver() -> Driver | None:
    """The driver that has a GPU to offer."""
    for start in (_hip, _cuda):
        driver = start()
        if driver and driver.devices:
            return driver
    return None


def find_assembler(target: Target) -> Device | None:
    """The current device, if it can turn `target`'s PTX into machine code.

    No other is tried, since touching a device starts a context on it.
    """
    if not os.path.exists(NVIDIA_DEVICE_FILE) or not (driver := find_driver()):
        return None
    device = driver.devices[driver.current_ordinal()]
    return device if device.identity[1] == target.name else None


def why_no_gpu() -> str:
    """What is missing, and how to get it."""
    if os.path.exists(NVIDIA_DEVICE_FILE):
        if not _installed("cuda-bindings"):
            return (
                'cuda-bindings is not installed (`pip install ".[cuda]"` in the project\'s folder)'
            )
        return "CUDA sees no device (check CUDA_VISIBLE_DEVICES and `nvidia-smi`)"
    reasons = [_missing_to_launch()]
    if not os.path.exists(AMD_DEVICE_FILE):
        reasons.insert(0, _NO_AMD_DEVICE)
    elif not reasons[0]:
        return "HIP sees no device (check HIP_VISIBLE_DEVICES, and that you are in group `render`)"
    return "; ".join(filter(None, reasons))


@cache
def _missing_for_hip() -> str:
    return _missing(has_rocm=bool(rocm.location()))


def _missing_to_launch() -> str:
    """A launch needs only HIP of ROCm, and torch's copy will do."""
    return _missing(has_rocm=bool(rocm.location() or rocm.shared_runtime()))


def _missing(has_rocm: bool) -> str:
    lacks = []
    if not has_rocm:
        lacks.append("ROCm is not installed (see rocm.docs.amd.com, or set ROCM_PATH)")
    if not _installed("numba-hip"):
        lacks.append(
            'numba-hip is not installed (`pip install ".[rocm]"` in the project\'s folder)'
        )
    return "; ".join(lacks)


def _installed(distribution: str) -> bool:
    """By the distribution's name: numba-hip brings a `cuda.bindings` that is not NVIDIA's."""
    return rocm.installed_version(distribution) is not None


def _broken_rocm(error: Exception, way_round: str) -> TileError:
    besides = "" if os.path.exists(AMD_DEVICE_FILE) else f" Besides, {_NO_AMD_DEVICE}."
    return TileError(
        f"ROCm ({rocm.location() or rocm.shared_runtime()}) and numba-hip are installed but do not "
        f"work: {type(error).__name__}: {str(error).rstrip('.')}.{besides} {rocm.advice()}; "
        f"meanwhile, {way_round}"
    )


@cache
def _llvmlite() -> Toolchain:
    from cktile_jit.backends.llvmlite_toolchain import LlvmliteToolchain

    return LlvmliteToolchain()


@cache
def _numba_hip() -> Toolchain:
    from cktile_jit.backends.numba_hip_toolchain import NumbaHipToolchain

    way_round = "CKTILE_TOOLCHAIN=llvmlite compiles without it"
    return NumbaHipToolchain(lambda error: _broken_rocm(error, way_round))


def _hip() -> Driver | None:
    if _missing_to_launch():
        return None
    try:
        from cktile_jit.backends.hip_driver import HipDriver

        return HipDriver()
    except (ImportError, OSError, RuntimeError) as error:
        raise _broken_rocm(error, "`with ck.simulate(target)` runs without it") from error


def _cuda() -> Driver | None:
    if not _installed("cuda-bindings"):
        return None
    try:
        from cktile_jit.backends.cuda_driver import CudaDriver

        return CudaDriver()
    except (ImportError, OSError, RuntimeError, TileError) as error:
        if not os.path.exists(NVIDIA_DEVICE_FILE):
            return None  # torch installs the bindings on machines with no NVIDIA driver too.
        cause = str(getattr(error, "message", error)).rstrip(".")
        raise TileError(
            f"there is an NVIDIA GPU, but its driver does not load: {cause}. Repair the driver; "
            "meanwhile, `with ck.simulate(target)` runs without it"
        ) from error
