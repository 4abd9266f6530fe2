import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.module import Note


@ck.tile_kernel
def exchange(x, turns, *, use):
    thread = ck.thread_id()
    use(x, thread, turns, lambda: ck.shuffle_xor(ck.load_scalar(x, thread), 16))


def at_once(x, thread, turns, make):
    ck.store_scalar(x, thread, make())


@ck.tile_function
def after_a_branch(x, thread, turns, make):
    other = make()
    if thread < turns:
        ck.store_scalar(x, 0, 1)
    ck.store_scalar(x, thread, other)


@ck.tile_function
def in_a_branch(x, thread, turns, make):
    other = make()
    if thread < 8:
        ck.store_scalar(x, thread, other)


@ck.tile_function
def after_a_return(x, thread, turns, make):
    other = make()
    if thread >= 8:
        return
    ck.store_scalar(x, thread, other)


@ck.tile_function
def in_a_branch_and_an_assertion(x, thread, turns, make):
    other = make()
    assert other >= 0
    if thread < 8:
        ck.store_scalar(x, thread, other)


@ck.tile_function
def in_a_branch_and_dead_code(x, thread, turns, make):
    other = make()
    _ = other + 1
    if thread < 8:
        ck.store_scalar(x, thread, other)


@ck.tile_function
def made_in_a_branch(x, thread, turns, make):
    if thread < 32:
        ck.store_scalar(x, thread, make())


@ck.tile_function
def in_two_like_branches(x, thread, turns, make):
    other = make()
    if thread < 8:
        ck.store_scalar(x, thread, other)
    if thread < 8:
        ck.store_scalar(x, thread + 8, other)


@ck.tile_function
def in_a_branch_and_an_impossible_one(x, thread, turns, make):
    other = make()
    if thread < 0:
        ck.store_scalar(x, 0, other)
    if thread < 8:
        ck.store_scalar(x, thread, other)


@ck.tile_function
def in_a_branch_and_a_sum_that_cancels(x, thread, turns, make):
    other = make()
    ck.store_scalar(x, 0, (other + turns) - other)
    if thread < 8:
        ck.store_scalar(x, thread, other)


@ck.tile_function
def through_another_exchange(x, thread, turns, make):
    other = ck.shuffle_xor(make() + 1, 16)
    if thread < 8:
        ck.store_scalar(x, thread, other)


def compiled(use):
    return exchange.compile(np.zeros(64, np.int32), 3, use=use, target="gfx1100")


@pytest.mark.parametrize(
    "use, anchors",
    [
        (at_once, 0),
        (after_a_branch, 1),
        (in_two_like_branches, 1),
        (in_a_branch_and_an_impossible_one, 1),
        (made_in_a_branch, 0),
        (in_a_branch, 1),
        (after_a_return, 1),
        (in_a_branch_and_an_assertion, 1),
        (in_a_branch_and_dead_code, 1),
        (in_a_branch_and_a_sum_that_cancels, 1),
        (through_another_exchange, 1),
    ],
)
def test_an_anchor_stays_only_where_the_instruction_could_sink(use, anchors):
    kernel = compiled(use)
    assert kernel.llvm_ir.count('asm sideeffect "", "v"') == anchors
    assert "v_permlanex16" in kernel.asm and not kernel.hazards


def test_a_note_tells_the_checker_what_the_source_put_in_a_branch():
    asm = compiled(made_in_a_branch).asm
    (hazard,) = ck.check_assembly(asm.replace(Note.LANES_COOPERATE, ""), "gfx1100")
    assert hazard.rule == "lane-mask"
