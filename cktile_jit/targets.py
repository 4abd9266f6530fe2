"""The target table: all that differs between GPUs, as data."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from cktile_jit.errors import TileError

KIB = 1024
#: On every target, the unit that holds a block has four SIMDs (NVIDIA's SM partitions).
SIMDS = 4


@dataclass(frozen=True)
class ComputeUnit:
    """What the blocks on one unit share."""

    name: str
    #: For each SIMD. Vector registers are counted for one lane, and given out in granules.
    wave_slots: int
    vgprs: int
    vgpr_granule: int
    lds_bytes: int
    lds_granule: int
    #: For each SIMD, where waves draw them from a pool.
    sgprs: int | None = None
    #: Where there are fewer than the waves would allow.
    block_slots: int | None = None
    #: What the system takes for each block.
    lds_reserved: int = 0


# AMD's figures are those of LLVM's AMDGPU back end, and NVIDIA's those of CUDA's occupancy
# calculator. On RDNA a block may use both compute units of a workgroup processor.
_CU = ComputeUnit("CU", 8, 512, 8, 64 * KIB, 512, sgprs=800)
_WGP = ComputeUnit("WGP", 16, 1024, 16, 128 * KIB, 512)
_SM = ComputeUnit("SM", 16, 512, 8, 164 * KIB, 128, block_slots=32, lds_reserved=KIB)


@dataclass(frozen=True, repr=False)
class Target:
    """One GPU architecture, such as gfx942.

    `wave_size` is the number of lanes in a wave, and `lds_bytes` the most LDS that a block may
    have. `features` names the instructions that it has, and `unit` what the blocks on one compute
    unit share, from which a report works out the occupancy.
    """

    name: str
    family: str
    triple: str
    wave_size: int
    lds_bytes: int
    features: frozenset[str]
    #: The fourth word of a buffer descriptor, on targets with the feature "buffer".
    buffer_flags: int = 0
    #: The cache policy of a buffer access with the hint "streaming", with "bypass", and if atomic.
    cache_policies: tuple[int, int, int] = (0, 0, 0)
    max_block_size: int = 1024
    unit: ComputeUnit = _CU

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)  # Caches on the way to a launch hash it, and all fields take long.


AMDGCN, NVPTX = "amdgcn-amd-amdhsa", "nvptx64-nvidia-cuda"


def _family(
    name: str, triple: str, wave_size: int, lds_kib: int, *buffers: Any, has: str
) -> Target:
    # A family's name is a feature too, for the instructions that it shares with no other.
    features = frozenset((name, *has.split()))
    return Target("", name, triple, wave_size, lds_kib * KIB, features, *buffers)


_CDNA = "amdgcn scalar_registers buffer lds_dma buffer_add_f16 buffer_add_f64"
_MI300 = f"{_CDNA} mfma_mi300 atomic_bf16 late_store_data"
_RDNA = "amdgcn scalar_registers buffer dpp_xmask permlanex16 half_registers"
_RECENT = "fp8_ocp nan_minmax buffer_add_bf16"
_PTX = "ptx independent_lanes mma_sync ldmatrix cp_async cvt_bf16 bf16x2 nan_minmax"

# fmt: off
_CDNA2 = _family("cdna2", AMDGCN, 64, 64, 0x00020000, (3, 1, 0), has=_CDNA)
_CDNA3 = _family("cdna3", AMDGCN, 64, 64, 0x00020000, (2, 17, 0), has=f"{_MI300} fp8_fnuz")
_CDNA4 = _family("cdna4", AMDGCN, 64, 160, 0x00020000, (2, 17, 0),
                 has=f"{_MI300} {_RECENT} cvt_bf16 permlane_swap ds_read_tr lds_dma_x4 "
                     "fp8_from_vgprs cvt_scale")
_RDNA3 = _family("rdna3", AMDGCN, 32, 64, 0x31004000, (2, 1, 0), has=_RDNA)
_RDNA4 = _family("rdna4", AMDGCN, 32, 64, 0x31004000, (1, 16, 16),
                 has=f"{_RDNA} {_RECENT} atomic_bf16 buffer_add_f16 global_load_tr "
                     "packed_block_ids")
_AMPERE = _family("ampere", NVPTX, 32, 99, has=_PTX)
_HOPPER = _family("hopper", NVPTX, 32, 227, has=f"{_PTX} atomic_bf16 cvt_fp8x2 wgmma")
# fmt: on

_LARGE_WGP = replace(_WGP, vgprs=1536, vgpr_granule=24)
_SMALL_SM = replace(_SM, wave_slots=12, block_slots=16, lds_bytes=100 * KIB)

TARGETS: dict[str, Target] = {
    name: replace(family, name=name, unit=unit)
    for names, family, unit in (
        ("gfx90a", _CDNA2, _CU),
        ("gfx942", _CDNA3, _CU),
        ("gfx950", _CDNA4, replace(_CU, lds_bytes=160 * KIB, lds_granule=1280)),
        ("gfx1100 gfx1101", _RDNA3, _LARGE_WGP),
        ("gfx1102 gfx1103 gfx1150 gfx1152 gfx1153", _RDNA3, _WGP),
        ("gfx1151", _RDNA3, _LARGE_WGP),
        ("gfx1200 gfx1201", _RDNA4, _LARGE_WGP),
        ("sm_80", replace(_AMPERE, lds_bytes=163 * KIB), _SM),
        ("sm_86", _AMPERE, _SMALL_SM),
        ("sm_87", replace(_AMPERE, lds_bytes=163 * KIB), replace(_SMALL_SM, lds_bytes=164 * KIB)),
        ("sm_89", _AMPERE, replace(_SMALL_SM, block_slots=24)),
        ("sm_90", _HOPPER, replace(_SM, lds_bytes=228 * KIB)),
    )
    for name in names.split()
}

_current: ContextVar[Target | None] = ContextVar("target", default=None)


def get_target(target: str | Target) -> Target:
    """The target of this name. A device's own, such as `gfx942:sramecc+:xnack-`, will do."""
    if isinstance(target, Target):
        return target
    found = TARGETS.get(str(target).partition(":")[0].strip().lower())
    if found is None:
        raise TileError(f"unknown target {reprlib.repr(target)}; use one of {', '.join(TARGETS)}")
    return found


def targets_with(*features: str) -> list[str]:
    """The names of the targets that have any of `features`."""
    return [name for name, target in TARGETS.items() if not target.features.isdisjoint(features)]


def current_target() -> Target | None:
    """The target of the kernel being staged, or else of the enclosing `simulate`."""
    return _current.get()


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Make `target` the current one."""
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)
