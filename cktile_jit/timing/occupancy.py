"""How many blocks of a kernel fit on a compute unit at once, and which resource runs out first."""

from __future__ import annotations

from dataclasses import dataclass

from cktile_jit.backends.toolchain import Resources
from cktile_jit.families.schema.machine import SIMDS
from cktile_jit.targets import Target


@dataclass(frozen=True)
class Occupancy:
    """How many blocks of a kernel run at once on one compute unit, which has four SIMDs.

    The rules are those of LLVM's AMDGPU back end, and of NVIDIA's `cuda_occupancy.h`; their figures
    are in `target.unit`. The result may be less than LLVM's `; Occupancy` comment, because LDS is
    rounded up to granules and only whole blocks count. For example, 80 VGPRs allow six waves on a
    SIMD of gfx942, but blocks of 16 waves fill only four.
    """

    #: "CU", "WGP" or "SM".
    unit: str
    blocks: int
    waves_per_simd: float
    max_waves_per_simd: int
    #: The blocks that each resource would allow by itself.
    limits: dict[str, int]
    #: "wave slots" means that the unit is full, so saving registers or LDS would add no wave.
    limited_by: tuple[str, ...]
    #: True where the registers are unknown, which may allow fewer blocks.
    upper_bound: bool

    def __str__(self) -> str:
        return (
            f"{'at most ' * self.upper_bound}{self.waves_per_simd:g} of {self.max_waves_per_simd} "
            f"waves per SIMD ({self.blocks} block{'s' * (self.blocks != 1)} per {self.unit}), "
            f"limited by {' and '.join(self.limited_by)}"
        )


def occupancy(target: Target, block_size: int, lds_bytes: int, resources: Resources) -> Occupancy:
    unit, waves = target.unit, -(-block_size // target.wave_size)
    per_simd = {"wave slots": unit.wave_slots}
    if resources.vgprs:
        per_simd["VGPRs"] = unit.vgprs // _round_up(resources.vgprs, unit.vgpr_granule)
    if resources.sgprs and unit.sgprs:
        per_simd["SGPRs"] = unit.sgprs // resources.sgprs
    limits = {resource: fitting * SIMDS // waves for resource, fitting in per_simd.items()}
    if lds_bytes:
        limits["LDS"] = unit.lds_bytes // _round_up(lds_bytes + unit.lds_reserved, unit.lds_granule)
    if unit.block_slots:
        limits["block slots"] = unit.block_slots
    blocks = min(limits.values())
    scarce = tuple(resource for resource, allowed in limits.items() if allowed == blocks)
    return Occupancy(
        unit=unit.name,
        blocks=blocks,
        waves_per_simd=blocks * waves / SIMDS,
        max_waves_per_simd=unit.wave_slots,
        limits=limits,
        # With every slot taken, saving registers or LDS would gain nothing.
        limited_by=scarce[:1] if scarce[0] == "wave slots" else scarce,
        upper_bound=resources.vgprs is None,
    )


def _round_up(count: int, granule: int) -> int:
    return count + -count % granule
