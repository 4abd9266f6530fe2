"""Launching a saved kernel, with no compiler involved."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cktile_jit.errors import TileError
from cktile_jit.runtime.arguments import Argument
from cktile_jit.runtime.export_format import read_program
from cktile_jit.runtime.launcher import Launcher
from cktile_jit.runtime.program import Program
from cktile_jit.runtime.watches import Watches
from cktile_jit.targets import Target


def load_kernel(path: str | os.PathLike[str]) -> LoadedKernel:
    """The kernel that `CompiledKernel.save(path)` wrote. Load only code that you trust.

    It launches as a `Kernel` does, on a GPU of its target, with no compiler involved. It takes
    every run-time argument, and refuses one that breaks what the code assumes. To accept more,
    compile for the least regular arguments that you will pass.
    """
    return LoadedKernel(read_program(Path(path)))


class LoadedKernel(Launcher):
    """Launches as a `Kernel` does, but refuses arguments that its code was not compiled for."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.name, program.argument_names)
        self.program = program

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedKernel, (self.program,)

    def _bind(
        self, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.program.bind(args, named), {}

    def _watches(self) -> Watches:
        return Watches()

    def _program(
        self,
        arguments: Sequence[Argument],
        constants: dict[str, Any],
        target: Target,
        block_size: int | None,
        *,
        long_grid: bool = False,
    ) -> Program:
        program = self.program
        program.check_assumptions(arguments)
        if target != program.target:
            raise TileError(
                f"{program.name} was saved for {program.target}, but this launch would run on "
                f"{target}; compile and save it with target={target.name!r}"
            )
        if block_size not in (None, program.block_size):
            raise TileError(
                f"{program.name} was saved for blocks of {program.block_size} threads, not "
                f"{block_size}; leave the block out"
            )
        if long_grid:
            raise TileError(
                f"{program.name} was saved for grids of up to {program.max_blocks} blocks along "
                "the first axis; compile it with `long_grid=True`, and save that"
            )
        return program
