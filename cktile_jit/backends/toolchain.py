"""What every toolchain does with a staged module, and what its assembly says about the kernel."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from cktile_jit.backends.mending import mended
from cktile_jit.errors import TileError
from cktile_jit.families.schema.family import AMDGCN, NVPTX
from cktile_jit.module import CROWDED
from cktile_jit.targets import Target

#: Staging leaves straight-line vector code, so the mid-end only tidies up: at this level it inlines
#: and runs SROA, early CSE, instcombine, simplifycfg, loop rotation and LICM. The vectorisers are
#: off, and so is unrolling, which is staging's to do.
MID_END_LEVEL = 1


def options_for(llvm_ir: str) -> tuple[str, ...]:
    """LLVM's options. They hold for the life of a process, so only `llvm_process` sets any."""
    return ("-vgpr-regalloc=basic", "-enable-post-misched=false") if CROWDED in llvm_ir else ()


#: LLVM's target features for each triple. PTX 8.0 would bring `add.s16x2`, whose constant operand
#: the assemblers of CUDA 12.9 and 13.0 can turn into zero.
FEATURES = {AMDGCN: "", NVPTX: "+ptx78"}
#: Added to each module. NVIDIA's assembler would unroll loops itself, and CUDA 13.0's miscounts one
#: whose unsigned counter passes zero, as that of `range(n, -3, -2)` does: the kernel never ends.
MODULE_DIRECTIVES = {AMDGCN: "", NVPTX: r'module asm ".pragma \22nounroll\22;"'}


@cache
def options_digest() -> str:
    """Stands for every option that LLVM and the linker are given, and for the checker's rules."""
    package = Path(__file__).parents[1]
    folders = "backends", "assembly", "families"
    sources = sorted(source for name in folders for source in (package / name).rglob("*.py"))
    return sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class Toolchain(ABC):
    """One build of LLVM. A module never passes from one to another: their text formats differ."""

    name: str
    #: The versions of all that shapes the output. The disk cache's key holds it.
    version: str

    def assembly(self, llvm_ir: str, target: Target) -> str:
        """Optimise a module and generate AMDGPU assembly or PTX."""
        self.require(target)
        return self._generate(mended(llvm_ir, target, self._generate), target)

    @abstractmethod
    def _generate(self, llvm_ir: str, target: Target) -> str:
        """`assembly`, of the module as it stands."""

    @abstractmethod
    def code_object(self, llvm_ir: str, assembly: str, target: Target) -> bytes:
        """The linked AMDGPU code object of a module, whose `assembly` is already at hand."""

    @abstractmethod
    def empty_assembly(self, target: Target) -> str:
        """The assembly of an empty module, whose header names the GPU that LLVM has assumed."""

    def require(self, target: Target) -> None:
        """LLVM takes an unknown GPU for a generic one, and goes on to emit wrong code or to die."""
        if not _knows(self, target):
            raise TileError(
                f"the toolchain {self.name} ({self.version}) does not know {target}; upgrade it, "
                "or choose the other with CKTILE_TOOLCHAIN"
            )


@cache
def _knows(toolchain: Toolchain, target: Target) -> bool:
    return target.name in toolchain.empty_assembly(target)


class Resources(NamedTuple):
    """What one thread of a kernel occupies. None stands for what only an absent GPU could say."""

    #: Vector registers, the accumulation registers among them.
    vgprs: int | None = None
    agprs: int | None = None
    sgprs: int | None = None
    #: Vector registers that live in memory.
    spills: int | None = None
    scratch_bytes: int | None = None
    #: Scalar registers that live in lanes of a vector register.
    sgpr_spills: int | None = None


def read_resources(assembly: str) -> Resources:
    """The counts in the metadata at the end of AMDGPU assembly."""
    metadata = assembly.rpartition(".amdgpu_metadata")[2]
    counts = {key: int(count) for key, count in re.findall(r"\.(\w+): +(\d+)\n", metadata)}
    return Resources(
        vgprs=counts["vgpr_count"],
        agprs=counts.get("agpr_count", 0),
        sgprs=counts["sgpr_count"],
        spills=counts["vgpr_spill_count"],
        scratch_bytes=counts["private_segment_fixed_size"],
        sgpr_spills=counts["sgpr_spill_count"],
    )


def with_line_directives(llvm_ir: str) -> str:
    """The same module, asking for a `.loc` directive wherever the site changes."""
    return llvm_ir.replace("emissionKind: NoDebug", "emissionKind: DebugDirectivesOnly")
