"""Fences, and the orders of atomics."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cktile_jit.sim.ir import Function, Instruction
from cktile_jit.sim.models.launch import BARRIER
from cktile_jit.sim.routines import orders
from cktile_jit.sim.translate.reader import Reader, opcode

ORDERING = re.compile(
    r'(?: ?syncscope\(("\d+")\))?'
    r"((?:(?:^| )(?:unordered|monotonic|acquire|release|acq_rel|seq_cst))+)(?=$|, align)"
)
_ORDERED = ("fence", "atomicrmw", "cmpxchg", "load atomic", "store atomic")
#: Within a wave, the simulator runs everything in order. Any scope not named here is the device.
_WAVE_SCOPES, _BLOCK_SCOPES = ("singlethread", "wavefront"), ("workgroup", "block")


def is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode == "call" and re.search(BARRIER, instruction.text) is not None


def drop_fences_of_barriers(function: Function) -> None:
    """The model of a barrier covers those round it."""
    for block in function.blocks.values():
        own = set()
        for at in (at for at, each in enumerate(block) if is_barrier(each)):
            before = next((n for n in reversed(range(at)) if block[n].opcode != "call"), None)
            own |= {before, at + 1}
        block[:] = [
            each
            for at, each in enumerate(block)
            if not (at in own and each.opcode == "fence")
            or _order_of(function, each.text).spans_device
        ]


def has_orders(function: Function) -> bool:
    """Whether anything acquires. If not, no release matters."""
    return any(
        "llvm.nvvm.membar" in text or (kind in _ORDERED and _order_of(function, text).acquires)
        for block in function.blocks.values()
        for _, kind, text, _ in block
    )


class _Order(NamedTuple):
    releases: bool
    acquires: bool
    spans_device: bool


def _order_of(function: Function, text: str) -> _Order:
    quoted, names = ORDERING.findall(text)[-1]
    scope = function.unquote(quoted).decode().removesuffix("one-as").rstrip("-")
    if scope in _WAVE_SCOPES:
        return _Order(releases=False, acquires=False, spans_device=False)
    both = "acq_rel" in names or "seq_cst" in names
    return _Order(
        both or "release" in names, both or "acquire" in names, scope not in _BLOCK_SCOPES
    )


@contextmanager
def in_order(reader: Reader, text: str) -> Iterator[None]:
    """Surrounds an atomic instruction with the fences that its order stands for."""
    program, order = reader.program, _order_of(reader.function, text)
    if program.has_orders and order.releases:
        program.run(orders.release, to_device=order.spans_device)
    yield
    if program.has_orders and order.acquires:
        program.run(orders.acquire, from_device=order.spans_device)


@opcode("fence")
def _fence(reader: Reader, text: str) -> None:
    """One that does both passes on what it acquires."""
    program, order = reader.program, _order_of(reader.function, text)
    if program.has_orders and order.acquires:
        program.run(orders.acquire, from_device=order.spans_device)
    if program.has_orders and order.releases:
        program.run(orders.release, to_device=order.spans_device)
