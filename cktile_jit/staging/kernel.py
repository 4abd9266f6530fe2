"""Stages a kernel: runs its body on run-time values, and wraps the resulting code in a module."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cktile_jit.errors import Location, TileError, kernel_boundary, kernel_locations
from cktile_jit.module import StagedKernel
from cktile_jit.passes.cooperation import keep_lanes_together
from cktile_jit.signature import ArgumentSpec, fields, index_dtype
from cktile_jit.staging.arguments import make_arguments, parameter_type
from cktile_jit.staging.entry import declare_kernel, finish_kernel
from cktile_jit.staging.functions import TileFunction
from cktile_jit.staging.labels import Unreachable
from cktile_jit.staging.operators import UNSTAGED_NUMBA_CALL
from cktile_jit.staging.trace import Trace, current_trace, tracing
from cktile_jit.staging.values import describe
from cktile_jit.targets import Target, targeting

#: The registers of AMDGPU assembly, PTX's few bare words, and our own symbols.
_RESERVED = re.compile(
    r"_*|([vsam]|acc|ttmp)\d*|scc|pc|null|off|function(_name)?|inlined_at|WARP_SZ|A7"
    r"|(vcc|exec|flat_scratch|xnack_mask|tba|tma)(_lo|_hi|z)?|lds_direct"
    r"|(shared|private)_(base|limit)|(src|pops|cktile)_\w+"
)
_NOT_DATA = (
    "An array has only `shape`, `strides`, `dtype`, `ndim` and `size`. To reach its elements, make "
    "a view and a window and call `load_tile`, or call `load_scalar`."
)


def stage(
    function: Callable[..., Any],
    specs: Sequence[ArgumentSpec],
    constants: Mapping[str, Any],
    target: Target,
    block_size: int | None = None,
) -> StagedKernel:
    """The module for `function` with these run-time arguments and JIT-time `constants`."""
    body = function if isinstance(function, TileFunction) else TileFunction(function)
    code = body.__wrapped__.__code__
    definition = (Location(code.co_filename, code.co_firstlineno),)
    parameters = [parameter_type(field) for field in fields(specs)]
    kernel = declare_kernel(_symbol(body.__wrapped__.__name__), parameters, target)
    trace = Trace(kernel, target, index_dtype(specs))
    with tracing(trace), targeting(target):
        try:
            with suppress(Unreachable):  # The body never ends.
                result = _run(body.staged(), list(make_arguments(specs)), constants)
                if result is not None:
                    message = f"a kernel returns nothing, but this one returns {describe(result)}"
                    raise TileError(f"{message}; store the result in an array", definition)
                trace.builder.ret_void()
            for step in trace.findings.last_steps:
                step()
        finally:
            for line in trace.findings.output:
                print(line)

    if "amdgcn" in target.features:
        keep_lanes_together(kernel)
    found = trace.findings
    block_size = _block_size(trace, block_size)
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
        fallbacks=tuple(found.fallbacks),
    )


@kernel_boundary
def _run(body: Callable[..., Any], arguments: list[Any], constants: Mapping[str, Any]) -> Any:
    try:
        return body(*arguments, **constants)
    except TileError as error:
        # The message has the user's lines. The frames between them are of no help.
        raise error.with_traceback(None) from error.__cause__
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        where = kernel_locations(reversed(frames)) or None
        unbound = isinstance(error, NameError) and re.search(r"variable '(\w+)'", str(error))
        if unbound and unbound[1] in current_trace().conflicts:
            raise TileError(current_trace().conflicts[unbound[1]], where) from None
        if "not usable in pure-python" in str(error):
            raise TileError(UNSTAGED_NUMBA_CALL, where) from None
        if isinstance(error, RecursionError):
            message = "calls are inlined, so recursion must end at JIT time; write a loop"
            raise TileError(message, where) from None
        message = f"{type(error).__name__}: {error}"
        if re.search(r"'(Array|TensorView|TileWindow)'", message):
            message += f"\n{_NOT_DATA}"
        raise TileError(message, where) from error


def _symbol(name: str) -> str:
    """Assemblers take ASCII names only, and none that they reserve."""
    symbol = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{symbol}_kernel" if _RESERVED.fullmatch(symbol) else symbol


def _block_size(trace: Trace, stated: int | None) -> int:
    """The size that the kernel's distributions ask for; without any, the launch's or a wave."""
    target = trace.target
    claims = sorted(trace.findings.claims.values(), key=lambda claim: -claim.threads)
    size = claims[0].threads if claims else stated or target.wave_size
    for claim in claims:
        if claim.threads != size and not (claim.per_wave and size % claim.threads == 0):
            why = ""
            if claim.threads == target.wave_size and not claim.per_wave:
                why = ". A tile for each wave has one P dimension, and no step through LDS"
            raise TileError(
                f"this distribution has {claim.threads} threads, but the one at "
                f"{claims[0].where[0]} has {size}; a kernel's distributions must agree{why}",
                claim.where,
            )
    if stated not in (None, size):
        raise TileError(
            f"the launch asks for blocks of {stated} threads, but the distribution at "
            f"{claims[0].where[0]} has {size}; leave the block size out, or pass None"
        )
    if size > target.max_block_size:
        raise TileError(
            f"{size} threads are too many: a block of {target} has at most {target.max_block_size}"
        )
    return size
