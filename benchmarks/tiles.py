"""How near `ops.matmul`'s choice of an AMD tile, made by a formula, comes to the full model's."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure
from cktile_jit.pipelines import tiles_for

TARGETS = ("gfx942", "gfx950", "gfx1201")
#: (m, n, k): decoding, small batches, squares, tiles that just overfill the card, and a long K.
PROBLEMS = (
    (16, 4096, 4096),
    (64, 14336, 4096),
    (256, 4096, 4096),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (3000, 3000, 1024),
    (4608, 4608, 1024),
    (4096, 4096, 4096),
    (128, 128, 32768),
)
SPLITS = (1, 4, 16, 64)


def run() -> Iterator[Figure]:
    for target in TARGETS:
        ratios = {sizes: chosen_over_best(target, *sizes) for sizes in PROBLEMS}
        worst = max(ratios, key=ratios.__getitem__)
        yield Figure(
            f"matmul's tile on {target}",
            "modelled cycles over those of the best tile and split",
            {
                "cktile_jit, mean": statistics.mean(ratios.values()),
                "cktile_jit, worst": ratios[worst],
            },
            note=f"modelled; float16; {len(PROBLEMS)} problems, of which the worst is {worst}",
        )


def chosen_over_best(target: str, m: int, n: int, k: int) -> float:
    a, b = np.empty((m, k), np.float16), np.empty((n, k), np.float16).T

    def cycles(**options: Any) -> float:
        with ck.dry_run(target) as dry:
            ck.ops.matmul(a, b, **options)
        return sum(launch.timing.cycles for launch in dry.launches)

    card = ck.timing.card_of(ck.get_target(target))
    others = [
        cycles(block=(tile.m, tile.n, tile.k_bytes // 2), waves=tile.waves, split_k=parts)
        for tile in tiles_for(target).gemm
        for parts in SPLITS
        if parts == 1 or (parts * m * n <= 4 * card.units * tile.m * tile.n and 256 * parts <= k)
    ]
    chosen = cycles()
    return chosen / min(chosen, *others)
