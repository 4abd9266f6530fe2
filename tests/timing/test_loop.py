import json
import xml.dom.minidom

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cktile_jit as ck
from cktile_jit.timing import model_loop
from tests.support.kernels import add, random
from tests.timing.loops import (
    BARRIER,
    LOAD,
    PRODUCT,
    READ,
    SCALAR,
    VECTOR,
    WRITE,
    assembly,
    timed,
    wait,
)

UPPER_HALF_LATE = "v_cmp_lt_u32_e32 vcc, 0xff, v0 | s_cbranch_vccz .LBB0_1 | s_barrier | .LBB0_1:"
CLUSTERS = READ * 12 + wait(lds=0) + BARRIER + PRODUCT * 32 + BARRIER


def test_a_short_loop_is_timed_only_once_all_blocks_have_begun():
    timing = timed(SCALAR, waves=1, blocks=32)
    assert timing.cycles == pytest.approx(timed(SCALAR, waves=32).cycles, rel=0.1)
    assert timing.bound == "issue"


def test_a_starved_wave_is_not_said_to_wait_at_a_barrier():
    unit = timed(PRODUCT * 8, waves=16)._pace.unit
    assert all(wave.log[-1][0] >= unit.end for wave in unit.waves)
    assert {wave.log[-1][1].name for wave in unit.waves if not wave.passes} == {"QUEUED"}


def test_ping_pong_fills_the_pipe_that_the_same_loop_in_step_leaves_idle():
    in_step, apart = timed(CLUSTERS, waves=8), timed(CLUSTERS, waves=8, before=UPPER_HALF_LATE)
    assert (in_step.staggered, apart.staggered) == (False, True)
    assert in_step.matrix_use < 0.6 and in_step.bound.startswith("LDS")
    assert apart.matrix_use > 0.95 and apart.bound == "matrix pipe"


@pytest.mark.parametrize(
    ("body", "cause", "instruction"),
    [
        (LOAD + wait(loads=0), "memory wait", "s_waitcnt vmcnt(0)"),
        (READ + wait(lds=0), "LDS wait", "s_waitcnt lgkmcnt(0)"),
        (WRITE * 4, "LDS write", WRITE[0]),
        (VECTOR * 32, "vector ALU", VECTOR[0]),
        (SCALAR * 32, "issue", SCALAR[0]),
    ],
)
def test_idle_cycles_have_their_cause_and_place(body, cause, instruction):
    timing = timed(PRODUCT * 16 + body)
    assert timing.bound == cause and timing.idle_lines[0][1:] == (cause, (), instruction)


def test_a_barrier_passes_the_blame_to_the_wave_that_comes_last():
    one_wave_loads = ["v_cmp_gt_u32_e32 vcc, 64, v0", "s_cbranch_vccz .LBB0_2"]
    timing = timed([*one_wave_loads, *LOAD, *wait(loads=0), ".LBB0_2:", *BARRIER, *PRODUCT])
    assert timing.idle["memory wait"] > 0.85 * timing.cycles


def test_what_runs_beside_a_product():
    """Three plain instructions fit behind one of 16 cycles, and packed float32 ones never do."""
    plain, packed = (PRODUCT + each * 3 for each in (VECTOR, ["v_pk_add_f32 v[0:1], v[2:3], 0"]))
    assert timed(plain * 64).matrix_use > 0.97 and timed(packed * 64).matrix_use < 0.6
    wmma = ["v_wmma_f32_16x16x16_f16 v[8:15], v[16:19], v[20:23], v[8:15]"]
    on_rdna = timed((wmma + VECTOR * 16) * 16, "gfx1201", blocks=2)
    assert on_rdna.matrix_use == pytest.approx(0.5, abs=0.02)


def test_more_waves_hide_rdnas_dependencies():
    chain = ["v_add_f32_e32 v1, v1, v2"] * 64
    alone, many = (timed(chain, "gfx1100", blocks=n) for n in (1, 6))
    assert alone.use["vector ALU"] < 0.21 and many.use["vector ALU"] > 0.9


def test_rdna4_works_between_the_halves_of_a_barrier():
    signal, work = ["s_barrier_signal -1"], VECTOR * 16
    between, after = [*signal, *work, "s_barrier_wait -1"], [*signal, "s_barrier_wait -1", *work]
    assert timed(between, "gfx1201").cycles < timed(after, "gfx1201").cycles - 10


