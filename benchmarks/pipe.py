"""How busy the ready kernels and Triton's keep AMD's matrix pipe, by the timing model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.attention import SHAPE, TARGETS
from benchmarks.matmul import SIZE, TILES
from benchmarks.peers.modelled import matrix_use, spills

#: By family, the environments to try Triton in. On CDNA4 its ping-pong is off unless forced.
ENVIRONMENTS: dict[str, list[dict[str, str]]] = {
    "cdna4": [{}, {"TRITON_HIP_USE_ASYNC_COPY": "0", "TRITON_HIP_USE_BLOCK_PINGPONG": "1"}]
}


class Tried(NamedTuple):
    """One of Triton's settings. The greatest is the best."""

    per_cent: float
    keeps_to_registers: bool
    setting: str


def run() -> Iterator[Figure | Skipped]:
    if why := missing("triton"):
        yield Skipped("Triton's matrix pipe", why)
    a, q = np.empty((SIZE, SIZE), np.float16), np.empty(SHAPE, np.float16)
    for target in TARGETS:
        cases = {
            "matmul, B along k": (partial(ck.ops.matmul, a, a.T), partial(gemms, target, "k")),
            "matmul, B along n": (partial(ck.ops.matmul, a, a), partial(gemms, target, "n")),
            "attention": (partial(ck.ops.attention, q, q, q), partial(attentions, target)),
        }
        for name, (call, peers) in cases.items():
            yield figure(f"{name}, {target}", target, call, [] if why else peers())


def figure(
    title: str, target: str, call: Callable[[], Any], peers: list[Any], what: str = "float16"
) -> Figure:
    with ck.dry_run(target) as dry:
        call()
    [kernel] = (launch.kernel for launch in dry.launches)
    timing = kernel.report().timing
    assert timing and not kernel.spills and not kernel.hazards
    values = {"cktile_jit": 100 * timing.matrix_use}
    note = f"modelled, and no speed; {what}; {kernel.toolchain}; ours is bound by {timing.bound}"
    environments = ENVIRONMENTS.get(kernel.target.family, [{}])
    if tried := [try_triton(target, *pair) for pair in product(peers, environments)]:
        best = max(tried)
        values["Triton" if best.keeps_to_registers else "Triton, spilling"] = best.per_cent
        note += f"; Triton's best of {len(tried)} settings: {best.setting}"
    return Figure(title, "per cent of cycles with the matrix pipe busy", values, "higher", note)


def gemms(target: str, b_contiguous: str) -> list[Any]:
    """Of the largest tile, as ours is. The model has no L2, so small ones would get off lightly."""
    from benchmarks.peers.triton_gemm import AMD_OPTIONS, compile_gemm

    largest, _ = max(TILES[target])
    return [
        partial(compile_gemm, target, block, waves, b_contiguous, **options)
        for block, waves in TILES[target]
        for options in AMD_OPTIONS[ck.get_target(target).family]
        if block == largest
    ]


def attentions(target: str) -> list[Any]:
    from benchmarks.peers.triton_attention import amd_settings, compile_attention
    from benchmarks.peers.triton_gemm import AMD_OPTIONS

    options = AMD_OPTIONS[ck.get_target(target).family]
    return [
        partial(compile_attention, target, SHAPE[3], **settings, **more)
        for settings, more in product(amd_settings(target), options)
    ]


def try_triton(target: str, compile_: partial[Any], environment: dict[str, str]) -> Tried:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, environment, TRITON_CACHE_DIR=cache),
    ):
        compiled = compile_()
        return Tried(
            100 * matrix_use(compiled, target),
            not spills(compiled),
            f"{compiled.metadata.num_warps} waves, {compile_.keywords | environment}",
        )
