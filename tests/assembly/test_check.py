import pytest

import cktile_jit as ck
from cktile_jit.assembly import pad_and_check
from tests.support.listings import listing

RACE = listing("ds_write_b32 v0, v1 | ; a comment | s_barrier")
PRODUCT = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[20:27], v[20:27], v[0:15]"
GFX950 = ck.get_target("gfx950")


def test_a_hazard_gives_its_rule_its_lines_and_its_source():
    (hazard,) = ck.check_assembly(RACE, "gfx942")
    assert (hazard.rule, hazard.line, hazard.instruction) == ("barrier-wait", 3, "s_barrier")
    assert "llvm#220357" in str(hazard) and "`ds_write_b32 v0, v1` of line 1" in str(hazard)


@pytest.mark.parametrize("old, new", [("\n", "\r\n"), ("\t", ""), (" ", "\t"), (", ", ",")])
def test_white_space_does_not_matter(old, new):
    assert [hazard.line for hazard in ck.check_assembly(RACE.replace(old, new), GFX950)] == [3]


@pytest.mark.parametrize(
    "asm, target, message",
    [
        (RACE, "sm_90", "only AMD's assembly"),
        (RACE.encode(), "gfx942", "must be text"),
        ("kernel.s", "gfx942", "no AMDGPU instruction"),
        (f'.amdgcn_target "amdgcn-amd-amdhsa--gfx1100"\n{RACE}', "gfx942", "is for gfx1100"),
        (listing("s_nop 0 | s_branch .L7"), "gfx942", "line 2 .* jumps to '.L7'"),
    ],
)
def test_what_cannot_be_checked_is_refused(asm, target, message):
    with pytest.raises(ck.TileError, match=message):
        ck.check_assembly(asm, target)


def test_missing_wait_states_are_added_and_no_more():
    padded, hazards = pad_and_check(listing(f"{PRODUCT} | s_nop 2 | v_mov_b32 v40, v3"), GFX950)
    assert not hazards and not ck.check_assembly(padded, GFX950)
    assert ck.check_assembly(padded.replace("s_nop 2", "s_nop 1"), GFX950)


def test_a_users_own_assembly_is_not_padded():
    asm = listing(f";;#ASMSTART | {PRODUCT} | v_mov_b32 v40, v3 | ;;#ASMEND")
    padded, (hazard,) = pad_and_check(asm, GFX950)
    assert padded == asm and hazard.rule == "matrix-spacing"
