"""Kernels written in LLVM text, so that tests reach what no tile kernel would emit."""

import re

import numpy as np

from cktile_jit.errors import Location
from cktile_jit.layout import make_naive_tensor_descriptor_packed
from cktile_jit.module import LdsAllocation, Site, StagedKernel
from cktile_jit.signature import ArraySpec, fields
from cktile_jit.sim import Simulator
from cktile_jit.targets import get_target

_MODULE = """
@cktile_lds = addrspace(3) global [65536 x i8] undef, align 16
define void @by_hand({parameters}) !dbg !3 {{
entry:
  %tid = call i32 @llvm.amdgcn.workitem.id.x()
  %bid = call i32 @llvm.amdgcn.workgroup.id.x()
{body}
  ret void
}}
{definitions}
!llvm.dbg.cu = !{{!0}}
!llvm.module.flags = !{{!2}}
!0 = distinct !DICompileUnit(language: DW_LANG_C, file: !1, emissionKind: NoDebug)
!1 = !DIFile(filename: "kernel", directory: "")
!2 = !{{i32 2, !"Debug Info Version", i32 3}}
!3 = distinct !DISubprogram(name: "by_hand", unit: !0, spFlags: DISPFlagDefinition)
"""


def allocation(*lengths, offset=0, dtype=np.int32, descriptor=None):
    descriptor = descriptor or make_naive_tensor_descriptor_packed(lengths)
    nbytes = descriptor.element_space_size * np.dtype(dtype).itemsize
    return LdsAllocation(offset, nbytes, np.dtype(dtype), descriptor, (Location("lds", offset),))


def _expand(number, line, arrays, allocations):
    """`x[T index]` is the address of a T in the array x, and `lds0[T index]` in allocation 0."""
    site, before = Site((Location("kernel", number),)), []
    if found := re.search(r"\b(\w+)\[(.+?) (\S+)\]", line):
        name, type_, index = found.groups()
        if name in arrays:
            site, base = (
                site._replace(argument=list(arrays).index(name)),
                f"ptr addrspace(1) %{name}",
            )
        else:
            site = site._replace(allocation=int(name[3:]))
            start = f"ptr addrspace(3) @cktile_lds, i32 {allocations[site.allocation].offset}"
            base = f"ptr addrspace(3) getelementptr (i8, {start})"
        before = [f"%at{number} = getelementptr {type_}, {base}, i32 {index}"]
        line = line.replace(found[0], f"{base[:16]} %at{number}")
    line = line.replace("BARRIER", "call void @llvm.amdgcn.s.barrier()")
    debug = f", !dbg !DILocation(line: {number}, scope: !3)" if line[-1:] not in ":" else ""
    return site, "\n".join([*before, line + debug])


def run(
    body, *, target="gfx942", threads=64, grid=1, lds=(), checks=True, definitions="", **arrays
):
    """Errors name lines of `body` as `kernel:N`, counting from 1. A label is a line."""
    staged = stage(body, get_target(target), threads, lds, definitions, arrays)
    return Simulator(staged, checks).run((grid, 1, 1), kernargs(staged, arrays))


def stage(body, target, threads, lds, definitions, arrays):
    body = re.sub(r"^\s*(\w+:) ", r"\1\n", body, flags=re.M)
    lines = [line.strip() for line in body.strip().splitlines()]
    expanded = [_expand(n, line, arrays, lds) for n, line in enumerate(lines, 1)]
    specs = tuple(ArraySpec(a.dtype, a.ndim, None, 1, 1, False, True) for a in arrays.values())
    names = tuple(arrays)
    parameters = [
        f"ptr addrspace(1) %{names[f.argument]}" if f.role == "address" else f"i64 %p{n}"
        for n, f in enumerate(fields(specs))
    ]
    text = _MODULE.format(
        parameters=", ".join(parameters),
        body="\n".join(text for _, text in expanded),
        definitions=definitions,
    )
    return StagedKernel(
        name="by_hand",
        target=target,
        llvm_ir=text,
        argument_names=names,
        specs=specs,
        block_size=threads,
        lds_bytes=max((each.offset + each.nbytes for each in lds), default=0),
        allocations=tuple(lds),
        sites=tuple(site for site, _ in expanded),
        writes={n: () for n, array in enumerate(arrays.values()) if array.flags.writeable},
        grid_axes=frozenset({0}),
        max_blocks=None,
        fallbacks=(),
    )


def kernargs(staged, arrays):
    numbers = []
    for array in arrays.values():
        strides = [
            s // array.itemsize * (n > 1) for s, n in zip(array.strides, array.shape, strict=True)
        ]
        numbers += [array.ctypes.data, *array.shape, *strides]
    return np.array(numbers, np.int64).tobytes()


def per_lane(instruction, result, *operands, lanes=64, **options):
    """What `instruction` gives each lane. Operands and result are (LLVM type, array by lane)."""
    arrays = {f"x{n}": np.ascontiguousarray(array) for n, (_, array) in enumerate(operands)}
    lines = [f"%v{n} = load {t}, x{n}[{t} %tid], align 1" for n, (t, _) in enumerate(operands)]
    lines += [instruction.format(*(f"{t} %v{n}" for n, (t, _) in enumerate(operands)))]
    lines += [f"store {result[0]} %r, out[{result[0]} %tid], align 1"]
    run("\n".join(lines), threads=lanes, out=result[1], **arrays, **options)
    return result[1]
