import re
import shutil
from dataclasses import replace

import pytest
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

import cktile_jit as ck
from cktile_jit.backends import discovery, llvm_process
from cktile_jit.backends.llvmlite_toolchain import LlvmliteToolchain
from cktile_jit.backends.numba_hip_toolchain import LLVM
from cktile_jit.backends.toolchain import MID_END_LEVEL
from cktile_jit.families.schema.family import AMDGCN
from cktile_jit.targets import TARGETS, get_target
from tests.support import code_objects, rocm
from tests.support.kernels import add, random

X = random(8, 16)
AMD = [name for name, target in TARGETS.items() if target.triple == AMDGCN]

LOOP = """
define amdgpu_kernel void @count(ptr addrspace(1) %p) {
entry:
  br label %loop
loop:
  %i = phi i32 [0, %entry], [%next, %loop]
  store volatile i32 %i, ptr addrspace(1) %p
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, 4
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


def test_llvm_unrolls_no_loop():
    target = get_target("gfx942")
    assembly = discovery.find_toolchain(target).assembly(LOOP, target)
    assert assembly.count("global_store") == 1


def test_nvidias_assembler_is_told_to_unroll_no_loop():
    assembly = add.compile(X, X, X, target="sm_80").asm
    assert '.pragma "nounroll";' in assembly.partition(".entry")[0]


@pytest.mark.parametrize("name", ["gfx942", "gfx1201", "sm_90"])
def test_line_directives_name_sites_and_change_no_instruction(name):
    def instructions(assembly):
        return sorted(re.findall(r"^\t([a-z][\w.]+)\s", assembly, re.MULTILINE))

    compiled = add.compile(X, X, X, target=name)
    lines = {int(line) for line in re.findall(r"\.loc\s+\d+ (\d+)", compiled.asm_with_sites)} - {0}
    sources = {compiled.staged.sites[line - 1].where[0].source for line in lines}
    assert any("ck.store_tile" in source for source in sources)
    assert not re.search(r"\.loc\s", compiled.asm)
    assert instructions(compiled.asm_with_sites) == instructions(compiled.asm)


@pytest.mark.parametrize("name", AMD)
def test_the_toolchain_knows_every_amd_target(name):
    assert re.search(rf'\.amdgcn_target ".*-{name}"', add.compile(X, X, X, target=name).asm)


def test_a_target_that_the_toolchain_lacks_is_refused():
    future = replace(get_target("gfx1153"), name="gfx1159")
    with pytest.raises(ck.TileError, match=r"toolchain \S+ \(.*\) does not know gfx1159; upgrade"):
        add.compile(X, X, X, target=future)


def check_code_object(image, compiled):
    (metadata,) = code_objects.kernels(image).values()
    assert code_objects.is_linked_for_hsa(image)
    assert code_objects.target_of(image) == compiled.target.name
    assert metadata[".name"] == compiled.name
    assert metadata[".wavefront_size"] == compiled.target.wave_size
    assert metadata[".kernarg_segment_size"] == len(compiled.kernargs(X, X, X))
    assert not [a for a in metadata[".args"] if a[".value_kind"].startswith("hidden")]
    return metadata


@pytest.mark.numba_hip
@pytest.mark.parametrize("name", AMD)
def test_numba_hip_links_for_every_amd_target(name):
    compiled = add.compile(X, X, X, target=name)
    assert compiled.toolchain == "numba-hip"
    assert check_code_object(compiled.code_object, compiled)[".vgpr_count"] == compiled.vgprs


@pytest.mark.numba_hip
@pytest.mark.parametrize("name", ["gfx950", "gfx1100", "gfx1201"])
def test_assembling_the_text_gives_the_code_that_llvm_would_emit(name):
    compiled = add.compile(X, X, X, target=name)
    emitted = llvm_process.run(LLVM, "generate", compiled.llvm_ir, name, MID_END_LEVEL, True)
    toolchain = discovery.find_toolchain(compiled.target)
    direct = code_objects.sections(toolchain.link(emitted, compiled.target))
    assembled = code_objects.sections(compiled.code_object)
    assert assembled[".text"].startswith(direct[".text"])  # The wrapper adds its own padding.
    assert (assembled[".rodata"], assembled[".note"]) == (direct[".rodata"], direct[".note"])


@pytest.mark.numba_hip
def test_an_error_that_ends_llvm_does_not_end_python():
    target = get_target("gfx942")
    toolchain = discovery.find_toolchain(target)
    oversized = "@lds = addrspace(3) global [99999 x i8] poison" + LOOP.replace(
        "ptr addrspace(1) %p\n", "ptr addrspace(3) @lds\n"
    )
    with pytest.raises(ck.TileError, match=r"(?s)LLVM stopped.*local memory"):
        toolchain.assembly(oversized, target)
    assert "global_store" in toolchain.assembly(LOOP, target)


@intrinsic
def swap_halves(typing_context, value):
    def codegen(context, builder, signature, args):
        kind = ir.FunctionType(args[0].type, [args[0].type])
        return builder.call(ir.Function(builder.module, kind, "llvm.amdgcn.permlane64.i32"), args)

    return types.int32(types.int32), codegen


def test_a_users_instruction_that_the_target_lacks_does_not_end_python():
    @ck.tile_kernel
    def kernel(x):
        ck.store_scalar(x, ck.thread_id(), swap_halves(ck.load_scalar(x, ck.thread_id())))

    x = random(64, dtype="int32")
    with pytest.raises(ck.TileError, match=r"(?s)LLVM stopped.*check that the target has"):
        kernel.compile(x, target="gfx90a")
    assert "v_permlane64" in kernel.compile(x, target="gfx1100").asm


@pytest.mark.skipif(not (rocm.is_installed() or shutil.which("ld.lld")), reason="needs ld.lld")
def test_llvmlite_links_with_lld(monkeypatch):
    monkeypatch.setenv("CKTILE_TOOLCHAIN", "llvmlite")
    compiled = ck.tile_kernel(add.__wrapped__).compile(X, X, X, target="gfx950")
    assert compiled.toolchain == "llvmlite"
    assert check_code_object(compiled.code_object, compiled)[".vgpr_count"] == compiled.vgprs


def test_without_a_linker_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(ck.TileError, match=r"ld\.lld.*apt install lld"):
        LlvmliteToolchain().code_object(LOOP, "", get_target("gfx942"))


def test_a_toolchain_that_cannot_be_had_is_refused(monkeypatch):
    monkeypatch.setenv("CKTILE_TOOLCHAIN", "hipcc")
    with pytest.raises(ck.TileError, match="'hipcc'; use 'numba-hip' or 'llvmlite'"):
        discovery.find_toolchain(get_target("gfx942"))
    monkeypatch.setenv("CKTILE_TOOLCHAIN", "numba-hip")
    monkeypatch.setattr(discovery, "_missing_for_hip", lambda: "ROCm is not installed")
    with pytest.raises(ck.TileError, match="asks for numba-hip, but ROCm is not installed"):
        discovery.find_toolchain(get_target("gfx942"))


@pytest.mark.numba_hip
def test_an_llvm_that_does_not_load_is_reported_as_a_broken_rocm(monkeypatch):
    monkeypatch.setattr("cktile_jit.backends.numba_hip_toolchain.LLVM", "no_such_module")
    with pytest.raises(ck.TileError, match=r"(?s)do not work.*no_such_module.*=llvmlite"):
        discovery._numba_hip.__wrapped__().assembly(LOOP, get_target("gfx942"))
