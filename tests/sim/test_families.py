"""What one instruction does differently from one family to another."""

import ml_dtypes
import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.sim.families import FAMILIES
from cktile_jit.targets import TARGETS
from tests.sim.handwritten import allocation, run
from tests.tile.harness import load, store


def test_every_family_has_a_row():
    assert FAMILIES.keys() == {target.family for target in TARGETS.values()}


@ck.tile_kernel
def multiply(a, b, c, *, op):
    mma = ck.WaveWiseMma(a.dtype, b.dtype, c.dtype, (op.m, op.n, op.k), op=op)
    store(c, mma(load(a, mma.a), load(b, mma.b), load(c, mma.c)))


def diagonal_of(op, cases):
    """`c + a * b` for each (a, b, c), as one instruction."""
    a, b = np.zeros((op.m, op.k), op.a_dtype), np.zeros((op.n, op.k), op.b_dtype)
    c = np.zeros((op.m, op.n), op.c_dtype)
    for i, case in enumerate(cases):
        a[i, 0], b[i, 0], c[i, i] = case
    multiply[1](a, b, c, op=op)
    return c.diagonal()[: len(cases)].tolist()


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_only_gfx90as_16_bit_products_flush_subnormals(name):
    wanted = (ck.float16, ck.bfloat16, ck.float32, ck.float64)
    ops = [op for op in ck.mma_ops(name) if op.a_dtype in wanted and op.c_dtype.itemsize >= 4]
    for op in ops if name == "gfx90a" else {op.a_dtype: op for op in ops[::-1]}.values():
        small, least = (float(ml_dtypes.finfo(t).smallest_normal) for t in (op.a_dtype, op.c_dtype))
        # Subnormal are in turn nothing, A, B, C and the result.
        cases = [(small, 4, 0), (small / 2, 4, 0), (-4, small / 2, 0), (0, 0, least / 2)]
        flushed = [4 * small, 0, 0, 0]
        if small == least:
            cases += [(small, 1, least / 2), (small, 1, -1.5 * least), (small, 0.5, least)]
            flushed += [least, 0, 1.5 * least]
        with ck.simulate(name):
            got = diagonal_of(op, cases)
        flushes = name == "gfx90a" and op.a_dtype.itemsize == 2
        assert got == (flushed if flushes else [a * b + c for a, b, c in cases]), op.name


_ACCESSES = {
    "reads": """%r = call i32 @llvm.amdgcn.raw.buffer.load.i32(PLACE, i32 0)
        store i32 %r, out[i32 %tid]""",
    "writes": "call void @llvm.amdgcn.raw.buffer.store.i32(i32 0, PLACE, i32 0)",
    "updates": "%r = call i32 @llvm.amdgcn.raw.buffer.atomic.and.i32(i32 0, PLACE, i32 0)",
    "copies": """call void @llvm.amdgcn.raw.buffer.load.lds(<4 x i32> %buffer, lds0[i32 0], \
i32 4, i32 %at, i32 SHARED, i32 0, i32 0)
        call void @llvm.amdgcn.s.waitcnt(i32 0)
        %r = load i32, lds0[i32 %tid]
        store i32 %r, out[i32 %tid]""",
}


def reached(access, target, shared, step=4, **options):
    """The words of a buffer of 42 bytes that are touched, if lanes are `step` bytes apart."""
    text = f"""%address = ptrtoint ptr addrspace(1) %x to i64
        %pair = insertelement <2 x i64> <i64 0, i64 42>, i64 %address, i32 0
        %buffer = bitcast <2 x i64> %pair to <4 x i32>
        %at = mul i32 %tid, {step}
        {_ACCESSES[access]}""".replace("PLACE", "<4 x i32> %buffer, i32 %at, i32 SHARED")
    x, out = np.arange(1, 65, dtype=np.int32), np.zeros(64, np.int32)
    lanes, text = ck.get_target(target).wave_size, text.replace("SHARED", str(shared))
    run(text, target=target, threads=lanes, lds=[allocation(64)], x=x, out=out, **options)
    return [*(out[out != 0] - 1), *np.flatnonzero(x == 0)]


@pytest.mark.parametrize("access", ["reads", "writes", "updates"])
@pytest.mark.parametrize(
    "name, end", [("gfx90a", 12), ("gfx942", 12), ("gfx950", 10), ("gfx1100", 10), ("gfx1201", 10)]
)
def test_whether_the_range_check_counts_the_waves_offset(access, name, end):
    assert reached(access, name, 8, checks=name.startswith("gfx1")) == [*range(2, end)]


@pytest.mark.parametrize("access", _ACCESSES)
@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950"])
def test_an_access_that_depends_on_a_disputed_check_is_a_fault(access, name):
    message = (
        rf"may or may not be dropped: .* lane 8 {access.replace('copies', 'reads')} 4 bytes at its "
        rf"own offset of 32 and the wave's of 8, in a buffer of 42 bytes.* {name} .*add it to the "
    )
    with pytest.raises(ck.TileError, match=message) as caught:
        reached(access, name, 8)
    assert [str(line) for line in caught.value.where] == ["kernel:5"]
    # Each lane is inside by both readings, or outside by both.
    assert reached(access, name, 0) == [*range(10)]
    assert reached(access, name, 8, step=24) == [2, 8]
