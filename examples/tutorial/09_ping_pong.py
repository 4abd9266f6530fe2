"""One GEMM's loop, from plain to ping-pong, with the modelled timeline of each step."""

import numpy as np

import cktile_jit as ck
from cktile_jit import pipelines

TILE, DEPTH, WAVES = 256, 32, (2, 4)


class Operands:
    """A and B on their way: `fetch` to registers, `deposit` in LDS, and `read` for the product."""

    def __init__(self, a, b, mma):
        route = pipelines.straight_route((TILE, DEPTH), a.dtype, waves=8)
        self.streams = [pipelines.Stream(route, a.dtype, stages=2) for _ in "ab"]
        self.views = [ck.make_naive_tensor_view(array) for array in (a, b)]
        self.mma = mma

    def fetch(self, step):
        for axis, (stream, view) in enumerate(zip(self.streams, self.views, strict=True)):
            origin = ck.block_id(axis) * TILE, step * DEPTH
            stream.fetch(step, ck.make_tile_window(view, (TILE, DEPTH), origin))

    def deposit(self, step):
        for stream in self.streams:
            stream.deposit(step)

    def read(self, step):
        return self.streams[0].read(step, self.mma.a), self.streams[1].read(step, self.mma.b)


@ck.tile_function
def plain(operands, mma, sums, steps):
    """Every step waits for memory, and then for LDS."""
    for step in range(steps):
        operands.fetch(step)
        operands.deposit(step)
        ck.block_sync_lds()
        sums = mma(*operands.read(step), sums)
    return sums


@ck.tile_function
def prefetched(operands, mma, sums, steps):
    """Loads run a step ahead. But both waves of a SIMD still move data at the same time."""
    operands.fetch(0)
    operands.deposit(0)
    operands.fetch(1)
    ck.block_sync_lds()
    for step in range(steps):
        fragments = operands.read(step)
        operands.deposit(step + 1)
        operands.fetch(step + 2)
        pipelines.end_cluster()
        sums = mma(*fragments, sums)
        ck.sched_barrier()
    return sums


@ck.tile_function
def ping_pong(operands, mma, sums, steps):
    """The same work, with waves 4 to 7 one barrier behind: they multiply while the others read."""
    operands.fetch(0)
    operands.deposit(0)
    operands.fetch(1)
    ck.block_sync_lds()
    turns = pipelines.PingPong(waves=8)
    turns.begin()
    for step in range(steps):
        fragments = operands.read(step)
        operands.deposit(step + 1)
        operands.fetch(step + 2)
        turns.to_products()
        sums = mma(*fragments, sums)
        turns.to_memory()
    turns.end()
    return sums


@ck.tile_kernel
def gemm(a, b, c, *, loop):
    """c = a @ b.T"""
    fragment = TILE // WAVES[0], TILE // WAVES[1], DEPTH
    mma = ck.WaveWiseMma(a.dtype, b.dtype, ck.float32, fragment, waves=WAVES, transposed_c=True)
    zeros, steps = ck.full(mma.c, 0, ck.float32), ck.ceil_div(a.shape[1], DEPTH)
    sums = loop(Operands(a, b, mma), mma, zeros, steps)
    origin = ck.block_id(0) * TILE, ck.block_id(1) * TILE
    ck.store_tile(ck.make_tile_window(ck.make_naive_tensor_view(c), sums.lengths, origin), sums)


rng = np.random.default_rng(0)
a, b = rng.integers(-4, 5, (2, 200, 136)).astype(np.float16)
timelines = {}
for loop in (plain, prefetched, ping_pong):
    c = np.zeros((200, 200), np.float32)
    with ck.simulate("gfx942") as run:
        gemm.launch((1, 1), a, b, c, loop=loop)
    assert np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    timing = run.launches[0].kernel.report().timing
    assert timing is not None  # A kernel with no loop has none.
    timelines[loop.__name__] = timing.timeline(passes=2)
    print(f"{loop.__name__}, {timelines[loop.__name__]}\n")
