import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cktile_jit as ck
from cktile_jit.module import NOTE, Note
from tests.support.listings import FULL_BARRIER, LDS_BARRIER, found, listing

TWO_LOADS = "global_load_dword v1, v0, s[0:1] | global_load_dword v2, v0, s[0:1]"
ONE_SCALAR_LEFT = "s_load_dword s5, s[0:1] | s_waitcnt lgkmcnt(1)"
COPY = "buffer_load_dword v0, s[0:3], 0 offen lds"


@pytest.mark.parametrize(
    "code, is_safe",
    [
        (f"{TWO_LOADS} | s_waitcnt vmcnt(1) | v_mov_b32 v3, v1", True),
        (f"{TWO_LOADS} | s_waitcnt vmcnt(1) | v_mov_b32 v3, v2", False),
        (f"{TWO_LOADS} | s_waitcnt vmcnt(1) | v_mov_b32 v2, 0", False),
        (f"{TWO_LOADS} | s_waitcnt lgkmcnt(0) | v_mov_b32 v3, v1", False),
        (f"{TWO_LOADS} | s_waitcnt 0xf71 | v_mov_b32 v3, v1", True),
        (f"{TWO_LOADS} | s_waitcnt 0x4f70 | v_mov_b32 v3, v1", False),
        ("ds_read_b128 v[4:7], v0 | v_mov_b32 v3, v7", False),
        ("ds_read_b128 v[4:7], v0 | v_mov_b32 v3, v8", True),
        ("ds_read_b128 a[4:7], v0 | v_mov_b32 v3, v7", True),
        ("global_atomic_add v1, v0, v2, s[0:1] sc0 | v_mov_b32 v3, v1", False),
        ("global_atomic_add v0, v1, s[0:1] | v_mov_b32 v0, v1", True),
        # Scalar loads overtake each other, and LDS accesses too.
        (f"s_load_dword s4, s[0:1] | {ONE_SCALAR_LEFT} | v_mov_b32 v0, s4", False),
        (f"ds_read_b32 v1, v0 | {ONE_SCALAR_LEFT} | v_mov_b32 v0, v1", False),
        # A flat load counts on both.
        ("flat_load_dword v1, v[2:3] | s_waitcnt vmcnt(0) | v_mov_b32 v0, v1", False),
        ("flat_load_dword v1, v[2:3] | s_waitcnt vmcnt(0) lgkmcnt(0) | v_mov_b32 v0, v1", True),
    ],
)
def test_a_register_waits_for_its_load(code, is_safe):
    assert found(code) == ([] if is_safe else ["load-wait v_mov_b32"])


@pytest.mark.parametrize("later, is_safe", [(62, False), (63, True)])
def test_a_load_has_landed_once_a_full_counter_of_others_has_been_issued(later, is_safe):
    loads = [f"global_load_dword v{2 + n}, v0, s[0:1]" for n in range(1 + later)]
    assert found(" | ".join([*loads, "v_mov_b32 v1, v2"])) == ["load-wait v_mov_b32"] * (
        not is_safe
    )


@pytest.mark.parametrize("target, is_safe", [("gfx942", True), ("gfx1100", False)])
def test_stores_count_with_loads_only_on_cdna(target, is_safe):
    code = "global_load_b32 v1, v0, s[0:1] | global_store_b32 v0, v2, s[0:1] | s_waitcnt vmcnt(1)"
    assert (not found(f"{code} | v_mov_b32 v3, v1", target)) == is_safe


@pytest.mark.parametrize("target, is_safe", [("gfx942", True), ("gfx1201", False)])
def test_a_load_may_take_an_earlier_ones_register_where_they_land_in_order(target, is_safe):
    assert (not found(TWO_LOADS.replace("v2", "v1"), target)) == is_safe


@pytest.mark.parametrize(
    "use, safe_on",
    [
        ("global_load_d16_hi_b16 v1, v0, s[0:1]", {"gfx1100", "gfx1201"}),
        ("ds_store_b16_d16_hi v0, v1", {"gfx1100", "gfx1201"}),
        ("v_mov_b16 v1.h, 0", {"gfx1201"}),
        ("v_mov_b16 v2.h, v1.l", set()),
        ("ds_store_b16 v0, v1", set()),
        ("ds_store_b16_d16_hi v1, v0", set()),
    ],
)
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_a_load_of_half_a_register_leaves_the_other_free(use, safe_on, target):
    code = f"global_load_d16_b16 v1, v0, s[0:1] | {use}"
    assert (not found(code, target)) == (target in safe_on)


def test_rdna4_waits_for_two_counters_at_once():
    loads = "global_load_b32 v1, v0, s[0:1] | ds_load_b32 v2, v0"
    uses = "v_mov_b32 v3, v1 | v_dual_mov_b32 v4, v0 :: v_dual_mov_b32 v5, v2"
    for count, early in (("0x0", []), ("0x100", ["v_mov_b32"]), ("0x1", ["v_dual_mov_b32"])):
        hazards = found(f"{loads} | s_wait_loadcnt_dscnt {count} | {uses}", "gfx1201")
        assert hazards == [f"load-wait {name}" for name in early]


