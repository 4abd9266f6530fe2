"""Each of LLVM's known faults: it is gone with its remedy, and found again without."""

import re
from dataclasses import replace

import pytest
from llvmlite.binding import llvm_version_info

import cktile_jit as ck
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.selftest import hazards
from cktile_jit.selftest.inputs import Inputs

pytestmark = pytest.mark.hazardous
#: What to find in the module, and what to leave in its place.
WAITS = r'.*call void @"llvm\.amdgcn\.s\.wait.*', ""
ANCHORS = r'.*call void asm sideeffect "", "v".*', ""
PINS = (
    r'call i32 asm "", "=[sv],0"\(i32 (\S+)\) nounwind willreturn memory\(none\)',
    r"or i32 \1, 0",
)
BLOCK_MASK = rf"and i32 (\S+), 65535|{PINS[0].replace('[sv]', 's')}", r"or i32 \1\2, 0"
EVERY = (20, 22, 23)


def launched(name, target, monkeypatch):
    monkeypatch.setattr(hazards, "BLOCKS", 4)
    (check,) = (each for each in hazards.hazard_checks(target, Inputs()) if name in each.name)
    with ck.simulate(target, checks=False) as run:
        check.launch(*check.arguments)
    return run.launches[0].kernel


@pytest.mark.parametrize(
    "name, target, remedy, rule, faulty",
    [
        ("block_sync at a loop's head, in LDS", "gfx942", WAITS, "barrier-wait", EVERY),
        ("block_sync_lds at a loop's head", "gfx1100", WAITS, "barrier-wait", (22, 23)),
        ("block_sync_lds at a loop's head", "gfx1201", WAITS, "barrier-wait", (22, 23)),
        ("in memory", "gfx1201", WAITS, "barrier-wait", (22, 23)),
        ("in memory", "gfx1100", (r".*buffer\.store.*<i32 0.*", ""), "barrier-wait", (22, 23)),
        ("lane ^ 32", "gfx950", ANCHORS, "lane-mask", (20,)),
        ("lane ^ 16", "gfx1100", ANCHORS, "lane-mask", (20,)),
        (": product", "gfx1100", ANCHORS, "lane-mask", (20, 22)),
        (": product", "gfx1201", ANCHORS, "lane-mask", (20,)),
        ("scaled product", "gfx950", ANCHORS, "lane-mask", (20, 22)),
        ("run-time scale", "gfx950", PINS, "scale-register", (20,)),
        ("constant scale", "gfx950", PINS, "scale-register", (20,)),
        ("block_id(1)", "gfx1201", BLOCK_MASK, "block-id", EVERY),
    ],
)
def test_a_fault_returns_without_its_remedy(name, target, remedy, rule, faulty, monkeypatch):
    kernel = launched(name, ck.get_target(target), monkeypatch)
    assert not kernel.hazards
    bare, removed = re.subn(*remedy, kernel.llvm_ir)
    assert removed
    if (23 if kernel.toolchain == "numba-hip" else llvm_version_info[0]) in faulty:
        asm = find_toolchain(kernel.target).assembly(bare, kernel.target)
        assert {hazard.rule for hazard in ck.check_assembly(asm, target)} == {rule}


@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_llvm_leaves_room_after_a_wide_store_only_with_no_scalar_offset(name, monkeypatch):
    def short_gaps(target):
        llvm_ir = launched("wide store", target, monkeypatch).llvm_ir
        asm = find_toolchain(target).assembly(llvm_ir, target)
        return {hazard.rule for hazard in ck.check_assembly(asm, target)}

    target = ck.get_target(name)
    assert not short_gaps(target)
    assert short_gaps(replace(target, features=target.features - {"late_store_data"})) == {
        "store-data"
    }
