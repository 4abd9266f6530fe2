"""`ops.quantise` as an operator, so that it joins a compiled graph and a backward pass refuses."""

from __future__ import annotations

from typing import Any

import torch

from cktile_jit.ops import Quantised, quantise
from cktile_jit.ops.quantising import format_for, results_for, stated_type
from cktile_jit.runtime.following import is_traced, refuse_transforms, refusing_tangents
from cktile_jit.runtime.torch_gradients import no_gradients, outlines
from cktile_jit.torch.opaque import when_compiled

_NAME = "ops.quantise"


def follow(x: Any, dtype: Any, block: Any, scale_dtype: Any) -> Quantised | None:
    """None for another library's array."""
    if not torch.is_tensor(x):
        return None
    if not (torch.compiler.is_dynamo_compiling() or is_traced()):
        refuse_transforms(_NAME)
    name, rows, group, scale_name, stated = _options(dtype, block, scale_dtype)
    elements, scale, *zeros = _operator(x, name, rows, group, scale_name)
    return Quantised(elements, scale, zeros[0] if zeros else None, stated, tuple(block))


@when_compiled
def _options(dtype: Any, block: Any, scale_dtype: Any) -> tuple[str, int, int, str, str | None]:
    """As a graph can hold them."""
    form = format_for(dtype, block, scale_dtype)
    stated = None if stated_type(form) is None else form.dtype.name
    return form.dtype.name, form.rows, form.group, str(form.scale), stated


@torch.library.custom_op("cktile_jit::quantise", mutates_args=())
def _operator(x: torch.Tensor, dtype: str, rows: int, group: int, scale: str) -> list[torch.Tensor]:
    made = quantise(x, dtype, (rows, group), scale_dtype=scale)
    return [each for each in made[:3] if each is not None]


def _fake(x: torch.Tensor, dtype: str, rows: int, group: int, scale: str) -> list[torch.Tensor]:
    results = results_for(x.shape, format_for(dtype, (rows, group), scale))
    return [x.new_empty(shape, dtype=getattr(torch, each.name)) for shape, each in results]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.wanted = outlines(inputs)


def _backward(ctx: Any, grads: list[Any]) -> Any:
    return tuple(no_gradients(grads[1], ctx.wanted, _NAME))


_operator.register_fake(refusing_tangents(_fake, _NAME))
_operator.register_autograd(_backward, setup_context=_save)
