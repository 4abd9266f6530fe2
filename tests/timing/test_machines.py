import dataclasses

import pytest

import cktile_jit as ck
from cktile_jit.assembly.kinds import matrix_flops
from cktile_jit.families.schema.family import AMDGCN
from cktile_jit.targets import TARGETS
from cktile_jit.timing import card_of, machine_of
from tests.timing.loops import timed

AMD = [target for target in TARGETS.values() if target.triple == AMDGCN]


def rate(target, instruction):
    """Flops for each SIMD and cycle."""
    flops = matrix_flops(instruction.split()[0])
    return 32 * flops / timed([instruction] * 32, target, waves=8).cycles * 2


# The white papers' peaks for a CU, and for RDNA those of AMD's matrix calculator.
@pytest.mark.parametrize(
    ("target", "instruction", "peak"),
    [
        ("gfx90a", "v_mfma_f32_32x32x8f16", 1024),
        ("gfx90a", "v_mfma_f32_16x16x4f32", 256),
        ("gfx90a", "v_mfma_f64_16x16x4f64", 256),
        ("gfx942", "v_mfma_f32_16x16x16_bf16", 2048),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_bf8", 4096),
        ("gfx942", "v_mfma_i32_16x16x32_i8", 4096),
        ("gfx942", "v_mfma_f32_16x16x8_xf32", 1024),
        ("gfx942", "v_mfma_f32_32x32x2_f32", 256),
        ("gfx950", "v_mfma_f32_32x32x16_f16", 4096),
        ("gfx950", "v_mfma_f32_16x16x16_f16", 2048),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[0:7], v[8:11], 0 blgp:4", 8192),
        ("gfx950", "v_mfma_scale_f32_32x32x64_f8f6f4 a[0:15], v0, v4, 0 cbsz:4 blgp:4", 16384),
        ("gfx950", "v_mfma_f64_16x16x4_f64", 128),
        ("gfx1100", "v_wmma_f32_16x16x16_f16", 1024),
        ("gfx1100", "v_wmma_i32_16x16x16_iu8", 1024),
        ("gfx1100", "v_wmma_i32_16x16x16_iu4", 2048),
        ("gfx1201", "v_wmma_f32_16x16x16_bf16", 2048),
        ("gfx1201", "v_wmma_f32_16x16x16_fp8_bf8", 4096),
        ("gfx1201", "v_wmma_i32_16x16x32_iu4", 8192),
    ],
)
def test_products_alone_run_at_the_peak(target, instruction, peak):
    assert 4 * rate(target, instruction) == pytest.approx(peak, rel=0.01)


@pytest.mark.parametrize("target", AMD, ids=str)
def test_every_instruction_has_a_rate_and_every_constant_a_source(target):
    assert timed(list({op.name: 0 for op in ck.mma_ops(target)}), target).matrix_use > 0.8
    for record in (machine_of(target.name), card_of(target.name)):
        names = {field.name for field in dataclasses.fields(record)}
        assert names - record.sources.keys() <= {"products", "vectors", "simds", "name", "sources"}


def test_ptx_is_refused():
    with pytest.raises(ck.TileError, match="sm_90 has only PTX"):
        timed(["ret"], "sm_90")
