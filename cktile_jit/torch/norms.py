"""Softmax, RMSNorm and LayerNorm along the last axis, with their gradients."""

from __future__ import annotations

from typing import Any

from cktile_jit import ops
from cktile_jit.torch.kernels import norms
from cktile_jit.torch.operator import Definition, Operator


def _like_first(x: Any, *others: Any) -> Any:
    return x.new_empty(x.shape)


class _Softmax(Definition):
    schema = "(Tensor x) -> Tensor"
    run, fake = staticmethod(ops.softmax), staticmethod(_like_first)

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(output)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        return softmax_backward(*ctx.saved_tensors, *grads)


class _SoftmaxBackward(Definition):
    schema = "(Tensor y, Tensor grad) -> Tensor"
    run, fake = staticmethod(norms.softmax_backward), staticmethod(_like_first)


class _Norm(Definition):
    """LayerNorm if `centred`, and otherwise RMSNorm, which has no bias."""

    schema = "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centred) -> Tensor"
    fake = staticmethod(_like_first)

    @staticmethod
    def run(x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
        return ops.layernorm(x, weight, bias, eps) if centred else ops.rmsnorm(x, weight, eps)

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, weight, bias, ctx.eps, ctx.centred = inputs
        ctx.dtypes = [None if vector is None else vector.dtype for vector in (weight, bias)]
        ctx.save_for_backward(x, weight)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        dtypes = [dtype if want else None for dtype, want in zip(ctx.dtypes, wanted, strict=True)]
        dx, dweight, dbias = norm_backward(x, *grads, weight, float(ctx.eps), ctx.centred, *dtypes)
        return dx, dweight if wanted[0] else None, dbias if wanted[1] else None, None, None


class _NormBackward(Definition):
    schema = (
        "(Tensor x, Tensor grad, Tensor? weight, float eps, bool centred, "
        "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)"
    )
    run = staticmethod(norms.norm_backward)

    @staticmethod
    def fake(x: Any, grad: Any, weight: Any, eps: float, centred: bool, *dtypes: Any) -> Any:
        vectors = (x.new_empty(x.shape[-1] if dtype else 0, dtype=dtype) for dtype in dtypes)
        return x.new_empty(x.shape), *vectors


softmax = Operator("softmax", _Softmax)
softmax_backward = Operator("softmax_backward", _SoftmaxBackward)
norm = Operator("norm", _Norm)
norm_backward = Operator("norm_backward", _NormBackward)
