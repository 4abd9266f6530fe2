"""Make a slow kernel fast: a 5x5 filter over an image, which has no matrix product in it."""

import numpy as np

import cktile_jit as ck

TAPS, THREADS, RUN, ROWS = 5, 128, 4, 8
WIDTH = THREADS * RUN
LINE = ck.named_distribution(hs=[{"thread": THREADS, "run": RUN}], ps=[["thread"]], ys=["run"])


@ck.tile_kernel
def by_pixel(image, weights, out):
    """A thread for each pixel. Neighbouring lanes are a row apart, and no load is reused."""
    row, column = ck.block_id(0) * THREADS + ck.thread_id(), ck.block_id(1)
    total = 0.0
    for i in range(TAPS):
        for j in range(TAPS):
            pixel = ck.load_scalar(image, (row + i - 2, column + j - 2))
            total += pixel * ck.load_scalar(weights, (i, j))
    ck.store_scalar(out, (row, column), total)


@ck.tile_kernel
def by_patch(image, weights, out):
    """A thread makes 8 rows of 4 pixels, and uses all that it loads many times."""
    top, left = ck.block_id(0) * ROWS, ck.block_id(1) * WIDTH

    def line(array, row, shift):
        view = ck.make_naive_tensor_view(array)[top + row]
        return ck.make_tile_window(view, (WIDTH,), (left + shift,), LINE)

    # Lists of run-time values live in registers, as long as their indices are known at JIT time.
    weight = [[ck.load_scalar(weights, (i, j)) for j in range(TAPS)] for i in range(TAPS)]
    sums = [[0.0] * RUN for _ in range(ROWS)]
    for row in ck.static_range(-2, ROWS + 2):
        # A window that is shifted by one pixel is misaligned, and loads a pixel at a time. These
        # are shifted by whole runs, and give each thread its own run and those on either side.
        runs = [ck.load_tile(line(image, row, shift)) for shift in (-RUN, 0, RUN)]
        near = [pixel for run in runs for pixel in run.thread_buffer]
        for i, j, c in np.ndindex(TAPS, TAPS, RUN):
            r = row - i + 2
            if 0 <= r < ROWS:
                sums[r][c] = ck.fma(near[RUN + c + j - 2], weight[i][j], sums[r][c])
    for r, run in enumerate(sums):
        ck.store_tile(line(out, r, 0), ck.make_static_distributed_tensor(out.dtype, LINE, run))


def launch(kernel, image, weights, out):
    rows, columns = image.shape
    if kernel is by_pixel:
        kernel[(ck.ceil_div(rows, THREADS), columns), THREADS](image, weights, out)
    else:
        kernel.launch((ck.ceil_div(rows, ROWS), ck.ceil_div(columns, WIDTH)), image, weights, out)


rng = np.random.default_rng(0)
image, weights = rng.random((100, 520), np.float32), rng.random((TAPS, TAPS), np.float32)
patches = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2), weights.shape)
expected = (patches * weights).sum(axis=(2, 3))
large = np.empty((4096, 4096), np.float32)

for kernel in (by_pixel, by_patch):
    out = np.empty_like(image)
    with ck.simulate("gfx942") as run:
        launch(kernel, image, weights, out)
    assert np.allclose(out, expected)
    print(run.launches[0].profile)

    # A dry run only compiles, so it can show a size that fills the card.
    with ck.dry_run("gfx942") as dry:
        launch(kernel, large, weights, np.empty_like(large))
    print(f"At 4096 x 4096, {dry.launches[0].timing}\n")
