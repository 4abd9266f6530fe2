"""NVIDIA's Hopper."""

from __future__ import annotations

from dataclasses import replace

from cktile_jit.families import ampere
from cktile_jit.families.schema.family import KIB, Chip

FAMILY = replace(
    ampere.FAMILY,
    name="hopper",
    features=f"{ampere.FAMILY.features} atomic_bf16 cvt_fp8x2 wgmma",
    chips={"sm_90": Chip(replace(ampere.UNIT, lds_bytes=228 * KIB), 227 * KIB)},
)
