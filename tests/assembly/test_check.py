import pytest

import cktile_jit as ck
from cktile_jit.assembly import pad_and_check
from tests.support.listings import listing

RACE = listing("ds_write_b32 v0, v1 | ; a comment | s_barrier")
PRODUCT = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[20:27], v[20:27], v[0:15]"
FAR_JUMP = "s_getpc_b64 s[0:1] | s_add_u32 s0, s0, 0x40000 | s_setpc_b64 s[0:1]"
GFX950 = ck.get_target("gfx950")


def test_a_hazard_gives_its_rule_its_lines_and_its_source():
    (hazard,) = ck.check_assembly(RACE, "gfx942")
    assert (hazard.rule, hazard.line, hazard.instruction) == ("barrier-wait", 3, "s_barrier")
    assert "llvm#220357" in str(hazard) and "`ds_write_b32 v0, v1` of line 1" in str(hazard)


@pytest.mark.parametrize("old, new", [("\n", "\r\n"), ("\t", ""), (" ", "\t"), (", ", ",")])
def test_white_space_does_not_matter(old, new):
    assert [hazard.line for hazard in ck.check_assembly(RACE.replace(old, new), GFX950)] == [3]


@pytest.mark.parametrize(
    "between",
    [
        "s_waitcnt lgkmcnt(1) // not lgkmcnt(0)",
        "/* | s_waitcnt lgkmcnt(0) | */",
        "; /* in a comment",
        "s_count = 3",
        ".amdgpu_metadata | s_waitcnt lgkmcnt(0) | .end_amdgpu_metadata",
    ],
)
def test_what_is_not_code_hides_nothing(between):
    asm = listing(f"ds_write_b32 v0, v1 | {between} | s_barrier /* the last line */")
    assert [hazard.line for hazard in ck.check_assembly(asm, GFX950)] == [asm.count("\n")]


@pytest.mark.parametrize("to, is_safe", [("65531", False), ("65530", True), ("L0", False)])
def test_a_disassembly_is_followed_round_its_loops(to, is_safe):
    asm = f"""kernel.hsaco:\tfile format elf64-amdgpu
0000000000001000 <kernel>:
\ts_waitcnt lgkmcnt(0)  // 000000001000: BF8CC07F
0000000000001004 <L0>:
\ts_nop 0               // 000000001004: BF800000
\ts_barrier             // 000000001008: BF8A0000
\tds_write_b32 v0, v1   // 00000000100C: D81A0000 00000100
\ts_cbranch_scc1 {to}   // 000000001014: BF85FFFB <kernel+0x4>
"""
    assert [hazard.line for hazard in ck.check_assembly(asm, GFX950)] == ([] if is_safe else [6])


def test_a_kernel_that_cannot_be_checked_keeps_its_assembly():
    asm = listing("1: | s_cbranch_scc1 1b")
    kept, (hazard,) = pad_and_check(asm, GFX950)
    assert kept == asm and (hazard.rule, hazard.line) == ("illegible", 2)


@pytest.mark.parametrize(
    "asm, target, message",
    [
        (RACE, "sm_90", "only AMD's assembly"),
        (RACE.encode(), "gfx942", "must be text"),
        ("kernel.s", "gfx942", "no AMDGPU instruction"),
        (f'.amdgcn_target "amdgcn-amd-amdhsa--gfx1100"\n{RACE}', "gfx942", "is for gfx1100"),
        (f'.amdgcn_target "amdgcn-amd-amdhsa--gfx1030"\n{RACE}', "gfx942", "is for gfx1030"),
        (f'.amdgcn_target "amdgcn-amd-amdhsa--gfx942"\n{RACE}' * 2, "gfx942", "joins 2 files"),
        ("gfx942", RACE * 9, "^unknown target .{30}; use"),
        (listing("s_nop 0 | s_branch .L7"), "gfx942", "line 2 .*`s_branch .L7` jumps"),
        (listing(FAR_JUMP), "gfx942", "line 3 .* jumps"),
        ("s_wait_dscnt 0x0", "gfx942", "another family's"),
        *[
            (each, "gfx942", "plain number")
            for each in ("s_waitcnt vmcnt(N)", "s_waitcnt", "s_nop N")
        ],
        *[
            (f"v_mov_b32 v0, {each}", "gfx942", "register")
            for each in ("v[x]", "v[1+1]", "[v1]", "acc1")
        ],
        (listing(".rept 2 | s_nop 0 | .endr"), "gfx942", "line 1 .* assembler"),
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
