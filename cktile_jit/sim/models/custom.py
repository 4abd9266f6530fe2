"""Models that users write, as NumPy functions over a wave's operands."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import DType, DTypeTable
from cktile_jit.errors import TileError
from cktile_jit.sim.ir import bits_of, members, register_bytes, scalars
from cktile_jit.sim.models.registry import Call, model
from cktile_jit.sim.program import Event, Program, Register
from cktile_jit.sim.routines.control import call_python, require_all_lanes

Function = TypeVar("Function", bound=Callable[..., Any])

_DTYPES = DTypeTable(
    {
        "i1": "bool",
        **{f"i{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
        "half": "float16",
        "bfloat": "bfloat16",
        "float": "float32",
        "double": "float64",
    }
)


def instruction_model(name: str, *, cross_lane: bool = False) -> Callable[[Function], Function]:
    """Tell the simulator what the LLVM intrinsic `name`, or inline assembly of that text, does.

    The function gets an array for each operand, of shape [lane] or, for a vector, [lane, element],
    and returns one likewise; for a structure, a tuple of them. Integers are signed. Inactive lanes
    hold zeros. A `cross_lane` instruction is a fault unless all lanes are active.

    `name` may leave out the intrinsic's type suffixes. The model replaces any earlier one in
    kernels that have not been simulated yet. It costs a call of Python for each wave, and cannot
    touch memory.

    Example:

        @ck.instruction_model("llvm.amdgcn.fdot2")
        def dot2(a, b, c, clamp):
            total = (a.astype(np.float32) * b).sum(axis=1) + c
            return np.where(clamp, total.clip(0, 1), total)
    """
    if not isinstance(name, str) or not name:
        raise TileError(
            f"a model needs its instruction's name, not {name!r}; "
            'write `@instruction_model("llvm.amdgcn.name")`'
        )

    def register(function: Function) -> Function:
        @model(re.escape(name))
        def add_step(program: Program, call: Call) -> list[Register]:
            handler = _Handler(function, call, program.site.where)
            if cross_lane:
                require_all_lanes(program, call.name, whole_wave=False)
            sizes = tuple(map(register_bytes, scalars(call.result_type)))
            operands = [register for operand in call.operands for register in operand.registers]
            return call_python(program, call.name, handler, sizes, operands)

        return function

    return register


class _Handler:
    """Converts between registers and the arrays of a user's function."""

    def __init__(self, function: Callable[..., Any], call: Call, where: Any) -> None:
        self.function, self.name, self.where = function, call.name, where
        self.operand_types = [operand.type for operand in call.operands]
        self.is_structure = call.result_type[0] == "{"
        self.result_types = members(call.result_type) if self.is_structure else (call.result_type,)
        self.result_count = len(scalars(call.result_type))
        for type_ in (*self.operand_types, call.result_type):
            if not set(scalars(type_)) <= set(_DTYPES):
                raise self.error(
                    f"cannot be given {type_}, which NumPy lacks; pass a vector of words"
                )

    def error(self, text: str) -> TileError:
        return TileError(f"the model of `{self.name}` {text}", self.where)

    def __call__(
        self, _: Any, event: Event, active: NDArray[np.bool_], *rows: NDArray[Any]
    ) -> None:
        results, operands = iter(rows[: self.result_count]), iter(rows[self.result_count :])
        arrays = []
        for type_ in self.operand_types:
            array = np.stack([next(operands) * active for _ in scalars(type_)], 1).view(
                _dtype(type_)
            )
            arrays.append(array if members(type_) else array[:, 0])
        try:
            returned = self.function(*arrays)
        except Exception as error:
            raise self.error(f"raised {type(error).__name__}: {error}") from error
        if not self.result_count:
            return
        parts, types = returned if self.is_structure else [returned], self.result_types or ()
        if not isinstance(parts, tuple | list) or len(parts) != len(types):
            raise self.error(f"must return a tuple of {len(types)} arrays")
        for part, type_ in zip(parts, types, strict=True):
            shape = (len(active), len(scalars(type_)))[: 2 if members(type_) else 1]
            if np.shape(part) != shape:
                raise self.error(
                    f"returned shape {np.shape(part)} for {type_}, which needs {shape}"
                )
            for column in np.asarray(part).astype(_dtype(type_)).reshape(len(active), -1).T:
                row = next(results)
                row[:] = column.copy().view(row.dtype) & (1 << bits_of(scalars(type_)[0])) - 1


def _dtype(type_: str) -> DType:
    return _DTYPES[scalars(type_)[0]]
