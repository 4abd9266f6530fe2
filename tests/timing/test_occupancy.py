import math
import re

import pytest

from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.backends.toolchain import Resources, read_resources
from cktile_jit.targets import get_target, targets_with
from cktile_jit.timing.occupancy import occupancy


def compiled_to_use(target, vgprs, sgprs, lds_bytes, waves):
    threads = waves * target.wave_size
    claims = f"v,~{{v{vgprs - 1}}},~{{s{sgprs - 1}}}"
    toolchain = find_toolchain(target)
    return toolchain.assembly(
        f"""
        @lds = internal addrspace(3) global [{lds_bytes} x i8] undef
        define amdgpu_kernel void @kernel() #0 {{
          call void asm sideeffect "", "{claims}"(ptr addrspace(3) @lds)
          ret void
        }}
        attributes #0 = {{ "amdgpu-flat-work-group-size"="{threads},{threads}" "amdgpu-no-agpr" }}
        """,
        target,
    )


@pytest.mark.parametrize("name", targets_with("amdgcn"))
def test_agrees_with_llvm(name):
    target = get_target(name)
    # LLVM neither rounds LDS up nor keeps to whole blocks for registers; here neither matters.
    cases = [(vgprs, 10, 0, 4) for vgprs in (10, 65, 97, 121, 169, 241)]
    cases += [(10, 99, 0, 4), (10, 10, 20480, 3), (10, 10, 61440, 8), (10, 10, 0, 12)]
    for vgprs, sgprs, lds_bytes, waves in cases:
        assembly = compiled_to_use(target, vgprs, sgprs, lds_bytes, waves)
        found = occupancy(target, waves * target.wave_size, lds_bytes, read_resources(assembly))
        expected = int(re.search(r"; Occupancy: (\d+)", assembly)[1])
        assert math.ceil(found.waves_per_simd) == expected, (vgprs, sgprs, lds_bytes, waves)


@pytest.mark.parametrize(
    ("name", "threads", "lds_bytes", "vgprs", "sgprs", "blocks", "limited_by"),
    [
        ("gfx942", 256, 0, 64, 20, 8, ("wave slots",)),
        ("gfx942", 256, 0, 65, 20, 7, ("VGPRs",)),
        ("gfx942", 256, 0, 20, 106, 7, ("SGPRs",)),
        ("gfx942", 1024, 0, 80, 20, 1, ("VGPRs",)),
        ("gfx942", 256, 21845, 20, 20, 2, ("LDS",)),
        ("gfx950", 256, 65536, 256, 20, 2, ("VGPRs", "LDS")),
        ("sm_90", 32, 0, 16, 0, 32, ("block slots",)),
        ("sm_90", 256, 0, 168, 0, 1, ("VGPRs",)),
        ("sm_86", 128, 50 * 1024, 32, 0, 1, ("LDS",)),
    ],
)
def test_names_the_limit(name, threads, lds_bytes, vgprs, sgprs, blocks, limited_by):
    found = occupancy(get_target(name), threads, lds_bytes, Resources(vgprs, 0, sgprs, 0, 0))
    assert (found.blocks, found.limited_by, found.upper_bound) == (blocks, limited_by, False)


def test_unknown_registers_give_a_bound():
    found = occupancy(get_target("sm_90"), 256, 100_000, Resources())
    assert str(found) == "at most 4 of 16 waves per SIMD (2 blocks per SM), limited by LDS"
