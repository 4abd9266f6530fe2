"""One definition of an operation, for inference, for autograd and for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cktile_jit.runtime.following import (
    is_differentiated,
    is_traced,
    refuse_transforms,
    refusing_tangents,
)
from cktile_jit.runtime.torch_gradients import no_gradients, outlines


class Definition:
    """An operation's parts, as a subclass's static methods. They take arguments by position."""

    name: str
    schema: str
    #: The arguments that it writes. With any, it has no gradient, and takes detached tensors.
    mutates: tuple[str, ...] = ()
    #: Launches the kernels.
    run: Callable[..., Any]
    #: Gives results of the right shapes and types, and reads no element.
    fake: Callable[..., Any]

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = outlines(inputs)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        """It may call only operators, since `torch.compile` traces it."""
        return tuple(no_gradients(grads[0], ctx.wanted, f"cktile_jit::{cls.name}"))


class Operator:
    """Registers a `Definition` as `torch.ops.cktile_jit.<name>`.

    A call goes through torch's dispatcher only if it is traced: that takes longer than a launch.
    """

    def __init__(self, name: str, definition: type[Definition]) -> None:
        definition.name, self._name, self._run = name, name, definition.run
        self.registered = torch.library.custom_op(
            f"cktile_jit::{name}",
            definition.run,
            mutates_args=definition.mutates,
            schema=definition.schema,
        )
        self.registered.register_fake(refusing_tangents(definition.fake, name))
        if not definition.mutates:
            self.registered.register_autograd(definition.backward, setup_context=definition.save)

        def forward(ctx: Any, *args: Any) -> Any:
            output = definition.run(*args)
            definition.save(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(definition.backward)}
        self._function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_traced():
            return self.registered(*args)
        refuse_transforms(self._name)
        return self._function.apply(*args) if is_differentiated(args) else self._run(*args)
