"""Kernels as torch custom operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from cktile_jit.errors import TileError
from cktile_jit.runtime.following import fix_offset, refusing_tangents
from cktile_jit.runtime.launcher import Launcher

_SCALAR_TYPES = {int: "SymInt", float: "float", bool: "bool"}
_JIT_TIME_TYPES = {int: "int", float: "float", bool: "bool", str: "str", tuple: "int[]"}


def register_torch_op(
    name: str,
    kernel: Launcher,
    *,
    grid: Callable[..., Any],
    writes: str | Sequence[str],
    scalars: dict[str, type] | None = None,
    constants: dict[str, Any] | None = None,
    jit_time: dict[str, type] | None = None,
    allocate: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register a kernel as the operator `name` ("library::op"), which `torch.compile` can call.

    The operator takes the kernel's run-time arguments and returns nothing. They are tensors, except
    for `scalars`, which maps names to `int`, `float` or `bool`. `writes` names the tensors that the
    kernel may write, `grid` gives the grid from the arguments, and `constants` are JIT-time values.

    `jit_time` maps JIT-time parameters to `int`, `float`, `bool`, `str` or `tuple` (of integers).
    Each call may give those by keyword, and `grid`, `allocate` and `backward` get them all so.

    With `allocate`, the operator leaves out the written tensors and returns them instead:
    `allocate` makes them from its arguments, in the kernel's order. `backward` then takes a
    gradient for each of them and all the kernel's arguments, and gives one for each other tensor.
    """
    import torch

    scalars, jit_time = scalars or {}, jit_time or {}
    written = {writes} if isinstance(writes, str) else set(writes)
    _check(name, kernel, written, scalars, jit_time)
    if backward and not allocate:
        raise TileError(
            f"{name} has a `backward`, but torch differentiates only operators that return their "
            "results; pass `allocate` to make them"
        )
    operator = _Operator(name, kernel, grid, written, scalars, constants or {}, jit_time, allocate)
    mutated = () if allocate else written
    run, fake = (refusing_tangents(part, name) for part in (operator.run, operator.fake))
    made = torch.library.custom_op(name, run, mutates_args=mutated, schema=operator.schema)
    made.register_fake(fake)
    if allocate:
        operator.register_backward(made, backward)
    return made


def _check(
    name: str,
    kernel: Launcher,
    written: set[str],
    scalars: Mapping[str, type],
    jit_time: Mapping[str, type],
) -> None:
    names = kernel.argument_names
    if name.count("::") != 1:
        raise TileError(f"an operator's name is 'library::op', not {name!r}")
    if not written or written - set(names) or written & scalars.keys() or scalars.keys() - names:
        raise TileError(
            f"writes={sorted(written)} must name one or more tensors, and scalars={list(scalars)} "
            f"other parameters, of {kernel.__name__}({', '.join(names)})"
        )
    if any(kind not in _SCALAR_TYPES for kind in scalars.values()):
        raise TileError(f"scalars={scalars} must map each name to int, float or bool")
    if jit_time.keys() & names or any(kind not in _JIT_TIME_TYPES for kind in jit_time.values()):
        raise TileError(
            f"jit_time={jit_time} must map keyword-only parameters of {kernel.__name__} to int, "
            "float, bool, str or tuple; a value of another type goes in `constants`"
        )


