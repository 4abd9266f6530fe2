"""A 2-D convolution as an implicit GEMM: descriptors show the image as the matrix of its patches.

Nothing is copied to make that matrix, and the loop is `GemmPipeline`. Every size is a run-time
value, yet the loop does not divide: a moving window carries from one merged index into the next.
"""

import numpy as np

import cktile_jit as ck


def merged(array, rows, columns):
    """A view as a matrix, whose rows count through some dimensions and columns through the rest."""
    merges = [ck.make_merge_transform([array.lengths[d] for d in dims]) for dims in (rows, columns)]
    return ck.transform_tensor_view(array, merges, [rows, columns], [[0], [1]])


def patches(image, size, taps, stride, dilation, padding):
    """(n, h, w, c) as a matrix, with a row for each output pixel and a column for each weight."""
    n, h, w, c = image.lengths
    batch, channels = ck.make_pass_through_transform(n), ck.make_pass_through_transform(c)
    each = [[0], [1], [2], [3]]

    pads = [ck.make_pad_transform(length, padding, padding) for length in (h, w)]
    padded = ck.transform_tensor_view(image, [batch, *pads, channels], each, each)
    # The tap t of the output pixel p reads the padded image at p * stride + t * dilation.
    slides = [ck.make_embed_transform((size[i], taps[i]), (stride, dilation)) for i in (0, 1)]
    slid = ck.transform_tensor_view(
        padded, [batch, *slides, channels], each, [[0], [1, 3], [2, 4], [5]]
    )
    return merged(slid, [0, 1, 2], [3, 4, 5])


@ck.tile_kernel
def convolution_kernel(image, filters, out, stride, dilation, padding, *, block):
    bm, bn, bk = block
    pipeline = ck.GemmPipeline(image.dtype, filters.dtype, block)
    m0, n0 = ck.block_id(0) * bm, ck.block_id(1) * bn

    view = ck.make_naive_tensor_view
    a = patches(view(image), out.shape[1:3], filters.shape[1:3], stride, dilation, padding)
    b = merged(view(filters), [0], [1, 2, 3])
    c = merged(view(out), [0, 1, 2], [3])

    a_window = ck.make_tile_window(a, (bm, bk), (m0, 0))
    b_window = ck.make_tile_window(b, (bn, bk), (n0, 0))
    acc = pipeline(a_window, b_window, ck.ceil_div(a.lengths[1], bk))
    ck.store_tile(ck.make_tile_window(c, (bm, bn), (m0, n0)), acc.astype(out.dtype))


def convolve(image, filters, stride=1, dilation=1, padding=0, block=(64, 64, 32)):
    """An image of (n, h, w, c) and filters of (k, r, s, c) give float32 of (n, p, q, k)."""
    p, q = (
        (image.shape[i] + 2 * padding - dilation * (filters.shape[i] - 1) - 1) // stride + 1
        for i in (1, 2)
    )
    out = np.empty((len(image), p, q, len(filters)), np.float32)
    grid = (ck.ceil_div(len(image) * p * q, block[0]), ck.ceil_div(len(filters), block[1]))
    convolution_kernel.launch(grid, image, filters, out, stride, dilation, padding, block=block)
    return out


def reference(image, filters, stride=1, dilation=1, padding=0):
    padded = np.pad(image.astype(np.float64), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    reach = tuple(dilation * (taps - 1) + 1 for taps in filters.shape[1:3])
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    taken = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("npqcrs,krsc->npqk", taken, filters.astype(np.float64), optimize=True)


def main():
    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, 19, 23, 24)).astype(np.float16)
    filters = rng.standard_normal((40, 3, 3, 24)).astype(np.float16)
    out = convolve(image, filters, stride=2, dilation=2, padding=2)

    expected = reference(image, filters, stride=2, dilation=2, padding=2)
    error = np.abs(out - expected).max() / np.abs(expected).max()
    assert error < 1e-5, error
    print(f"A strided, dilated convolution matches NumPy, to {error:.1e} of the largest element")


if __name__ == "__main__":
    main()
