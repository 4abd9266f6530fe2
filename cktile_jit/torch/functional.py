"""`torch.nn.functional`'s signatures and rules: defaults, autocast, and the shapes it accepts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from cktile_jit.errors import TileError
from cktile_jit.torch import loss, norms, products
from cktile_jit.torch.casting import autocast, autocast_for_norm, is_autocasting
from cktile_jit.torch.checks import count, number

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_REDUCTIONS = "none", "mean", "sum"


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """`input @ weight.T + bias`."""
    _check_floats("linear", {"input": input, "weight": weight}, {"bias": bias})
    input, weight, bias = autocast(input, weight, bias)
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise TileError(
            f"linear got an input of {tuple(input.shape)} and a weight of {tuple(weight.shape)}; "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    if input.ndim <= 2 or (bias is not None and bias.ndim >= weight.ndim):
        return products.matmul(input, weight.t(), bias, None, *products.NO_CHOICES)
    # As one matrix, short sequences fill whole tiles and the weight is read once.
    rows = products.matmul(input.flatten(0, -2), weight.t(), bias, None, *products.NO_CHOICES)
    return rows.unflatten(0, input.shape[:-1])


def rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`input / sqrt(mean(input**2) + eps) * weight` over the last axes, of `normalized_shape`.

    `eps` defaults to the machine epsilon of float32, or for a float64 input of float64.
    """
    return _norm("rms_norm", input, normalized_shape, weight, None, eps)


def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    """`(input - mean) / sqrt(var + eps) * weight + bias` over the last axes, as in `rms_norm`."""
    return _norm("layer_norm", input, normalized_shape, weight, bias, eps)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The loss of logits of (classes,) or (batch, classes, ...) against indices or probabilities.

    On a GPU, an index that is neither a class nor `ignore_index` makes its loss and gradient NaN.
    """
    _check_floats("cross_entropy", {"input": input}, {"weight": weight})
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in _REDUCTIONS:
        raise TileError(f"`reduction` of cross_entropy is {reduction!r}; use one of {_REDUCTIONS}")
    label_smoothing = number("cross_entropy", "label_smoothing", label_smoothing)
    if label_smoothing is None or not 0 <= label_smoothing <= 1:
        raise TileError(f"`label_smoothing` of cross_entropy is {label_smoothing}; use 0 to 1")
    ignore_index = count("cross_entropy", "ignore_index", ignore_index, least=None)
    axis = 1 if input.ndim > 1 else 0
    places = (*input.shape[:axis], *input.shape[axis + 1 :])
    _check_classes(input, axis, places, target, weight, ignore_index)

    dtype = input.dtype
    if target.is_floating_point():
        for other in (target, weight):
            dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    if is_autocasting(input):  # The kernel widens the logits, so they need no copy.
        dtype = torch.promote_types(dtype, torch.float32)
    if input.ndim != 2:  # Each view costs a step of the backward pass, even if it changes nothing.
        matrix = math.prod(places), input.shape[axis]
        input = input.movedim(axis, -1).reshape(matrix)
        if target.is_floating_point():
            target = target.movedim(axis, -1).reshape(matrix)
        else:
            target = target.reshape(matrix[0])
    options = ignore_index, float(label_smoothing), reduction, dtype
    result = loss.cross_entropy(input, target, weight, *options)[0]
    return result.reshape(places) if reduction == "none" else result


def _norm(op: str, x: Any, shape: Any, weight: Any, bias: Any, eps: float | None) -> Any:
    vectors = {"weight": weight, "bias": bias}
    _check_floats(op, {"input": x}, vectors)
    shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise TileError(
            f"`normalized_shape` of {op} is {shape}, but it must be the last one or more axes of "
            f"the input's {tuple(x.shape)}"
        )
    for name, vector in vectors.items():
        if vector is not None and tuple(vector.shape) != shape:
            raise TileError(f"`{name}` of {op} has shape {tuple(vector.shape)}; it needs {shape}")
    x = autocast_for_norm(op, x)
    eps = number(op, "eps", eps)
    if eps is None and op == "rms_norm":
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if len(shape) == 1:
        return norms.norm(x, weight, bias, eps, op == "layer_norm")
    flat = (each if each is None else each.flatten(-len(shape)) for each in (x, weight, bias))
    return norms.norm(*flat, eps, op == "layer_norm").unflatten(-1, shape)


def _check_floats(op: str, needed: dict[str, Any], optional: dict[str, Any]) -> None:
    for name, x in (needed | optional).items():
        if not (x.dtype in _FLOATS if torch.is_tensor(x) else x is None and name in optional):
            raise TileError(
                f"`{name}` of {op} is {x.dtype if torch.is_tensor(x) else type(x).__name__}; "
                "pass a tensor of float16, bfloat16, float32 or float64"
            )


def _check_classes(
    x: Any, axis: int, places: tuple[int, ...], target: Any, weight: Any, ignored: int
) -> None:
    if x.ndim == 0 or not torch.is_tensor(target):
        raise TileError(
            "cross_entropy takes logits with an axis of classes, and a tensor of targets"
        )
    if target.is_floating_point():
        fits = target.shape == x.shape
        if fits and ignored >= 0:
            raise TileError("cross_entropy has no `ignore_index` for probabilities; leave it out")
    else:
        fits = tuple(target.shape) == places or (x.ndim == 1 and tuple(target.shape) == (1,))
        fits = fits and target.dtype in (torch.int64, torch.int32, torch.uint8)
    if not fits:
        raise TileError(
            f"`target` of cross_entropy is {target.dtype} of {tuple(target.shape)}; pass int64 "
            f"indices of {places}, or probabilities of {tuple(x.shape)}"
        )
    if weight is not None and tuple(weight.shape) != (x.shape[axis],):
        raise TileError(
            f"`weight` of cross_entropy has shape {tuple(weight.shape)}; it needs one value for "
            f"each of the {x.shape[axis]} classes"
        )
