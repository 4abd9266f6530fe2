"""Attention for training, by the timing model: the backward beside Triton's, and the forward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.attention import SHAPE, TARGETS
from benchmarks.pipe import ENVIRONMENTS, Tried, try_triton
from cktile_jit.ops.flash import passes
from cktile_jit.ops.flash.rules import Rules

#: How many products each kernel makes. One pass has no more than are needed.
PRODUCTS = {"dQ": 3, "dK and dV": 4, "one pass": 5}
UNIT = "per cent of cycles with the matrix pipe busy"


def run() -> Iterator[Figure | Skipped]:
    if why := missing("triton"):
        yield Skipped("Triton's backward pass", why)
    for target in TARGETS:
        yield forward(target)
        yield backward(target, with_triton=not why)


def _new(shape: tuple[int, ...]) -> Any:
    return np.empty(shape, np.float32)


def _uses(target: str, call: Callable[[], Any], count: int) -> tuple[list[float], str]:
    """Of the call's last kernels, and their toolchain."""
    with ck.dry_run(target) as dry:
        call()
    kernels = [launch.kernel for launch in dry.launches[-count:]]
    assert not any(kernel.spills or kernel.hazards for kernel in kernels)
    return [100 * kernel.report().timing.matrix_use for kernel in kernels], kernels[0].toolchain


def forward(target: str) -> Figure:
    q, values = np.empty(SHAPE, np.float16), {}
    training = partial(passes.forward, q, q, q, q, _new((3, *SHAPE[:3])), Rules(), _new)
    calls = {
        "ops.attention": partial(ck.ops.attention, q, q, q),
        "the kernel for options": training,
    }
    for name, call in calls.items():
        [values[f"cktile_jit, {name}"]], toolchain = _uses(target, call, 1)
    note = f"modelled, and no speed; float16; {toolchain}"
    return Figure(f"attention's forward with no options, {target}", UNIT, values, "higher", note)


def backward(target: str, with_triton: bool) -> Figure:
    q = np.empty(SHAPE, np.float16)
    args = (q, q, q), (q, _new((3, *SHAPE[:3]))), (q, None), (q, q, q, None), Rules(), _new
    uses, toolchain = _uses(target, partial(passes.backward, *args), 2)
    values = {"cktile_jit": _needed(*uses)}
    note = (
        f"modelled, and no speed; float16; {toolchain}; our kernels for dQ and for dK and dV keep "
        f"the pipe {uses[0]:.0f} and {uses[1]:.0f} per cent busy"
    )
    if with_triton:
        best = {part: _tritons_best(target, part) for part in PRODUCTS}
        *two, one = best.values()
        values["Triton, two passes"] = _needed(*(tried.per_cent for tried in two))
        values["Triton, one pass with atomics"] = one.per_cent
        for part, (per_cent, fits, setting) in best.items():
            note += (
                f"; Triton's best for {part}: {per_cent:.0f}, {'spilling, ' * (not fits)}{setting}"
            )
    unit = "per cent of cycles spent on the five products that are needed"
    return Figure(f"attention's backward, {target}", unit, values, "higher", note)


def _needed(for_q: float, for_kv: float) -> float:
    """Two passes make two products twice, which does not count."""
    return PRODUCTS["one pass"] / (PRODUCTS["dQ"] / for_q + PRODUCTS["dK and dV"] / for_kv)


def _tritons_best(target: str, part: str) -> Tried:
    from benchmarks.peers.triton_attention_backward import amd_settings, compile_backward

    environments = ENVIRONMENTS.get(ck.get_target(target).family, [{}])
    return max(
        try_triton(
            target, partial(compile_backward, target, SHAPE[3], part, **settings), environment
        )
        for settings, environment in product(amd_settings(target, part), environments)
    )
