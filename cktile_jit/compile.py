"""From a kernel's function to its LLVM module: the body is run, and then the passes in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cktile_jit.dtypes import int64
from cktile_jit.emit.arguments import make_arguments, parameter_type
from cktile_jit.emit.entry import declare_kernel, finish_kernel, settle_block_size
from cktile_jit.emit.trace import Trace, tracing
from cktile_jit.frontend.body import run_body
from cktile_jit.frontend.functions import TileFunction
from cktile_jit.module import StagedKernel
from cktile_jit.passes.barriers import align_barriers
from cktile_jit.passes.cooperation import keep_lanes_together
from cktile_jit.passes.fences import place_fences
from cktile_jit.passes.graph import Graph
from cktile_jit.passes.marks import remove_marks
from cktile_jit.passes.pressure import note_crowding
from cktile_jit.passes.waits import place_waits
from cktile_jit.signature import SHORT_GRID, ArgumentSpec, fields, index_dtype
from cktile_jit.targets import Target, targeting


def stage(
    function: Callable[..., Any],
    specs: Sequence[ArgumentSpec],
    constants: Mapping[str, Any],
    target: Target,
    block_size: int | None = None,
    long_grid: bool = False,
) -> StagedKernel:
    """The module for `function` with these run-time arguments and JIT-time `constants`."""
    body = function if isinstance(function, TileFunction) else TileFunction(function)
    code = body.__wrapped__.__code__
    parameters = [parameter_type(field) for field in fields(specs)]
    kernel = declare_kernel(body.__wrapped__.__name__, parameters, target)
    is_large = long_grid or index_dtype(specs) == int64
    trace = Trace(kernel, target, index_dtype(specs), None if is_large else SHORT_GRID)
    with tracing(trace), targeting(target):
        run_body(body, list(make_arguments(specs)), constants)
        graph = Graph(kernel)
        place_fences(graph)
        place_waits(graph)
        align_barriers(kernel)
        remove_marks(kernel)
        if "amdgcn" in target.features:
            keep_lanes_together(kernel)
            note_crowding(kernel, trace.findings.loads)

    found = trace.findings
    block_size = settle_block_size(trace, block_size)
    lds_bytes = max((lds.offset + lds.nbytes for lds in found.allocations), default=0)
    finish_kernel(kernel, target, block_size, lds_bytes, found.waves_per_eu)
    return StagedKernel(
        name=kernel.name,
        target=target,
        llvm_ir=str(kernel.module),
        argument_names=code.co_varnames[: len(specs)],
        specs=tuple(specs),
        block_size=block_size,
        lds_bytes=lds_bytes,
        allocations=tuple(found.allocations),
        sites=tuple(trace.sites),
        writes=found.writes,
        grid_axes=frozenset(found.grid_axes),
        max_blocks=found.max_blocks,
        fallbacks=tuple(found.fallbacks),
    )
