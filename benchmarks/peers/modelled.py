"""Triton's code in the timing model."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.backends.toolchain import read_resources
from cktile_jit.timing.occupancy import occupancy


def spills(compiled: Any) -> int:
    return read_resources(compiled.asm["amdgcn"]).spills or 0


def matrix_use(compiled: Any, target: str) -> float:
    """With as many blocks on a unit as fit."""
    gpu, asm, waves = ck.get_target(target), compiled.asm["amdgcn"], compiled.metadata.num_warps
    fitting = occupancy(gpu, waves * gpu.wave_size, compiled.metadata.shared, read_resources(asm))
    return fitting.blocks and ck.timing.model_loop(asm, gpu, waves, fitting.blocks).matrix_use