def test_a_store_reaches_a_barrier_by_the_back_edge():
    loop = ".L1: | {} s_barrier | ds_write_b32 v0, v1 | s_cbranch_scc1 .L1 | s_endpgm"
    assert found(loop.format("")) == ["barrier-wait s_barrier"]
    assert not found(loop.format("s_waitcnt lgkmcnt(0) |"))


@pytest.mark.parametrize(
    "access, barrier, unsafe_on",
    [
        ("ds_load_b32 v1, v0", "s_barrier", set()),
        ("ds_load_b32 v1, v0", LDS_BARRIER, {"gfx942", "gfx1100"}),
        ("ds_add_u32 v0, v1", "s_barrier", {"gfx942", "gfx1100"}),
        ("ds_bpermute_b32 v1, v0, v2", LDS_BARRIER, set()),
        ("global_load_b32 v1, v0, s[0:1]", LDS_BARRIER, set()),
        ("global_load_b32 v1, v0, s[0:1]", FULL_BARRIER, {"gfx1100"}),
        ("global_store_b32 v0, v1, s[0:1] | s_waitcnt vmcnt(0)", FULL_BARRIER, {"gfx1100"}),
        ("global_atomic_add_u32 v0, v1, s[0:1]", FULL_BARRIER, {"gfx1100"}),
    ],
)
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_barrier_is_held_to_what_it_promised(access, barrier, unsafe_on, target):
    assert found(f"{access} | {barrier}", target) == ["barrier-wait s_barrier"] * (
        target in unsafe_on
    )


@pytest.mark.parametrize("count, is_safe", [(0, True), (1, True), (2, False)])
def test_only_the_newest_copies_stay_in_flight(count, is_safe):
    code = f"{COPY} | {COPY} | s_waitcnt vmcnt({count}) | {NOTE}{Note.COPIES_LEFT}1 | {LDS_BARRIER}"
    assert found(code) == ([] if is_safe else ["copy-wait ;"])


@pytest.mark.parametrize("count, is_safe", [(1, True), (2, False)])
def test_copies_pile_up_round_a_loop(count, is_safe):
    wait = f"s_waitcnt vmcnt({count}) | {NOTE}{Note.COPIES_LEFT}1"
    assert (not found(f".L1: | {COPY} | {wait} | s_cbranch_scc0 .L1")) == is_safe


def test_a_promise_holds_across_a_branch():
    code = f"ds_read_b32 v1, v0 | {NOTE}{Note.LDS_BARRIER} | s_branch .L1 | .L1: | s_barrier"
    assert found(code) == ["barrier-wait s_barrier"]


def test_a_note_speaks_only_for_the_paths_through_it():
    wait = f"s_waitcnt vmcnt(0) | {NOTE}{Note.COPIES_LEFT}0"
    assert not found(f"{COPY} | s_cbranch_scc1 .L1 | {wait} | .L1: | s_endpgm")


@pytest.mark.parametrize("count, is_safe", [(0, True), (1, False)])
def test_barriers_of_both_kinds_may_share_an_instruction(count, is_safe):
    code = (
        f"global_load_b32 v1, v0, s[0:1] | s_cbranch_scc1 .L1 | {NOTE}{Note.LDS_BARRIER} | "
        f"s_branch .L2 | .L1: | s_waitcnt vmcnt({count}) | {NOTE}{Note.FULL_BARRIER} | "
        ".L2: | s_barrier"
    )
    assert (not found(code, "gfx1100")) == is_safe


LENGTH = 9
STEPS = st.one_of(
    st.tuples(st.sampled_from(["load", "use", "wait"]), st.integers(0, 2)),
    st.tuples(st.just("branch"), st.integers(0, LENGTH - 1)),
)
TEXTS = {
    "load": "global_load_dword v{}, v9, s[0:1]",
    "use": "v_mov_b32 v8, v{}",
    "wait": "s_waitcnt vmcnt({})",
    "branch": "s_cbranch_scc1 .L{}",
}


def early_uses(program):
    """By running every path. Of the loads older than any wait spares, only the registers matter."""
    pending, seen, early = [(0, (), frozenset())], set(), set()
    while pending:
        at, newest, older = state = pending.pop()
        if state in seen or at == len(program):
            continue
        seen.add(state)
        step, number = program[at]
        if step == "load":
            newest, older = (*newest[-1:], number), older.union(newest[:-1])
        elif step == "wait":
            newest, older = newest[max(len(newest) - number, 0) :], frozenset()
        elif step == "branch":
            pending.append((number, newest, older))
        elif number in {*newest, *older}:
            early.add(at)
        pending.append((at + 1, newest, older))
    return early


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(STEPS, min_size=LENGTH, max_size=LENGTH))
def test_it_finds_just_what_some_path_does(program):
    code = "|".join(f".L{at}: {TEXTS[step].format(n)}" for at, (step, n) in enumerate(program))
    hazards = ck.check_assembly(listing(code), "gfx942")
    assert {hazard.line - 1 for hazard in hazards} == early_uses(program)