class _Operator:
    """Takes a call as torch makes it, and gives the kernel's."""

    def __init__(
        self,
        name: str,
        kernel: Launcher,
        grid: Callable[..., Any],
        written: Collection[str],
        scalars: Mapping[str, type],
        constants: Mapping[str, Any],
        jit_time: Mapping[str, type],
        allocate: Callable[..., Any] | None,
    ) -> None:
        self.name, self.kernel, self.grid, self.allocate = name, kernel, grid, allocate
        self.scalars, self.constants, self.jit_time = scalars, constants, jit_time
        self.written = [each for each in kernel.argument_names if each in written]
        self.taken = [each for each in kernel.argument_names if not (allocate and each in written)]
        self._checked: set[Hashable] = set()

    @property
    def schema(self) -> str:
        def declared(index: int, name: str) -> str:
            if name in self.scalars:
                return f"{_SCALAR_TYPES[self.scalars[name]]} {name}"
            return f"Tensor(a{index}!) {name}" if name in self.written else f"Tensor {name}"

        parameters = [declared(*entry) for entry in enumerate(self.taken)]
        keywords = [f"{_JIT_TIME_TYPES[kind]}? {name}=None" for name, kind in self.jit_time.items()]
        results = ["Tensor"] * len(self.written) if self.allocate else []
        listed = ", ".join([*parameters, "*", *keywords] if keywords else parameters)
        return f"({listed}) -> ({', '.join(results)})"

    def chosen(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each of `jit_time`: the call's, or that of `constants`, or the default."""
        given = {
            n: tuple(x) if isinstance(x, list) else x for n, x in named.items() if x is not None
        }
        if len(given) < len(self.jit_time):
            _, given = self.kernel._bind(self.kernel.argument_names, {**self.constants, **given})
        return {name: given.get(name) for name in self.jit_time}

    def results(self, *taken: Any, **named: Any) -> Any:
        if self.allocate is None:
            return None
        made = self.allocate(*taken, **self.chosen(named))
        results = _tuple(made)
        tensor = sys.modules["torch"].Tensor
        if len(results) != len(self.written) or not all(isinstance(x, tensor) for x in results):
            raise TileError(
                f"`allocate` of {self.name} must give a new tensor for each of {self.written}, "
                f"not {[type(result).__name__ for result in results]}"
            )
        return results[0] if len(results) == 1 else results

    def fake(self, *taken: Any, **named: Any) -> Any:
        for name, value in zip(self.taken, taken, strict=True):
            if name in self.written:
                fix_offset(value)
        return self.results(*taken, **named)

    def arguments(self, taken: Sequence[Any], results: Any) -> list[Any]:
        values = dict(zip(self.taken, taken, strict=True))
        if self.allocate:
            values.update(zip(self.written, _tuple(results), strict=True))
        return [values[name] for name in self.kernel.argument_names]

    def run(self, *taken: Any, **named: Any) -> Any:
        chosen = self.chosen(named)
        results = self.results(*taken, **chosen)
        args, constants = self.arguments(taken, results), {**self.constants, **chosen}
        # torch.compile would drop an undeclared write without a word.
        kinds = *[(arg.dtype, arg.ndim) for arg in args if hasattr(arg, "ndim")], *chosen.values()
        if kinds not in self._checked:
            for name in self.kernel.written_arrays(*args, **constants):
                if name not in self.written:
                    raise TileError(f"{self.name} writes to `{name}`; add that to `writes`")
            self._checked.add(kinds)
        self.kernel.launch(self.grid(*args, **chosen), *args, **constants)
        return results

    def register_backward(self, operator: Any, backward: Callable[..., Any] | None) -> None:
        from cktile_jit.runtime.torch_gradients import no_gradients, outlines

        names = self.kernel.argument_names
        tensors = [name for name in names if name not in self.scalars]
        inputs = [name for name in tensors if name not in self.written]

        def save(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            values = dict(zip(names, self.arguments(inputs, output), strict=True))
            ctx.numbers = {name: values[name] for name in self.scalars}
            ctx.chosen, ctx.wanted = self.chosen(keyword_only_inputs or {}), outlines(inputs)
            if backward:
                ctx.save_for_backward(*(values[name] for name in tensors))

        def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            if backward is None:
                return tuple(no_gradients(grads[0], ctx.wanted, f"the operator {self.name}"))
            values = dict(zip(tensors, ctx.saved_tensors, strict=True), **ctx.numbers)
            found = _tuple(backward(*grads, *(values[name] for name in names), **ctx.chosen))
            if len(found) != len(inputs):
                raise TileError(
                    f"`backward` of {self.name} gave {len(found)} gradients; it must give a "
                    f"tensor or None for each of {inputs}"
                )
            return tuple(map(dict(zip(inputs, found, strict=True)).get, self.taken))

        operator.register_autograd(differentiate, setup_context=save)


def _tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)
