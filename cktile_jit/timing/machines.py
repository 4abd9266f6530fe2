"""Each AMD family's compute unit, as the model sees it. Times are in cycles."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

from cktile_jit.errors import TileError
from cktile_jit.targets import SIMDS, Target, get_target
from cktile_jit.timing.sources import (
    CALCULATOR,
    GUESS,
    LLVM_SCHEDULE,
    WHITE_PAPER,
    Source,
    fitted,
    guessed,
    published,
    sourced,
    tutorial,
)


class Product(NamedTuple):
    """Matrix instructions whose `Operation.name` starts with `pattern`."""

    pattern: str
    #: For which it holds the matrix pipe, and of those, for which no vector instruction can issue.
    cycles: int
    blocking: int
    source: Source


class Vector(NamedTuple):
    """Other vector instructions, likewise."""

    pattern: str
    #: For which it holds its wave, and the SIMD's vector ALU.
    cycles: int
    blocking: int
    source: Source
    #: Until its result can be used, where that is longer.
    latency: int = 0
    #: Whether it can run while a product does.
    overlaps: bool = True


@dataclass(frozen=True, eq=False)
class Machine:
    """A CU, or on RDNA a WGP. Of the instructions' rows, the first that matches holds."""

    products: tuple[Product, ...]
    vectors: tuple[Vector, ...]
    #: Between a wave's chances to issue.
    slot: int
    #: What LDS serves in a cycle. Each pair of SIMDs has a bus with its share of that.
    lds_bytes: int
    lds_latency: int
    #: The accesses that wait for each bus.
    lds_queue: int
    shortest_lds_access: int
    #: On the bus, for a write's address and for each of its words. It holds its wave meanwhile.
    lds_write_word: int
    #: What the path to global memory takes in a cycle. Over 4 bytes a lane cost as much as 16.
    memory_bytes: int
    memory_latency: int
    memory_queue: int
    #: The bytes that may be in flight.
    memory_flight: int
    scalar_latency: int
    #: From the last arrival at a barrier until it opens.
    barrier: int
    taken_branch: int
    #: From a block's end to the start of the next in its place.
    dispatch: int
    sources: Mapping[str, Source]
    simds: int = SIMDS

    def product(self, name: str) -> Product:
        return _row(self.products, name)

    def vector(self, name: str) -> Vector:
        return _row(self.vectors, name)

    def halved(self) -> Machine:
        """One CU of a WGP, for code that was compiled to keep a block within one."""
        shared = ("simds", "lds_bytes", "memory_bytes", "memory_queue", "memory_flight")
        return replace(self, **{name: getattr(self, name) // 2 for name in shared})


Row = TypeVar("Row", Product, Vector)


@lru_cache(maxsize=2048)
def _row(rows: tuple[Row, ...], name: str) -> Row:
    for row in rows:
        if re.match(row.pattern, name):
            return row
    raise TileError(f"the timing model knows no instruction {name} on this target")


_TRANSCENDENTAL = r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
_ATTENTION = tutorial("kernels/attention/README.md")
_LDS_PAGE = tutorial("docs/lds_throughput.md")
_LOADS_PAGE = tutorial("docs/tcp_bound_tile_model.md")
_CDNA4_MANUAL = published("CDNA4 ISA manual, the tables of matrix instructions")


def _by_shape(kind: str, cycles: int, blocking: int | None, source: Source) -> list[Product]:
    """`cycles` are those of a 16x16 result. With no `blocking`, nothing runs beside them."""
    shapes = {"16x16": cycles, "32x32": 2 * cycles, "4x4": 8}
    return [
        Product(rf"(?={kind})\w+_{shape}x", n, min(blocking or n, n), source)
        for shape, n in shapes.items()
    ]


def _doubles(cycles: int, source: Source) -> list[Product]:
    small = Product("v_mfma_f64_4x4", cycles // 2, cycles // 2, source)
    return [small, Product("v_mfma_f64", cycles, cycles, source)]


def _mi300_products(doubles: int, blocking: int, source: Source) -> tuple[Product, ...]:
    return (
        *_doubles(doubles, source),
        *_by_shape(r"\w+_f32$", 32, None, source),
        *_by_shape(r"\w+_[24]b_|\w+_f8f6f4$", 32, blocking, source),
        *_by_shape("v_smfmac", 16, 8, source),
        *_by_shape("v_mfma", 16, blocking, source),
    )


def _cdna(
    products: tuple[Product, ...], transcendental: Vector, **own: tuple[int, Source]
) -> Machine:
    vectors = (
        Vector(rf"{_TRANSCENDENTAL}f64", 16, 16, GUESS),
        transcendental,
        Vector(r"v_pk_\w+_f32", 4, 4, _ATTENTION, overlaps=False),
        Vector("v_", 4, 4, _ATTENTION),
    )
    constants = {
        "slot": (4, _LDS_PAGE),
        "lds_bytes": (128, WHITE_PAPER),
        "lds_latency": (64, _LDS_PAGE),
        "lds_queue": (8, _LDS_PAGE),
        "shortest_lds_access": (2, GUESS),
        "lds_write_word": (4, fitted("the cost is published; that it holds its wave is fitted")),
        "memory_bytes": (64, tutorial("kernels/gemm/a16w16/v8_sliceMN/README.md")),
        "memory_latency": (727, fitted("a published 44 KB in 1,000 cycles, scaled to 32 KB")),
        "memory_queue": (12, _LOADS_PAGE),
        "memory_flight": (32768, _LOADS_PAGE),
        "scalar_latency": (100, GUESS),
        "barrier": (8, GUESS),
        "taken_branch": (16, GUESS),
        "dispatch": (400, GUESS),
    }
    return Machine(products, vectors, **sourced(constants | own))


def _rdna(*products: tuple[str, int]) -> Machine:
    vectors = (
        Vector(r"v_\w+_f64", 32, 32, LLVM_SCHEDULE, latency=38),
        Vector(_TRANSCENDENTAL, 4, 1, LLVM_SCHEDULE, latency=10),
        Vector(r"v_(mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64)", 4, 4, LLVM_SCHEDULE, latency=8),
        Vector("v_", 1, 1, LLVM_SCHEDULE, latency=5),
    )
    guesses = {
        "lds_latency": 64,
        "lds_queue": 16,
        "shortest_lds_access": 1,
        "lds_write_word": 2,
        "memory_bytes": 128,
        "memory_latency": 400,
        "memory_queue": 24,
        "memory_flight": 65536,
        "scalar_latency": 100,
        "barrier": 16,
        "taken_branch": 16,
        "dispatch": 400,
    }
    constants = {
        "slot": (1, LLVM_SCHEDULE),
        "lds_bytes": (256, published("RDNA3 ISA manual: 64 banks of 4 bytes")),
        **{name: (value, GUESS) for name, value in guesses.items()},
    }
    rows = tuple(Product(pattern, n, n, CALCULATOR) for pattern, n in products)
    return Machine(rows, vectors, **sourced(constants))


_SLOW_TRANSCENDENTAL = Vector(_TRANSCENDENTAL, 16, 16, WHITE_PAPER)

MACHINES = {
    "cdna2": _cdna(
        (*_doubles(32, CALCULATOR), *_by_shape("v_mfma", 32, 4, CALCULATOR)),
        _SLOW_TRANSCENDENTAL,
        memory_flight=(16384, guessed("the size of its L1, as on later families")),
    ),
    "cdna3": _cdna(_mi300_products(32, 4, CALCULATOR), _SLOW_TRANSCENDENTAL),
    "cdna4": _cdna(
        _mi300_products(64, 8, _CDNA4_MANUAL),
        Vector(_TRANSCENDENTAL, 8, 8, _ATTENTION),
        lds_bytes=(256, _LDS_PAGE),
    ),
    "rdna3": _rdna((r"\w+_iu4", 16), ("v_wmma", 32)),
    "rdna4": _rdna((r"\w+_b?f16$", 16), ("v_s?wmma", 8)),
}


def machine_of(target: str | Target) -> Machine:
    """The constants of an AMD target's compute unit.

    Their `sources` say whether each is published, fitted or guessed. Most of RDNA's are guessed.
    """
    target = get_target(target)
    if target.family not in MACHINES:
        raise TileError(
            f"the timing model reads AMD's machine code, and {target} has only PTX, which its "
            "driver compiles further; time the kernel on a card with `do_bench`"
        )
    return MACHINES[target.family]
