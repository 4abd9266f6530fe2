"""Attention's two products: the scores Q K^T, and the weighted sum P V."""

from __future__ import annotations

from functools import partial
from typing import Any

import cktile_jit as ck
from cktile_jit.ops.flash.configs import HEAD_STEP, FlashConfig
from cktile_jit.pipelines import PlainProduct


def make_products(dtype: Any, v_head: int, config: FlashConfig) -> tuple[Any, Any]:
    """Each takes one slice of its depth, so that few of its operands are in registers at once."""
    queries, keys, waves = config.queries, config.keys, (config.waves, 1)
    if config.plain:
        ck.note_fallback(
            f"the target has no matrix instruction for {dtype} x {dtype}, "
            "so `attention` uses plain multiply-adds"
        )
        plain = partial(PlainProduct, waves=waves, warp_size=ck.get_warp_size())
        return plain((queries, keys, 8)), plain((queries, v_head, 8))
    product = partial(
        ck.WaveWiseMma, dtype, dtype, ck.float32, waves=waves, transposed_c=config.transposed_c
    )
    qk = product((queries, keys, HEAD_STEP))
    # Keys are dealt to lanes in the order in which the scores come out, so P needs no LDS.
    return qk, product((queries, v_head, max(qk.block_k, 16)), k_pack=qk.c_pack)


def rounded(weights: Any, dtype: Any) -> Any:
    """The weights in the operands' type.

    Where no instruction converts to bfloat16, `astype` spends most of its time on ties and NaNs.
    Neither matters here, since a NaN reaches the result through its row's sum.
    """
    if dtype != ck.bfloat16 or "cvt_bf16" in ck.current_target().features:
        return weights.astype(dtype)
    return ((weights.view(ck.uint32) + 0x8000) >> 16).astype(ck.uint16).view(ck.bfloat16)


def slices(length: int, product: Any) -> list[slice]:
    """The parts of a depth of `length` that `product` takes one at a time."""
    step = product.a.lengths[1]
    return [slice(start, start + step) for start in range(0, length, step)]
