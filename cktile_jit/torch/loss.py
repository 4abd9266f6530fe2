"""Cross entropy of a matrix of logits, with its gradients."""

from __future__ import annotations

from typing import Any

from cktile_jit.runtime.torch_gradients import no_gradients, outlines
from cktile_jit.torch.kernels import loss
from cktile_jit.torch.operator import Definition, Operator


class _CrossEntropy(Definition):
    """Gives the loss, and the rows' statistics and the divisor for the backward pass."""

    schema = (
        "(Tensor x, Tensor target, Tensor? weight, int ignored, float smoothing, str reduction, "
        "ScalarType dtype) -> (Tensor, Tensor, Tensor)"
    )
    run = staticmethod(loss.cross_entropy)

    @staticmethod
    def fake(x: Any, *others: Any) -> Any:
        return loss.new_results(x, *others[-2:])

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:3], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.numbers, ctx.weight = inputs[3:5], outlines(inputs[2:3])

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        grad, (_, for_target, for_weight, *_) = grads[0], ctx.needs_input_grad
        dx = dtarget = dweight = None
        if grad is not None:
            dx, dtarget = cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.numbers, for_target)
            if for_weight:
                (dweight,) = no_gradients(grad, ctx.weight, "`weight` of cross_entropy")
        return dx, dtarget if for_target else None, dweight, None, None, None, None


class _CrossEntropyBackward(Definition):
    schema = (
        "(Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor statistics, Tensor divisor, "
        "int ignored, float smoothing, bool for_target) -> (Tensor, Tensor)"
    )
    run = staticmethod(loss.cross_entropy_backward)

    @staticmethod
    def fake(grad: Any, x: Any, target: Any, *others: Any) -> Any:
        return loss.new_gradients(x, target, others[-1])


cross_entropy = Operator("cross_entropy", _CrossEntropy)
cross_entropy_backward = Operator("cross_entropy_backward", _CrossEntropyBackward)
