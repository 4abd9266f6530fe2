"""Choosing the matrix instruction for a fragment."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cktile_jit.dtypes import DType
from cktile_jit.errors import TileError
from cktile_jit.intrinsics.matrix import MmaOp, mma_ops
from cktile_jit.targets import Target, targets_with


def select_op(
    target: Target,
    dtypes: tuple[DType, DType, DType],
    fragment: Sequence[int],
    swapped: bool,
    wanted: MmaOp | str | None,
) -> MmaOp:
    """The largest instruction that divides the fragment, and of those the deepest."""

    def types_of(op: MmaOp) -> tuple[DType, ...]:
        return (*(op.a_dtype, op.b_dtype)[:: -1 if swapped else 1], op.c_dtype)

    def shape_of(op: MmaOp) -> tuple[int, ...]:
        return (*(op.m, op.n)[:: -1 if swapped else 1], op.k)

    def offered(among: Sequence[MmaOp]) -> list[MmaOp]:
        ops = _candidates(target, wanted, among)
        is_mirrored = swapped and wanted is not None
        return [*ops, *(mirror for op in ops if is_mirrored for mirror in _mirrors(op, target))]

    # Only an error needs the rows of other types, which take a while to make.
    typed = [op for op in offered(mma_ops(target, dtypes[0])) if types_of(op) == dtypes]
    if not typed:
        others = offered(mma_ops(target))
        if not others:
            names = ", ".join(dict.fromkeys(op.name for op in mma_ops(target)))
            raise TileError(f"{target} has no matrix instruction {wanted!r}; it has {names}")
        raise TileError(_no_such_types(target, dtypes, map(types_of, others), wanted))
    fitting = [
        op for op in typed if not any(n % m for n, m in zip(fragment, shape_of(op), strict=True))
    ]
    if not fitting:
        shapes = ", ".join(f"{'x'.join(map(str, shape_of(op)))} ({op.name})" for op in typed)
        raise TileError(
            f"no matrix instruction of {target} fits the fragment {tuple(fragment)}; "
            f"each of m, n and k must be a multiple of one of these: {shapes}"
        )
    return max(fitting, key=lambda op: (op.m * op.n, op.k))


def _candidates(target: Target, wanted: MmaOp | str | None, ops: Sequence[MmaOp]) -> list[MmaOp]:
    if wanted is None:
        return [op for op in ops if not op.on_request]
    if isinstance(wanted, MmaOp):
        if wanted.feature in target.features:
            return [wanted]
        raise TileError(
            f"{target} has no {wanted.name} of this kind, which is for "
            f"{', '.join(targets_with(wanted.feature))}; "
            "pick from `mma_ops(target)`, or leave `op` out"
        )
    return [op for op in ops if op.name == wanted]


def _mirrors(op: MmaOp, target: Target) -> list[MmaOp]:
    """The same instruction with its input types the other way round, as swapped operands need."""
    key = op.m, op.n, op.k, op.c_dtype, op.b_dtype, op.a_dtype
    others = mma_ops(target, op.a_dtype) if op.a_dtype != op.b_dtype else ()
    return [x for x in others if (x.m, x.n, x.k, x.c_dtype, x.a_dtype, x.b_dtype) == key]


def _no_such_types(
    target: Target,
    dtypes: tuple[DType, ...],
    offered: Iterable[tuple[DType, ...]],
    wanted: MmaOp | str | None,
) -> str:
    def spelled(types: tuple[DType, ...]) -> str:
        return "{} x {} -> {}".format(*types)

    choices = dict.fromkeys(offered)
    subject = (
        f"{target} has no matrix instruction"
        if wanted is None
        else f"{getattr(wanted, 'name', wanted)} is not"
    )
    listed = ", ".join(map(spelled, choices))
    message = f"{subject} for {spelled(dtypes)}; convert with `astype` to one of {listed}"
    own = {dtype for types in choices for dtype in types}
    if all(any(d.name.startswith("float8") for d in types) for types in (own, set(dtypes) - own)):
        message += (
            ". The two families of fp8 differ in bias, so `view` would be wrong by a factor of two"
        )
    if wanted is None:
        hidden = [op.name for op in mma_ops(target) if op.on_request and op.a_dtype == dtypes[0]]
        message += f"; or ask for less precision with op={hidden[0]!r}" if hidden else ""
    return message
