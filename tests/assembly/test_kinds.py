import pytest

from cktile_jit.assembly.kinds import kind_of, lane_bytes, matrix_flops
from cktile_jit.families.schema.family import AMDGCN, NVPTX


@pytest.mark.parametrize(
    ("triple", "text", "kind", "nbytes"),
    [
        (AMDGCN, "buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen", "global load", 16),
        (AMDGCN, "buffer_load_dword v1, s[0:3], 0 offen lds", "load to LDS", 4),
        (AMDGCN, "buffer_load_ushort v1, v1, s[0:3], 0 offen", "global load", 2),
        (AMDGCN, "buffer_store_byte_d16_hi v1, v1, s[0:3], 0 offen", "global store", 1),
        (AMDGCN, "buffer_load_d16_hi_b16 v1, v1, s[0:3], null offen", "global load", 2),
        (AMDGCN, "global_load_tr_b128 v[0:3], v[4:5], off", "global load", 16),
        (AMDGCN, "global_atomic_pk_add_bf16 v[0:1], v2, off", "atomic", 4),
        (AMDGCN, "global_atomic_add_x2 v[0:1], v[2:3], off", "atomic", 8),
        (NVPTX, "ld.global.nc.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1];", "global load", 16),
        (NVPTX, "st.global.b8 [%rd1], %rs1;", "global store", 1),
        (NVPTX, "red.global.add.noftz.f16x2 [%rd1], %r1;", "atomic", 4),
        (NVPTX, "cp.async.cg.shared.global [%r1], [%rd1+32], 16, %r2;", "load to LDS", 16),
    ],
)
def test_global_accesses(triple, text, kind, nbytes):
    assert (kind_of(text, triple), lane_bytes(text)) == (kind, nbytes)


@pytest.mark.parametrize(
    ("triple", "text", "kind"),
    [
        (AMDGCN, "ds_bpermute_b32 v0, v1, v2", "lane exchange"),
        (AMDGCN, "ds_load_2addr_b64 v[0:3], v4", "LDS read"),
        (AMDGCN, "s_barrier_wait -1", "wait"),
        (AMDGCN, "s_barrier_signal -1", "barrier"),
        (AMDGCN, "buffer_gl0_inv", "cache control"),
        (AMDGCN, "s_load_dword s0, s[0:1], 0x0", "scalar"),
        (NVPTX, "cp.async.wait_group 0;", "wait"),
        (NVPTX, "ld.shared.v2.b32 {%r1, %r2}, [%r3];", "LDS read"),
    ],
)
def test_other_kinds(triple, text, kind):
    assert kind_of(text, triple) == kind


def test_matrix_flops():
    assert matrix_flops("v_mfma_f32_32x32x8f16") == 2 * 32 * 32 * 8
    assert matrix_flops("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32") == 2 * 16 * 8 * 32
