"""The project's own Numba target, which needs no device.

A function is typed once from its Python source, and lowered into each module that calls it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import (
    base,
    callconv,
    cgutils,
    compiler,
    funcdesc,
    lowering,
    sigutils,
    typed_passes,
    typing,
)
from numba.core import ir as numba_ir
from numba.core import target_extension as extension
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.dispatcher import Dispatcher
from numba.core.errors import TypingError
from numba.core.options import TargetOptions
from numba.core.targetconfig import ConfigStack

from cktile_jit.errors import Location, TileError, user_locations
from cktile_jit.intrinsics import llvm
from cktile_jit.module import ASSERT_SYMBOL, NUMBA_PREFIX
from cktile_jit.numba_bridge import maths
from cktile_jit.numba_bridge.recognition import is_numbas_own
from cktile_jit.targets import Target

NAME = "cktile"

#: Numba's scalar language. These register themselves on import, which takes a while.
_SCALAR_MODULES = (
    "builtins",
    "enumimpl",
    "iterators",
    "numbers",
    "rangeobj",
    "slicing",
    "tupleobj",
)
_NEEDS_MEMORY = (
    types.Buffer,
    types.List,
    types.Set,
    types.DictType,
    types.ListType,
    types.Generator,
)


class TileTarget(extension.GPU):
    """What `@overload` and `@intrinsic` see as the hardware."""


extension.target_registry[NAME] = TileTarget


class TypingContext(typing.BaseContext):
    def init(self) -> None:
        #: What each call resolved to. Numba remembers only the latest answer,
        #: which by the time of lowering may be another target's.
        self.implementations: dict[tuple[Any, Any], Any] = {}

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        signature = super().resolve_function_type(func, args, kws)
        callee = self._lookup_global(func) or func
        if signature is not None and isinstance(callee, types.Function):
            self.implementations[callee, signature.args] = callee.get_impl_key(signature)
        return signature

    def load_additional_registries(self) -> None:
        # What was written for numba-hip applies here too, if that has been imported.
        TileTarget.__bases__ = (extension.target_registry.get("hip", extension.GPU),)
        self.install_registry(import_module("numba.core.typing.enumdecl").registry)

    def resolve_value_type(self, val: Any) -> types.Type:
        if (ours := maths.replacement(val)) is not None:
            val = ours
            self.refresh()  # It may have been defined just now.
        if isinstance(val, Dispatcher) and not isinstance(val, TileDispatcher):
            val = _counterpart(val)
            if val.is_compiling:
                raise TileError(f"{val.__name__} calls itself, and a GPU has no stack; use a loop")
        return super().resolve_value_type(val)


class TargetContext(base.BaseContext):
    #: The GPU that intrinsics emit code for.
    gpu: Target | None = None

    def load_additional_registries(self) -> None:
        for module in _SCALAR_MODULES:
            import_module(f"numba.cpython.{module}")
        import_module("numba.core.optional")

    def codegen(self) -> None:
        """None: functions go straight into the kernel's module."""

    def add_linking_libs(self, libs: Any) -> None:
        """Nothing is linked, for the same reason."""

    def get_constant_generic(self, builder: ir.IRBuilder, ty: types.Type, val: Any) -> ir.Value:
        # A function's type says which it is. Numba would embed the object's address as well.
        if isinstance(ty, types.Dispatcher):
            return self.get_dummy_value()
        return super().get_constant_generic(builder, ty, val)

    @cached_property
    def target_data(self) -> Any:
        """Numba asks it for the sizes of scalars and tuples, which are alike on every GPU."""
        return binding.create_target_data("e-i64:64")

    @cached_property
    def call_conv(self) -> _ByValue:
        return _ByValue(self)

    def get_function(self, fn: Any, sig: Any, _firstcall: bool = True) -> Callable[..., ir.Value]:
        ours = maths.operator_lowering(self, getattr(fn, "typing_key", fn), sig)
        fn = self.typing_context.implementations.get((fn, sig.args), fn)
        return ours or super().get_function(fn, sig, _firstcall)

    def declare_function(self, module: ir.Module, fndesc: Any) -> ir.Function:
        parameters = [self.get_value_type(each) for each in fndesc.argtypes]
        kind = ir.FunctionType(self.get_value_type(fndesc.restype), parameters)
        return inlined_function(module, kind, fndesc.qualname)

    def get_return_value(self, builder: ir.IRBuilder, ty: types.Type, val: ir.Value) -> ir.Value:
        return val

    def compile_internal(
        self, builder: ir.IRBuilder, impl: Any, sig: Any, args: Any, locals: Any = None
    ) -> ir.Value:
        """Some of Numba's own lowerings are written in Python."""
        return TypedFunction(impl, sig.args, sig.return_type, locals or {})(
            self, builder, sig, args
        )


