"""Loops written by hand, as lists of instructions."""

from cktile_jit.timing import model_loop
from tests.support.listings import listing

PRODUCT = ["v_mfma_f32_16x16x16_f16 a[0:3], v[4:5], v[6:7], a[0:3]"]
WIDE_PRODUCT = ["v_mfma_f32_16x16x32_f16 a[0:3], v[4:7], v[8:11], a[0:3]"]
VECTOR = ["v_add_f32_e32 v1, v2, v3"]
SCALAR = ["s_add_i32 s1, s2, s3"]
READ = ["ds_read_b128 v[4:7], v1"]
WRITE = ["ds_write_b128 v1, v[4:7]"]
LOAD = ["buffer_load_dwordx4 v[4:7], v1, s[4:7], 0 offen"]
COPY = ["buffer_load_dwordx4 v1, s[4:7], 0 offen lds"]
BARRIER = ["s_barrier"]


def wait(loads=None, lds=None):
    counts = (f"{name}({n})" for name, n in (("vmcnt", loads), ("lgkmcnt", lds)) if n is not None)
    return [f"s_waitcnt {' '.join(counts)}"]


def assembly(body, before=""):
    again = "s_cmp_lg_u32 s20, s21 | s_cbranch_scc1 .LBB0_9 | s_endpgm"
    return listing(f"{before} | .LBB0_9: | {' | '.join(body)} | {again}")


def timed(body, target="gfx942", waves=4, blocks=1, before=""):
    return model_loop(assembly(body, before), target, waves, blocks)
