"""Code generation on an executor.

Staging stays in this process, so a worker needs neither the kernel's source nor its arrays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import ExitStack
from dataclasses import replace

from cktile_jit.assembly import Checked
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.errors import TileError
from cktile_jit.module import StagedKernel
from cktile_jit.runtime.compiled import CompiledKernel
from cktile_jit.targets import Target


def describe_toolchain(target: Target) -> str:
    toolchain = find_toolchain(target)
    return f"{toolchain.name} {toolchain.version}"


def build_all(
    kernels: Sequence[CompiledKernel], executor: Executor | None, link: bool
) -> Iterator[tuple[CompiledKernel, str | None]]:
    """Each kernel as it gets its assembly and, with `link`, its code object; or why it did not."""
    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor())
        futures = {}
        for kernel in kernels:
            # What only the simulator reads may hold the user's own classes, and stays here.
            staged = replace(kernel.staged, allocations=(), sites=())
            try:
                future = pool.submit(_build, staged, link)
            except RuntimeError as error:
                raise _unusable(error) from error
            stack.callback(future.cancel)
            futures[future] = kernel
        for future in as_completed(futures):
            kernel = futures[future]
            try:
                toolchain, checked, linked = future.result()
            except TileError as error:
                yield kernel, error.message
                continue
            except (BrokenExecutor, CancelledError, ImportError) as error:
                raise _unusable(error) from error
            if toolchain != (own := describe_toolchain(kernel.target)):
                raise TileError(
                    f"the executor's workers compile with {toolchain}, but this process with "
                    f"{own}; give them the same environment"
                )
            kernel.checked = checked
            if linked:
                kernel.linked = linked
            refusal = kernel.refusal()
            yield kernel, refusal.message if refusal else None


def _unusable(error: BaseException) -> TileError:
    return TileError(
        f"the executor cannot compile ({error!r}). It must stay open until the kernel has been "
        "launched, its workers need cktile_jit, and a script that starts processes needs "
        '`if __name__ == "__main__":`'
    )


def _build(staged: StagedKernel, link: bool) -> tuple[str, Checked, bytes | None]:
    kernel = CompiledKernel(staged)
    return describe_toolchain(staged.target), kernel.checked, kernel.linked if link else None