class _ByValue(callconv.BaseCallConv):
    """Arguments and results as they are. With no exceptions, there is no status to return."""

    def init_call_helper(self, builder: ir.IRBuilder) -> None:
        return None

    def decode_arguments(self, _: ir.IRBuilder, __: Any, function: ir.Function) -> Any:
        return function.args

    def return_value(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        builder.ret(value)

    def return_user_exc(self, builder: ir.IRBuilder, *_: Any, **__: Any) -> None:
        """Numba's own checks, such as of a `range`'s step, are assertions. A GPU gives zero."""
        llvm.call_hook(builder, ASSERT_SYMBOL, llvm.I1(0))
        builder.ret(builder.function.ftype.return_type(None))

    return_dynamic_user_exc = return_user_exc


def inlined_function(module: ir.Module, kind: ir.FunctionType, name: str) -> ir.Function:
    function = ir.Function(module, kind, module.get_unique_name(NUMBA_PREFIX + name))
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    # It may hold cross-lane instructions, which must not move into or out of branches.
    function.attributes.add("convergent")
    return function


def emitted(module: ir.Module) -> dict[Any, ir.Function]:
    """The functions that were lowered into `module`, by whatever their makers know them."""
    return vars(module).setdefault("numba_functions", {})


class _TypingOnly(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        builder, passes = compiler.DefaultPassBuilder, PassManager(NAME)
        passes.passes += builder.define_untyped_pipeline(self.state).passes
        passes.passes += builder.define_typed_pipeline(self.state).passes
        passes.add_pass(typed_passes.IRLegalization, "make the IR legal for lowering")
        passes.finalize()
        self.state.cr = self.state
        return [passes]


class TypedFunction:
    """A Python function typed for one signature. Calling it lowers a call to it."""

    objectmode = False

    def __init__(self, function: Any, args: Any, result: Any, local_types: Any) -> None:
        flags = compiler.Flags()
        flags.error_model, flags.nrt = "numpy", False
        contexts = _Descriptor.typing_context, _Descriptor.target_context
        pipeline = _TypingOnly(*contexts, None, args, result, flags, local_types)
        self._state = state = pipeline.compile_extra(function)
        self.signature, self.entry_point = state.return_type(*args), self
        if not is_numbas_own(function):
            self._check()

    def _check(self) -> None:
        state = self._state
        if isinstance(state.return_type, (types.Optional, types.Generator)):
            raise TypingError(f"it gives {state.return_type}; return a value on every path")
        for block in state.func_ir.blocks.values():
            for statement in block.body:
                kind = (
                    isinstance(statement, numba_ir.Assign) and state.typemap[statement.target.name]
                )
                if isinstance(
                    statement, (numba_ir.Raise, numba_ir.StaticRaise, numba_ir.DynamicRaise)
                ):
                    problem = "a GPU cannot raise an exception; assert in the kernel instead"
                elif isinstance(kind, _NEEDS_MEMORY):
                    problem = f"a Numba function in a kernel takes scalars and tuples, not {kind}"
                else:
                    continue
                where = Location(statement.loc.filename, statement.loc.line)
                raise TileError(problem, (where, *user_locations()))

    def __call__(
        self, context: Any, builder: ir.IRBuilder, _: Any, args: Sequence[Any]
    ) -> ir.Value:
        module, state = builder.module, self._state
        if self not in emitted(module):
            typed = state.func_ir, state.typemap, state.return_type, state.calltypes
            description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
                *typed, mangler=None, inline=True, noalias=False, abi_tags=()
            )
            library = SimpleNamespace(create_ir_module=lambda _: module)
            with ConfigStack().enter(state.flags):
                lower = lowering.Lower(context, library, description, state.func_ir, state.metadata)
                lower.lower_normal_function(description)
            emitted(module)[self] = lower.function
        passed = map(partial(_as_parameter, context, builder), args, self.signature.args)
        return builder.call(emitted(module)[self], list(passed))


def _as_parameter(
    context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type
) -> ir.Value:
    """Numba's callers are loose about two kinds of argument, which its own convention flattens."""
    if isinstance(kind, types.Omitted):
        return context.get_constant_null(kind)
    if isinstance(kind, types.StarArgUniTuple):
        return context.make_tuple(builder, kind, cgutils.unpack_tuple(builder, value))
    return value


class _Descriptor:
    options = TargetOptions
    # Both start empty: the registries load when a user's function first needs them.
    typing_context = TypingContext()
    target_context = TargetContext(typing_context, NAME)


class TileDispatcher(Dispatcher):
    targetdescr = _Descriptor

    def __init__(self, function: FunctionType, local_types: Any = None) -> None:
        super().__init__(function, local_types or {}, {"nopython": True}, _TypingOnly)

    @global_compiler_lock
    def compile(self, sig: Any) -> TypedFunction:
        args, result = sigutils.normalize_signature(sig)
        if args not in self.overloads:
            with self._compiling_counter:
                typed = TypedFunction(self.py_func, args, result, self.locals)
            self.overloads[args] = typed
            self.targetctx.insert_func_defn([(typed, typed, args)])
        return self.overloads[args]


@cache
def _counterpart(theirs: Dispatcher) -> TileDispatcher:
    """Ours for the same source as an `@njit` or `@hip.jit` function, with its stated signatures."""
    ours = TileDispatcher(theirs.py_func, theirs.locals)
    if not theirs._can_compile:
        for signature in theirs.nopython_signatures:
            ours.compile(signature)
        ours._can_compile = False
    return ours


extension.dispatcher_registry[TileTarget] = TileDispatcher
extension.jit_registry[TileTarget] = lambda **options: partial(
    TileDispatcher, local_types=options.get("locals")
)


@cache
def target_context(target: Target) -> TargetContext:
    """A view of the one target context, whose registries it shares, for one GPU."""
    context = _Descriptor.target_context
    return context.subtarget(gpu=target, error_model=callconv.create_error_model("numpy", context))
