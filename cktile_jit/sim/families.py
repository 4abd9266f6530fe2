"""Where one instruction behaves differently from one family of GPUs to another.

Sections are those of AMD's ISA manuals. What is `disputed` is modelled by its best source, and
`selftest` asks a card about it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cktile_jit.dtypes import DType, DTypes, DTypeTable
from cktile_jit.targets import Target


class Fact(NamedTuple):
    holds: bool
    disputed: bool = False


YES, NO = Fact(True), Fact(False)
LIKELY, UNLIKELY = Fact(True, disputed=True), Fact(False, disputed=True)
_GLC, _SC0_SC1, _SCOPE_DEV = 1, 17, 16
_FNUZ = DTypeTable({"fp8": "float8_e4m3fnuz", "bf8": "float8_e5m2fnuz"})
_OCP = DTypeTable({"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"})


class Family(NamedTuple):
    #: A float32 atomic addition in global memory reads and writes a subnormal as zero.
    atomics_flush: Fact
    #: A buffer's range check adds the wave's offset to the lane's.
    counts_wave_offset: Fact = NO
    #: The cache policy of a buffer access that goes past the caches.
    bypass_policy: int | None = None
    #: With A and B of these types, a matrix instruction flushes subnormals in A, B, C and D.
    flushing_products: Sequence[DType] = ()
    #: What "fp8" and "bf8" mean in the names of AMD's instructions.
    eight_bit_floats: Mapping[str, DType] = DTypeTable({})


# Atomics flush by CDNA2 9.5.2, CDNA3 and CDNA4 9.2.2 and RDNA3 13.2, but LLVM's feature tables
# agree only for CDNA2. They do not by RDNA4 13.2. NVIDIA's flushing was measured on an H100.
#
# The wave's offset counts by RDNA3 9.4.1, which RDNA4 is taken to follow. The CDNA manuals leave it
# out, but AMD's emulator counts it on all of CDNA, to match a gfx950 (ROCm/rocm-systems#10928).
#
# Products flush by CDNA2 7.1, and do not by CDNA3 7.3 and CDNA4 7.4. The RDNA manuals do not say.
FAMILIES = {
    "cdna2": Family(YES, UNLIKELY, _GLC, flushing_products=DTypes("float16", "bfloat16")),
    "cdna3": Family(LIKELY, UNLIKELY, _SC0_SC1, eight_bit_floats=_FNUZ),
    "cdna4": Family(LIKELY, LIKELY, _SC0_SC1, eight_bit_floats=_OCP),
    "rdna3": Family(LIKELY, YES, _GLC),
    "rdna4": Family(NO, YES, _SCOPE_DEV, eight_bit_floats=_OCP),
    "ampere": Family(YES),
    "hopper": Family(YES),
}


def family_of(target: Target) -> Family:
    return FAMILIES[target.family]
