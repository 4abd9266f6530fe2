"""Quantised operands whose products are exact in float32, and what they stand for."""

import numpy as np

import cktile_jit as ck
from cktile_jit.pipelines import tiles_for

FP4, MX = ck.float4_e2m1fn, ck.float8_e8m0fnu
rng = np.random.default_rng(0)


def fp8_of(target):
    is_fnuz = "fp8_fnuz" in ck.get_target(target).features
    return ck.float8_e4m3fnuz if is_fnuz else ck.float8_e4m3fn


def whole(*shape, dtype=ck.float16):
    return rng.integers(0 if dtype in (ck.uint8, ck.uint4) else -3, 4, shape).astype(dtype)


def powers(shape, block, dtype=ck.float32):
    """A power of two for each block."""
    counts = [-(-n // (length or n)) for n, length in zip(shape[-2:], block, strict=True)]
    return np.exp2(rng.integers(-2, 2, (*shape[:-2], *counts))).astype(dtype)


def repeated(scale, shape, block):
    for axis in (-2, -1):
        scale = scale.take(np.arange(shape[axis]) // (block[axis] or shape[axis]), axis)
    return scale.astype(np.float64)


def spread(elements, scale, block):
    return elements.astype(np.float64) * repeated(scale, elements.shape, block)


def packed(elements, axis, word=np.uint8):
    """Along `axis`, with the first in the lowest bits. The order in memory stays."""
    codes = np.ascontiguousarray(elements.swapaxes(axis, -1)).view(np.uint8)
    if elements.dtype in (FP4, ck.int4, ck.uint4):
        codes = codes[..., 0::2] & 15 | codes[..., 1::2] << 4
    words = codes.view(word).swapaxes(axis, -1)
    return np.ascontiguousarray(words) if elements.flags.c_contiguous else words


def copy_even_small_operands(monkeypatch):
    limits = {
        "_FROM_WORK": 2,
        "_FROM_REUSE": 2,
        "tiles_for": lambda target: tiles_for(target)._replace(unpack_from=2),
    }
    for name, limit in limits.items():
        monkeypatch.setattr(f"cktile_jit.ops.gemm.packing.{name}", limit)
