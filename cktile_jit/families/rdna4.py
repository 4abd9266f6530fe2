"""RDNA4: the Radeon 9000 series."""

from __future__ import annotations

from cktile_jit.families import rdna
from cktile_jit.families.schema.banks import SHARK, TRITON, BankRow, runs_of
from cktile_jit.families.schema.card import card
from cktile_jit.families.schema.family import AMDGCN, KIB, Chip, Family
from cktile_jit.families.schema.rules import LOAD, SCALAR_LOAD, STORE, Queue, Rules
from cktile_jit.families.schema.sources import RECALLED

FAMILY = Family(
    name="rdna4",
    triple=AMDGCN,
    wave_size=32,
    features=f"{rdna.FEATURES} fp8_ocp nan_minmax buffer_add_bf16 atomic_bf16 buffer_add_f16 "
    "global_load_tr packed_block_ids",
    chips={
        "gfx1200": Chip(rdna.LARGE_UNIT, 64 * KIB, card("RX 9060 XT", 16, 3.1, 320, 32, RECALLED)),
        "gfx1201": Chip(rdna.LARGE_UNIT, 64 * KIB, card("RX 9070 XT", 32, 2.97, 640, 64, RECALLED)),
    },
    buffer_flags=rdna.BUFFER_FLAGS,
    cache_policies=(1, 16, 16),
    banks={
        ("read", 32): BankRow(runs_of(32), (SHARK,)),
        ("read", 64): BankRow(runs_of(16), (SHARK,)),
        ("read", 96): BankRow(runs_of(8), (TRITON,)),
        ("read", 128): BankRow(runs_of(8), (SHARK, TRITON)),
        ("write", 128): BankRow(runs_of(8), (TRITON,)),
    },
    rules=Rules(
        queues=(
            Queue("loadcnt", rf"{LOAD}|global_inv", fills_in_order=False),
            Queue("storecnt", rf"{STORE}|global_wb"),
            Queue("dscnt", "ds_|flat_"),
            Queue("kmcnt", SCALAR_LOAD, ordered=False, fills_in_order=False),
        ),
        waits={
            **{f"s_wait_{n}": {n: rdna.WHOLE} for n in ("loadcnt", "storecnt", "dscnt", "kmcnt")},
            **{
                f"s_wait_{n}_dscnt": {n: rdna.HIGH, "dscnt": rdna.WHOLE}
                for n in ("loadcnt", "storecnt")
            },
        },
        counters_source="RDNA4 5.7.1",
        gaps=(rdna.wmma_gap("RDNA4 7.12.1"),),
        spacers="v_",
        full_barrier_waits_for=rdna.GLOBAL_ACCESS,
        keep_halves_apart="",
        operand_rules=(("block-id", "RDNA4 3.5.3.4"),),
    ),
    machine=rdna.machine((r"\w+_b?f16$", 16), ("v_s?wmma", 8)),
)
