"""Matrix products, transposes and sums, each of whose gradients is made of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from cktile_jit import ops
from cktile_jit.torch.kernels import sums
from cktile_jit.torch.operator import Definition, Operator

#: For `block`, `waves`, `stages`, `schedule` and `split_k`.
NO_CHOICES = (None,) * 5


def product_shape(a: Any, b: Any) -> tuple[int, ...]:
    batches = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return *batches, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())


class _Matmul(Definition):
    """`a @ b + bias` on floats."""

    schema = (
        "(Tensor a, Tensor b, Tensor? bias, ScalarType? dtype, int[]? block, int? waves, "
        "int? stages, str? schedule, int? split_k) -> Tensor"
    )

    @staticmethod
    def run(a: Any, b: Any, bias: Any, dtype: Any, *choices: Any) -> Any:
        block, waves, stages, schedule, split_k = choices
        return ops.matmul(
            a, b, bias=bias, out_dtype=dtype, block=block, waves=waves, stages=stages,
            schedule=schedule, split_k=split_k,
        )  # fmt: skip

    @staticmethod
    def fake(a: Any, b: Any, bias: Any, dtype: Any, *choices: Any) -> Any:
        natural = torch.float32 if a.itemsize == 1 else a.dtype
        return a.new_empty(product_shape(a, b), dtype=dtype or natural)

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        a, b, bias = inputs[:3]
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.shapes, ctx.bias = (
            (a.shape, b.shape),
            None if bias is None else (bias.shape, bias.dtype),
        )
        # 8-bit floats have too few digits for a gradient.
        ctx.dtype = torch.bfloat16 if a.itemsize == 1 else a.dtype
        if a.dtype == torch.float16 and output.dtype in (torch.bfloat16, torch.float32):
            ctx.dtype = torch.float32  # The result's gradient may lie outside float16's range.
        ctx.is_column_major = b.ndim > 1 and b.stride(-2) == 1

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        (grad,), (a, b), (a_shape, b_shape) = grads, ctx.saved_tensors, ctx.shapes
        da = db = None
        dbias = sum_to(grad, *ctx.bias) if ctx.needs_input_grad[2] else None
        # Vectors become a row and a column.
        left = a_shape if len(a_shape) > 1 else (1, *a_shape)
        right = b_shape if len(b_shape) > 1 else (*b_shape, 1)
        if len(right) == 2:  # The batch is more rows, so the product itself sums over it.
            left = math.prod(left[:-1]), left[-1]
        batches = grad.shape[: max(len(left), len(right)) - 2]
        grad = grad.to(ctx.dtype).reshape(*batches, left[-2], right[-1])
        if ctx.needs_input_grad[0]:
            da = _product(grad, b.to(ctx.dtype).reshape(right).mT, left).reshape(a_shape)
        if ctx.needs_input_grad[1]:
            a = a.to(ctx.dtype).reshape(left)
            # In the layout of `b`, or torch would copy it to that.
            if ctx.is_column_major:
                db = _product(grad.mT, a, (*right[:-2], right[-1], right[-2])).mT
            else:
                db = _product(a.mT, grad, right).reshape(b_shape)
        return da, db, dbias, None, *NO_CHOICES


def _product(a: Any, b: Any, shape: Sequence[int]) -> Any:
    """`a @ b`, summed over the batches that `shape` lacks."""
    return sum_to(matmul(a, b, None, None, *NO_CHOICES), shape, a.dtype)


def sum_to(x: Any, shape: Sequence[int], dtype: Any) -> Any:
    """The gradient of a tensor of `shape`, from that of the same tensor broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    summed = [axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]]
    if not summed:
        return x.reshape(shape).to(dtype)
    rows = x.movedim(summed, list(range(len(summed))))
    rows = rows.reshape(math.prod(rows.shape[: len(summed)]), math.prod(shape))
    return sum_rows(rows, dtype).reshape(shape)


class _SumRows(Definition):
    schema = "(Tensor x, ScalarType dtype) -> Tensor"
    run = staticmethod(sums.sum_rows)

    @staticmethod
    def fake(x: Any, dtype: Any) -> Any:
        return x.new_empty(x.shape[1], dtype=dtype)

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shape = inputs[0].shape

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        return grads[0].expand(ctx.shape), None


class _Transpose(Definition):
    schema = "(Tensor x) -> Tensor"
    run = staticmethod(ops.transpose)

    @staticmethod
    def fake(x: Any) -> Any:
        return x.new_empty(x.mT.shape)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        return transpose(grads[0])


matmul = Operator("matmul", _Matmul)
sum_rows = Operator("sum_rows", _SumRows)
transpose = Operator("transpose", _Transpose)
