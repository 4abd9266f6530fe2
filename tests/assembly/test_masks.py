import pytest

from cktile_jit.module import NOTE, Note
from tests.support.listings import found

MEANT = f"{NOTE}{Note.LANES_COOPERATE}"
EXCHANGE = "v_mov_b32_dpp v1, v2 row_ror:8"
FINDING = ["lane-mask v_mov_b32_dpp"]


def branch(body, saved="s[0:1]", label=".L1"):
    narrow = f"s_and_saveexec_b64 {saved}, vcc | s_cbranch_execz {label}"
    return f"{narrow} | {body} | {label}: | s_or_b64 exec, exec, {saved}"


@pytest.mark.parametrize(
    "instruction",
    [
        EXCHANGE,
        "v_permlane32_swap_b32 v1, v2",
        "ds_swizzle_b32 v1, v2 offset:0x41f",
        "ds_bpermute_b32 v1, v0, v2",
        "ds_read_b64_tr_b16 v[2:3], v0",
        "v_mfma_f32_16x16x16_f16 v[4:7], v[0:1], v[2:3], 0",
    ],
)
def test_what_has_sunk_into_a_branch_is_found(instruction):
    assert found(branch(instruction), "gfx950") == [f"lane-mask {instruction.split()[0]}"]
    assert not found(f"{instruction} | {branch('s_nop 0')}", "gfx950")
    assert not found(f"{branch('s_nop 0')} | {instruction}", "gfx950")


def test_a_note_speaks_for_its_own_mask_and_wider_ones():
    def nested(outer, inner):
        return branch(f"{outer} | {branch(inner, 's[2:3]', '.L2')}")

    assert not found(branch(f"{MEANT} | {EXCHANGE}"))
    assert not found(nested(EXCHANGE, MEANT))
    assert found(nested(MEANT, EXCHANGE)) == FINDING


def test_a_note_before_a_loop_does_not_speak_for_the_loop():
    loop = f".L1: | {EXCHANGE} | s_andn2_b64 exec, exec, s[0:1] | s_cbranch_execnz .L1"
    assert found(f"{MEANT} | {loop}") == FINDING


@pytest.mark.parametrize("target, others", [("gfx942", "s_andn2"), ("gfx1100", "s_and_not1")])
def test_an_else_is_another_mask(target, others):
    code = (
        "s_and_saveexec_b64 s[0:1], vcc | s_xor_b64 s[2:3], exec, s[0:1] | {} | "
        f"{others}_saveexec_b64 s[2:3], s[2:3] | {{}} | s_or_b64 exec, exec, s[2:3] | {{}}"
    )
    assert found(code.format(MEANT, EXCHANGE, "s_nop 0"), target) == FINDING
    assert not found(code.format("s_nop 0", "s_nop 0", EXCHANGE), target)
    assert found(code.format(EXCHANGE, "s_nop 0", MEANT), target) == FINDING


def test_lanes_that_leave_a_loop_are_off_until_its_end():
    code = (
        "s_mov_b64 s[0:1], 0 | .L1: | {} | s_or_b64 s[0:1], vcc, s[0:1] | "
        "s_andn2_b64 exec, exec, s[0:1] | s_cbranch_execnz .L1 | s_or_b64 exec, exec, s[0:1] | {}"
    )
    assert found(code.format(EXCHANGE, "s_nop 0")) == FINDING
    assert not found(code.format("s_nop 0", EXCHANGE))


def test_rdna_narrows_by_a_comparison():
    product = "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]"
    code = "s_mov_b32 s0, exec_lo | v_cmpx_gt_u32 8, v30 | {} | s_or_b32 exec_lo, exec_lo, s0 | {}"
    assert found(code.format(product, "v_nop"), "gfx1100") == ["lane-mask v_wmma_f32_16x16x16_f16"]
    assert not found(code.format("v_nop", product), "gfx1100")


def test_code_for_the_whole_wave_may_stand_in_a_branch():
    whole = f"s_or_saveexec_b64 s[4:5], -1 | {EXCHANGE} | s_mov_b64 exec, s[4:5]"
    assert not found(branch(whole))
    assert found(branch(f"{whole} | s_nop 1 | {EXCHANGE}")) == FINDING
