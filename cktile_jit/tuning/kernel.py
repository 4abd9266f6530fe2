"""`@autotune`: a kernel that finds its best JIT-time values when it is first launched."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cktile_jit.errors import TileError, warn
from cktile_jit.forks import Lock
from cktile_jit.layout.arguments import as_int
from cktile_jit.runtime.arguments import Argument, specialise
from cktile_jit.runtime.arrays import Array, describe
from cktile_jit.runtime.compiled import CompiledKernel
from cktile_jit.runtime.fingerprint import key_of
from cktile_jit.runtime.following import is_compiling, untraced
from cktile_jit.runtime.grid import GridAndBlock, is_single, read_block, read_grid
from cktile_jit.runtime.kernel import Kernel
from cktile_jit.runtime.modes import current_dry_run
from cktile_jit.runtime.placement import choose_target, stream_handle
from cktile_jit.runtime.plans import Call, make_recogniser
from cktile_jit.targets import Target
from cktile_jit.tuning.options import Key, Options, plain, read_configs
from cktile_jit.tuning.progress import Progress
from cktile_jit.tuning.results import Config, Tuning, describe_config
from cktile_jit.tuning.search import Candidate, Search

_MAX_SHORT_CUTS = 32
_NUMBERS = (int, float, np.generic)


class _ShortCut(NamedTuple):
    """The choice for one kind of call on device arrays, found without describing them again."""

    recognises: Callable[[tuple[Any, ...], dict[str, Any]], bool]
    block: Any
    numbers: Any
    #: The parameters that such a call leaves out.
    defaults: dict[str, Any]
    best: dict[str, Any]


class _Request(NamedTuple):
    """A launch, short of its configuration."""

    grid: Any
    block: Any
    stream: Any
    #: The run-time arguments in order, and the JIT-time ones that the call itself gives.
    args: tuple[Any, ...]
    given: dict[str, Any]


def autotune(
    configs: Iterable[Config] | Mapping[str, Iterable[Any]],
    key: Key = None,
    *,
    executor: Executor | None = None,
    max_spills: int = 0,
    remember: bool = True,
    progress: bool | Callable[[int, int], None] = True,
) -> Callable[[Kernel], TunedKernel]:
    """Have a `@tile_kernel` choose the values of its keyword-only parameters.

    - `configs`: a list of dicts, or a dict of lists, which stands for every combination.
    - `key`: what a choice depends on. It names parameters (an array counts by its shape), or is a
      function of the dict of all arguments. The default is every array's shape, and `[]` tunes once
      for all sizes. Whatever the key, a kernel is tuned anew when its code would differ.
    - `executor`: any `concurrent.futures.Executor`, on which code is generated. The default is a
      pool of threads, on which numba-hip compiles in parallel and llvmlite does not. For llvmlite,
      pass a `ProcessPoolExecutor` that spawns, or a Dask client's `get_executor()`. Workers get
      LLVM modules, so they need no source, arrays or GPU, only this package with the same
      toolchain. The executor must still be open at each launch that searches.
    - `max_spills`: the spilled registers that a configuration may have.
    - `remember`: whether results are kept in the disk cache.
    - `progress`: True shows a search of over a second on standard error. A function is called with
      `(done, total)`.

    A configuration is dropped if it raises a `TileError`, spills, or alone has an empty grid. If
    none is left, the error lists every reason.

    On a GPU, each is timed as by `do_bench`, for about 50 ms. The runs work on a copy of each array
    that the kernel writes, which is restored before every run, so atomics and updates in place are
    safe. The search needs device memory for those copies, and 512 MiB to flush the caches.

    With no GPU, a `TileWarning` says that nothing is timed. AMD configurations are then ranked by
    the modelled cycles of the whole launch. NVIDIA's are ranked by the hot loop's other
    instructions and LDS conflict cycles for a unit of its work, which favours large tiles. Neither
    result is ever used on a card.

    A result on disk is named by a hash of the card, the toolchain, the key, the configurations and
    their staged code, so an edit to the kernel starts a new search. A new process stages every
    configuration to find it, and compiles only the winner. The grid function is not in the hash:
    after changing what it gives, search with `remember=False` or clear the cache.

    Example:

        @ck.autotune({"size": [256, 1024]}, key=lambda named: len(named["x"]).bit_length())
        @ck.tile_kernel
        def double(x, *, size):
            view = ck.make_naive_tensor_view(x)
            window = ck.make_tile_window(view, (size,), (ck.block_id() * size,))
            tile = ck.load_tile(window, ck.coalesced_distribution((size,), x.dtype, waves=1))
            ck.store_tile(window, 2 * tile)

        x = np.ones(5000, np.float32)
        double[lambda named: ck.ceil_div(len(x), named["size"])](x)
        assert (x == 2).all()
    """
    if executor is not None and not isinstance(executor, Executor):
        raise TileError(
            f"executor must be a `concurrent.futures.Executor`, not {type(executor).__name__}; "
            "for Dask, pass `client.get_executor()`"
        )
    if key is not None and not callable(key):
        key = tuple(key) if isinstance(key, Iterable) and not isinstance(key, str) else (key,)
    spills = as_int(max_spills, "max_spills", 0)
    options = Options(read_configs(configs), key, executor, spills, remember, progress)

    def decorate(kernel: Kernel) -> TunedKernel:
        if type(kernel) is not Kernel:
            raise TileError(
                f"@autotune takes a kernel, not {type(kernel).__name__}; "
                "write it once, directly above `@ck.tile_kernel`"
            )
        return TunedKernel(kernel.__wrapped__, options)

    return decorate


class TunedKernel(Kernel):
    """A kernel whose grid may be a function of a dict: the arguments and the configuration.

    A tuned value that a call gives itself holds for every configuration.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function)
        code, self._options = function.__code__, options
        self._keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        options.check_names(self.__name__, self.argument_names, self._keywords)
        self._tunings: dict[Hashable, Tuning] = {}
        self._short_cuts: tuple[_ShortCut, ...] = ()
        self._searching = Lock()
        self._said_untimed = False

    def __repr__(self) -> str:
        return f"<autotuned tile_kernel {self.__qualname__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if isinstance(named := super().__reduce__(), str):
            return named
        from numba import cloudpickle

        parts = self.__wrapped__, replace(self._options, executor=None)
        return _unpickle, (cloudpickle.dumps(parts),)

    def tune(self, grid: Any, /, *args: Any, stream: Any = None, **constants: Any) -> Tuning:
        """What a launch with these arguments would choose, and why. It leaves the arrays alone."""
        return self._tuning(_Request(grid, None, stream, *self._bind_untuned(args, constants)))

    def compile(
        self, /, *args: Any, target: str | Target | None = None, **constants: Any
    ) -> CompiledKernel:
        """Compile one configuration, whose values the call gives. It searches for none."""
        known = {*constants, *(self.__wrapped__.__kwdefaults__ or ())}
        if missing := [name for name in self._options.tuned if name not in known]:
            raise TileError(
                f"`compile` does not tune, so it needs a value for {', '.join(missing)}; for the "
                f"best, add `**{self.__name__}.tune(grid, ...).best`"
            )
        return super().compile(*args, target=target, **constants)

    def written_arrays(self, /, *args: Any, **constants: Any) -> list[str]:
        """The parameters that any configuration may write to."""
        request = _Request(1, None, None, *self._bind_untuned(args, constants))
        _, device, host = self._place(request.args)
        stage = partial(self._stage, request, host.arguments, choose_target(device))
        tried = map(stage, self._configs(request.given))
        staged = (each for each in tried if isinstance(each, Candidate))
        writes = {index for kernel, _ in staged for index in kernel.writes}
        return [self.argument_names[index] for index in sorted(writes)]

    def launch(self, grid: Any, /, *args: Any, stream: Any = None, **constants: Any) -> None:
        """Run the best configuration, after a search if this is the first launch of its kind."""
        if is_compiling():
            untraced(TunedKernel.launch, self, grid, *args, stream=stream, **constants)
            return
        grid, block = (grid.grid, grid.block) if type(grid) is GridAndBlock else (grid, None)
        written = dict(zip(self.argument_names, args, strict=False), **constants)
        for cut in self._short_cuts:
            if cut.recognises(args, constants) and cut.block == block:
                named = cut.defaults | written
                if cut.numbers == self._numbers(named):
                    best = cut.best
                    break
        else:
            bound, given = self._bind_untuned(args, constants)
            tuning = self._tuning(_Request(grid, block, stream, bound, given))
            named, best = self._named(bound, given), tuning.best
            call = Call(args, constants, dict(zip(self.argument_names, bound, strict=True)))
            recognises = make_recogniser(call, self._place(bound)[0], self._watches())
            if recognises and tuning.timed:
                defaults = {name: named[name] for name in named.keys() - written}
                cut = _ShortCut(recognises, block, self._numbers(named), defaults, best)
                self._short_cuts = (cut, *self._short_cuts[: _MAX_SHORT_CUTS - 1])
        if callable(grid):
            grid = grid(named | best)
        shape = grid if block is None else GridAndBlock(grid, block)
        super().launch(shape, *args, stream=stream, **(best | constants))

    def _numbers(self, named: dict[str, Any]) -> Any:
        """The part of the key that may differ between calls on arrays of the same geometry."""
        key = self._options.key
        if callable(key):
            return plain(key(named))
        return key and [named[name] for name in key if isinstance(named[name], _NUMBERS)]

    def _bind_untuned(
        self, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The run-time arguments in order, and the JIT-time ones that the call itself gives."""
        args, _ = self._bind(args, {**dict.fromkeys(self._options.tuned), **named})
        return args, {name: named[name] for name in self._keywords if name in named}

    def _named(self, args: tuple[Any, ...], constants: Config) -> dict[str, Any]:
        defaults = self.__wrapped__.__kwdefaults__ or {}
        return {**dict(zip(self.argument_names, args, strict=True)), **defaults, **constants}

    def _key(self, args: tuple[Any, ...], given: Config) -> str:
        """The user's key, as text that is the same in every process."""
        key, named = self._options.key, self._named(args, given)
        if callable(key):
            return repr(plain(key(named)))
        if key is None:
            return repr([describe(a).shape for a in args if not np.isscalar(a)])
        # JIT-time values always count, named or not.
        return repr([plain(named[name]) for name in key if name in self.argument_names])

    def _configs(self, given: Config) -> list[Config]:
        """The configurations that remain apart once the call's own values are put in."""
        distinct: dict[Hashable, Config] = {}
        for config in self._options.configs:
            pinned = {name: given.get(name, value) for name, value in config.items()}
            distinct.setdefault(frozenset((n, key_of(v)) for n, v in pinned.items()), pinned)
        return list(distinct.values())

    def _stage(
        self, request: _Request, arguments: Sequence[Argument], target: Target, config: Config
    ) -> Candidate | str:
        grid, block, stream, args, given = request
        _, constants = self._bind(args, {**config, **given})
        blocks = grid(self._named(args, constants)) if callable(grid) else grid
        program_for = partial(self._program, arguments, constants, target, counted=False)
        try:
            if block is not None and is_single(block) and is_single(blocks):
                self._unless_meant_as_a_grid(program_for, blocks, block, stream)
            kernel = program_for(None if block is None else read_block(block))
            return Candidate(kernel, read_grid(blocks, kernel.block_size))
        except TileError as error:
            return error.message + "".join(f" (at {line})" for line in error.where[:1])

    def _tuning(self, request: _Request) -> Tuning:
        _, block, stream, args, given = request
        options, (_, device, host) = self._options, self._place(args)
        target, arguments, key = choose_target(device), host.arguments, self._key(args, given)
        specs, values = tuple(map(specialise, arguments)), map(key_of, given.values())
        may_read = not current_dry_run.get()
        call = (key, device or target, may_read, repr(block), specs, *given, *values)
        with self._searching, closing(Progress(f"tuning {self.__name__}", "steps")) as line:
            if known := self._tunings.get((self._captured(), call)):
                return known
            show = line if options.progress else lambda *_: None
            streams = [a.stream() for a in arguments if isinstance(a, Array) and a.stream]
            search = Search(
                name=self.__name__,
                configs=self._configs(given),
                stage=partial(self._stage, request, arguments, target),
                arguments=arguments,
                may_read=may_read,
                target=target,
                device=device,
                streams=(streams or [0]) if stream is None else [stream_handle(stream), *streams],
                max_spills=options.max_spills,
                executor=options.executor,
                progress=options.progress if callable(options.progress) else show,
            )
            tuning = search.run(key if options.remember else None)
            if not search.idle:
                self._tunings[self._captured(), call] = tuning
                self._say_if_untimed(tuning)
            return tuning

    def _say_if_untimed(self, tuning: Tuning) -> None:
        if not tuning.timed and len(tuning.trials) > 1 and not self._said_untimed:
            self._said_untimed = True
            warn(
                f"{self.__name__} runs on no card, so its autotuner timed nothing: it chose "
                f"{describe_config(tuning.best)} by {tuning.cost_unit}. "
                f"`print({self.__name__}.tune(...))` shows them"
            )


def _unpickle(parts: bytes) -> TunedKernel:
    from numba import cloudpickle

    return TunedKernel(*cloudpickle.loads(parts))
