"""NVIDIA's Ampere and Ada."""

from __future__ import annotations

from dataclasses import replace

from cktile_jit.families.schema.family import KIB, NVPTX, Chip, ComputeUnit, Family

UNIT = ComputeUnit("SM", 16, 512, 8, 164 * KIB, 128, block_slots=32, lds_reserved=KIB)
_SMALL_UNIT = replace(UNIT, wave_slots=12, block_slots=16, lds_bytes=100 * KIB)

FAMILY = Family(
    name="ampere",
    triple=NVPTX,
    wave_size=32,
    features="ptx independent_lanes mma_sync ldmatrix cp_async cvt_bf16 bf16x2 nan_minmax",
    chips={
        "sm_80": Chip(UNIT, 163 * KIB),
        "sm_86": Chip(_SMALL_UNIT, 99 * KIB),
        "sm_87": Chip(replace(_SMALL_UNIT, lds_bytes=164 * KIB), 163 * KIB),
        "sm_89": Chip(replace(_SMALL_UNIT, block_slots=24), 99 * KIB),
    },
)
