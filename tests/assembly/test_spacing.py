import pytest

from tests.support.listings import found

SMALL = "v_mfma_f32_16x16x16_f16 v[0:3], v[20:21], v[22:23], v[0:3]"
DEEP = "v_mfma_f32_16x16x32_f16 v[0:3], v[20:23], v[24:27], v[0:3]"
LARGE = "v_mfma_f32_32x32x8_f16 v[0:15], v[20:21], v[22:23], v[0:15]"
LONGEST = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[20:27], v[20:27], v[0:15]"
READ, OVERWRITE = "v_mov_b32 v40, v3", "v_mov_b32 v3, 0"
STORE = "buffer_store_dwordx4 v[0:3], v9, s[0:3], {} offen"


def apart(first, states, second):
    return " | ".join([first, *["s_nop 0"] * states, second])


@pytest.mark.parametrize(
    "target, first, second, states, rule",
    [
        ("gfx90a", SMALL.replace("16_f16", "16f16"), READ, 11, "matrix-spacing"),
        ("gfx90a", LARGE.replace("8_f16", "8f16"), READ, 19, "matrix-spacing"),
        ("gfx942", SMALL, READ, 7, "matrix-spacing"),
        ("gfx942", SMALL, OVERWRITE, 7, "matrix-spacing"),
        ("gfx942", LARGE, "ds_write_b32 v30, v15", 11, "matrix-spacing"),
        ("gfx942", SMALL, SMALL.replace("v[20:21]", "v[0:1]"), 7, "matrix-spacing"),
        ("gfx942", "v_mov_b32 v20, 0", SMALL, 2, "matrix-spacing"),
        ("gfx950", DEEP, READ, 8, "matrix-spacing"),
        ("gfx950", DEEP, SMALL, 6, "matrix-spacing"),
        ("gfx950", LONGEST, READ, 20, "matrix-spacing"),
        ("gfx950", f"{LONGEST} cbsz:4 blgp:4", READ, 12, "matrix-spacing"),
        ("gfx90a", STORE.format(0), OVERWRITE, 1, "store-data"),
        ("gfx942", STORE.format(0), OVERWRITE, 2, "store-data"),
        ("gfx942", STORE.format("s4"), OVERWRITE, 1, "store-data"),
        ("gfx950", "global_store_dwordx3 v[8:9], v[1:3], off", OVERWRITE, 2, "store-data"),
        ("gfx942", OVERWRITE, "v_mov_b32_dpp v4, v3 row_ror:8", 2, "spacing"),
        ("gfx942", OVERWRITE, "v_readfirstlane_b32 s0, v3", 1, "spacing"),
        ("gfx942", "v_cmp_eq_u32 s[4:5], 0, v0", STORE.format("s4"), 5, "spacing"),
        ("gfx942", "v_dot2c_f32_f16 v3, v0, v1", READ, 3, "matrix-spacing"),
        ("gfx950", "v_cmpx_eq_u32 vcc, 0, v0", "v_permlane32_swap_b32 v3, v4", 4, "spacing"),
        ("gfx942", "v_exp_f32 v3, v0", READ, 1, "spacing"),
        ("gfx942", "v_readfirstlane_b32 s4, v0", STORE.format("s4"), 5, "spacing"),
        ("gfx950", "s_mov_b32 m0, s4", "buffer_load_dword v0, s[0:3], 0 offen lds", 1, "spacing"),
        ("gfx950", OVERWRITE, "v_permlane32_swap_b32 v3, v4", 2, "spacing"),
    ],
)
def test_one_wait_state_less_than_the_manuals_is_found(target, first, second, states, rule):
    wanted = f"{rule} {second.split()[0]}"
    assert wanted not in found(apart(first, states, second), target)
    assert wanted in found(apart(first, states - 1, second), target)


@pytest.mark.parametrize(
    "target, code",
    [
        ("gfx942", f"{SMALL} | {SMALL}"),
        ("gfx942", f"{SMALL} | v_mov_b32 v40, v4"),
        ("gfx942", f"{SMALL} | s_nop 6 | {READ}"),
        ("gfx90a", f"{STORE.format('s4')} | {OVERWRITE}"),
        ("gfx942", f"{STORE.format(0)} | v_mov_b32 v9, 0"),
        ("gfx942", f"buffer_store_dwordx2 v[2:3], v9, s[0:3], 0 offen | {OVERWRITE}"),
    ],
)
def test_what_needs_no_more(target, code):
    assert not found(code, target)


def test_the_shortest_path_counts():
    code = f"{SMALL} | s_cbranch_scc0 .L1 | s_nop 7 | .L1: | {READ}"
    assert found(code) == ["matrix-spacing v_mov_b32"]
    assert found(f".L1: | {READ} | s_nop 7 | {SMALL} | s_cbranch_scc0 .L1") == found(code)


def test_only_a_vector_instruction_parts_two_wmmas():
    first = "v_wmma_f16_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]"
    second = "v_wmma_f16_16x16x16_f16 v[24:31], v[0:7], v[16:23], v[24:31]"
    assert found(f"{first} | s_nop 3 | {second}", "gfx1100")
    assert not found(f"{first} | v_nop | {second}", "gfx1100")
    assert not found(f"{first} | {first}", "gfx1100")


def test_two_conversions_to_fp4_in_one_register_are_parted():
    first = "v_cvt_scalef32_pk_fp4_f32 v0, v1, v2, 1.0"
    second = "v_cvt_scalef32_pk_fp4_f32 v0, v3, v4, 1.0 op_sel:[0,0,1,0]"
    assert found(f"{first} | {second}", "gfx950")
    assert not found(f"{first} | s_nop 0 | {second}", "gfx950")