def test_a_loop_with_no_products_is_bound_by_what_it_has():
    assert timed(LOAD * 8 + wait(loads=8), blocks=4).bound == "memory path"
    transcendental = timed(["v_exp_f32_e32 v1, v2"] * 64)
    assert (transcendental.matrix_use, transcendental.bound) == (0, "vector ALU")
    assert transcendental.cycles == pytest.approx(64 * 16, rel=0.03)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.sampled_from([PRODUCT, VECTOR, SCALAR, READ, WRITE, LOAD, BARRIER, wait(1, 1)]),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([1, 3, 4, 8]),
    st.integers(1, 3),
    st.sampled_from(["", UPPER_HALF_LATE]),
)
def test_busy_and_idle_cycles_add_up(parts, waves, blocks, before):
    timing = timed([text for part in parts for text in part], "gfx950", waves, blocks, before)
    busy = timing.use[timing.pipe] * timing.cycles
    assert busy + sum(timing.idle.values()) == pytest.approx(timing.cycles, rel=0.01)


def test_a_simd_with_no_wave_has_a_timeline():
    picture = timed(PRODUCT, waves=1).timeline(simds=range(2))
    assert "no wave" in str(picture) and "no wave" in picture.svg()


def test_the_timeline_shows_waves_taking_turns():
    timing = timed(CLUSTERS, waves=8, before=UPPER_HALF_LATE)
    rows = [row.partition(" |") for row in ck.draw(timing).text(width=80).splitlines()]
    tracks = {label.strip(): letters.ljust(67) for label, _, letters in rows}
    assert tracks["matrix pipe"].count("M") > 64
    first, second = ([x == "M" for x in tracks[f"wave {n}"]] for n in (0, 4))
    assert sum(a != b for a, b in zip(first, second, strict=True)) > 62
    picture = timing.timeline(simds=range(4), passes=2)
    assert (
        "modelled" in str(picture)
        and "wave 7" in xml.dom.minidom.parseString(picture.svg()).toxml()
    )


@ck.tile_kernel
def column_sums(x, out, *, pad):
    def along(first, second):
        hs = {first: 64}, {second: 64}
        return ck.named_distribution(hs=hs, ps=(("lane",),), ys=("step",))

    def window(array, row):
        return ck.make_tile_window(ck.make_naive_tensor_view(array), (64, 64), (row, 0))

    lds, total = (
        ck.make_lds_view((64, 64), x.dtype, pad=pad),
        ck.full(along("step", "lane"), 0.0, x.dtype),
    )
    for row in range(0, x.shape[0], 64):
        ck.store_tile(lds, ck.load_tile(window(x, row), along("step", "lane")).T)
        ck.block_sync_lds()
        total += ck.load_tile(lds, along("step", "lane"))
        ck.block_sync_lds()
    ck.store_tile(window(out, 0), total)


def test_a_simulation_adds_its_bank_conflicts_to_their_line():
    with ck.simulate("gfx942") as run:
        for pad in (0, 1):
            column_sums[1](random(128, 64), random(64, 64), pad=pad)
    blind, conflicts, padded = run.launches[0].kernel.report(), *(n.report() for n in run.launches)
    assert blind.timing.conflict_cycles is None and "conflicts not counted" in str(blind.timing)
    assert padded.timing.conflict_cycles == 0
    assert conflicts.timing.conflict_cycles > 0.2 * conflicts.timing.cycles
    worst = conflicts.timing.idle_lines[0]
    assert worst.cause == "LDS write" and worst.where[0].source.startswith("ck.store_tile(lds")
    with pytest.raises(ck.TileError, match="not the profile of a launch of"):
        run.launches[0].kernel.report(run.launches[1].profile)


def test_the_report_of_a_kernel_with_no_loop(target):
    x = random(8, 256)
    report = add.compile(x, x, x).report()
    document = json.loads(report.to_json())
    if target.name == "sm_90":
        assert report.timing is None and document["timing"] is None
        return
    assert "timing     modelled: vector ALU" in str(report) and "cycles a block" in str(report)
    assert document["timing"]["modelled"] and "dispatch" in document["timing"]["guesses"]
    assert document["timing"]["bound"].startswith("memory") and document["format"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_loop("", "gfx942", 4), "no AMDGPU instruction"),
        (lambda: model_loop(np.zeros(3), "gfx942", 4), "not ndarray; pass `.asm`"),
        (lambda: model_loop(assembly(VECTOR), "gfx942", 0), "waves"),
        (lambda: timed(PRODUCT, "gfx1100"), "no instruction v_mfma_f32_16x16x16_f16 on this"),
        (lambda: timed(VECTOR).timeline(simds=[4]), "SIMDs 0 to 3"),
        (lambda: ck.draw(timed(VECTOR), target="gfx942"), "takes only a title"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ck.TileError, match=message):
        call()
