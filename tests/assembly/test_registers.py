import pytest

from tests.support.listings import found

SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4"


@pytest.mark.parametrize("scales, wrong", [("v30, v31", 0), ("s4, v31", 1), ("v30, 1.0", 1)])
def test_a_scale_must_be_in_a_vector_register(scales, wrong):
    code = f"{SCALED} v[0:3], v[4:11], v[12:19], v[0:3], {scales} op_sel_hi:[0,0,0]"
    assert found(code, "gfx950") == [f"scale-register {SCALED}"] * wrong


@pytest.mark.parametrize(
    "code, is_safe",
    [
        ("s_and_b32 s0, ttmp7, 0xffff", True),
        ("s_lshr_b32 s0, ttmp7, 16", True),
        ("s_mov_b32 s0, ttmp9", True),
        ("s_mov_b32 s0, ttmp7", False),
        ("s_lshl_b32 s0, ttmp7, 2", False),
        ("s_and_b32 s0, ttmp7, 0x1ffff", False),
    ],
)
def test_ttmp7_is_read_a_half_at_a_time(code, is_safe):
    assert found(code, "gfx1201") == ([] if is_safe else [f"block-id {code.split()[0]}"])
