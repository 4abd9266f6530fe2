"""From planned accesses to instructions, through buffer descriptors or through pointers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar, cast

from llvmlite import ir

from cktile_jit.dtypes import DType, bool_, int32, int64, uint32
from cktile_jit.emit.control import fork, loop_depth
from cktile_jit.emit.debugging import assertion
from cktile_jit.emit.entry import LDS_BASE
from cktile_jit.emit.facts import Facts
from cktile_jit.emit.operators import apply
from cktile_jit.emit.registers import Pack, splat
from cktile_jit.emit.trace import UniformLoad, current_trace
from cktile_jit.emit.uniformity import Uniform
from cktile_jit.emit.values import Scalar, Value, call, constant, convert
from cktile_jit.errors import user_locations
from cktile_jit.intrinsics import arithmetic, memory
from cktile_jit.intrinsics.types import Pointer, Space
from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.tile.coordinate import Bound
from cktile_jit.tile.index import Index, Term, emit, emit_typed, typed
from cktile_jit.tile.plan import Access, Planner
from cktile_jit.tile.threads import as_uniform

Result = TypeVar("Result")

#: Every buffer is given this size, and a lane outside the view this offset: the hardware's range
#: check then gives it zeros or drops its store, with no branch.
_BUFFER_BYTES = 1 << 31
#: Two numbers below this can be added or subtracted without overflow.
_NEAR = 1 << 30
#: What the immediate of one of AMD's LDS instructions spans.
_LDS_PAGE = 1 << 16


def all_of(conditions: Iterable[Any]) -> Any:
    """Their conjunction, as a `bool` if that is known."""
    open_ones = [condition for condition in conditions if condition is not True]
    if any(condition is False for condition in open_ones):
        return False
    return reduce(operator.and_, open_ones) if open_ones else True


class Addressing:
    """Emits the accesses of one window through pointers. A lane outside the view skips its own."""

    def __init__(self, planner: Planner, only_if: Any = True) -> None:
        self.planner, self.view = planner, planner.window.view
        self._only_if = only_if
        self._done: dict[Any, Any] = {}

    def _once(self, make: Callable[..., Result], *arguments: Any) -> Result:
        key = make.__name__, arguments
        if key not in self._done:
            self._done[key] = make(*arguments)
        return cast(Result, self._done[key])

    def is_inside(self, access: Access) -> Any:
        # Conditions that the wave shares go first, to be combined once and in scalar registers.
        return self._once(self._all_hold, *sorted(access.bounds, key=lambda b: not b[0].uniform))

    def _all_hold(self, *bounds: Bound) -> Any:
        if not bounds:
            return self._only_if
        return all_of(
            [self._once(self._all_hold, *bounds[:-1]), self._once(self.holds, bounds[-1])]
        )

    def holds(self, bound: Bound) -> Any:
        """0 <= index < length, as one comparison."""
        index, length = bound
        if not index.terms and not length.terms:
            return 0 <= index.constant < length.constant
        shared = index.only(lambda term, _: term.uniform)
        # Across a loop, each lane + constant would keep a register; elsewhere it is the shorter.
        step = index.constant if loop_depth() else 0
        lane = index - shared - step
        if lane.terms and shared.facts.low >= 0 and lane.is_below(_NEAR) and 0 <= step < _NEAR:
            # The origin goes to the other side, where a moving window costs no lane an addition.
            return emit(lane) < self._once(self._room, shared, length) - step
        first, size = self._unsigned_pair(index, length)
        return first < size

    def _room(self, origin: Index, length: Index) -> Any:
        """How many elements lie from `origin` to the end."""
        if not origin.terms and not length.terms:
            return length.constant
        start, size = self._unsigned_pair(origin, length)
        room = apply("maximum", size, start) - start
        return room.view(f"i{room.dtype.itemsize}")

    def _unsigned_pair(self, index: Index, length: Index) -> tuple[Scalar, Scalar]:
        first, size = emit_typed(index), emit_typed(length)
        if size.facts.in_type(size.dtype).low < 0:
            size = apply("maximum", size, 0)
        wider = max(first.dtype, size.dtype, key=lambda dtype: dtype.itemsize)
        return _unsigned(first, wider), _unsigned(size, wider)

    def is_interior(self, dims: Iterable[int]) -> Any:
        """Whether the whole window lies inside the view along these dimensions."""
        planner = self.planner
        corners = (
            (planner.origin[dim] + corner, planner.view_lengths[dim])
            for dim in dims
            for corner in (0, planner.window.lengths[dim] - 1)
        )
        return all_of(self.holds(bound) for bound in corners)

    def check_promises(self) -> None:
        """Code for the simulator alone: on a GPU, the assertion and all that feeds it vanish."""
        window = self.planner.window
        if not any(window.in_bounds):
            return
        checked = zip(window.view.lengths, window.in_bounds, strict=True)
        has_elements = all_of(length > 0 for length, promised in checked if not promised)
        for dim, promised in enumerate(window.in_bounds):
            if promised and window.gathered[dim] is None:
                broken = f"the window leaves its view along dimension {dim}, despite `in_bounds`"
                # In an empty view the checks stop every lane, and at 0 no offset is too large.
                matters = has_elements | (window.origin[dim] != 0)
                assertion(self.is_interior([dim]) >= matters, broken.__str__)
        for bound in self.planner.promised:
            assertion(self.holds(bound), lambda: "the view's index is outside, despite `in_bounds`")

    def pointer(self, offset: Index) -> Value:
        view = self.view
        if view.space is Space.LDS:
            offset = offset * view.dtype.itemsize + view.address
            page, immediate = divmod(offset.constant, _LDS_PAGE)
            if page <= 0 or "amdgcn" not in current_trace().target.features:
                return self._once(self._pointer, offset - offset.constant, Index(offset.constant))
            base = offset - offset.constant + self._once(self._lds_page, page)
            return self._once(self._pointer, base, Index(immediate))
        # With the wave's share added last, a window that moves costs one addition for each access.
        shared = offset.only(lambda term, _: term.uniform)
        parts = offset - shared - offset.constant, shared, Index(offset.constant)
        # Parts that are never negative cannot overflow unless their sum does.
        apart = all(part.facts.low >= 0 for part in parts)
        return self._once(self._pointer, *(parts if apart else [offset]))

    def _lds_page(self, page: int) -> Index:
        """LLVM would add all of a large constant to each address, and so share no register."""
        start = call(memory.opaque_offset, constant(page * _LDS_PAGE, int32))
        return Index.of(start.but(facts=Facts(0, page * _LDS_PAGE), uniform=Uniform.IN_BLOCK))

    def _pointer(self, *steps: Index) -> Value:
        """The view's address, or the start of LDS, advanced by each step in turn."""
        space = self.view.space
        if not steps:
            if space is Space.LDS:
                return Value(LDS_BASE, Pointer(space))
            kind = ir.PointerType(addrspace=int(space))
            return Value(
                current_trace().builder.inttoptr(self.view.address.ir, kind), Pointer(space)
            )
        base = self._once(self._pointer, *steps[:-1])
        if steps[-1] == Index():
            return base
        dtype, scale = (int32, 1) if space is Space.LDS else (int64, self.view.dtype.itemsize)
        pointer: Value = call(
            memory.advance(space, dtype), base, _wrapped(emit(steps[-1]), dtype) * scale
        )
        return pointer

    def load(self, access: Access, fill: Any, cache: str | None) -> Pack:
        dtype, count = self.view.dtype, len(access.elements)
        instruction, pointer = (
            memory.load(self.view.space, dtype, count, cache),
            self.pointer(access.offset),
        )
        (pack,) = fork(
            self.is_inside(access),
            lambda: [call(instruction, pointer)],
            lambda: [splat(convert(fill, dtype), count)],
        )
        return pack

    def load_all(self, accesses: Sequence[Access], fill: Any, cache: str | None) -> list[Pack]:
        return [self.load(access, fill, cache) for access in accesses]

    def store(self, access: Access, pack: Pack, cache: str | None) -> None:
        instruction = memory.store(self.view.space, pack.dtype, pack.count, cache)
        pointer = self.pointer(access.offset)
        fork(self.is_inside(access), lambda: call(instruction, pointer, pack))


def _wrapped(value: Any, dtype: DType) -> Scalar:
    """An offset that is too large for `dtype` belongs to a lane outside the view."""
    return typed(value).astype(dtype)


def _unsigned(value: Any, like: DType) -> Scalar:
    return _wrapped(value, int32 if like.itemsize == 4 else int64).view(f"u{like.itemsize}")


class BufferAddressing(Addressing):
    """AMD's buffer instructions: base + the wave's offset + the lane's offset + an immediate.

    Some GPUs count the wave's offset in the range check, and it must not matter which do:

    - Inside the view, the parts are never negative and their sum lies in a compact array, so the
      access is in range with the wave's offset and without it.
    - Outside, the lane's offset is out of range by itself. The wave's is below the buffer's size,
      from which RDNA subtracts it: it is masked, or leads to a place that is promised to exist.

    The base is a compact view's address. In any other it is the window's corner, which then stands
    for the view's start in all of the above.
    """

    def operands(self, access: Access) -> tuple[Value, Scalar, Scalar]:
        """The descriptor, the lane's offset and the wave's, in bytes."""
        offset = (access.offset - self._start) * self.view.dtype.itemsize
        shared = self._once(self._origins_share)
        may_move = (shared.terms or self._start.terms) and loop_depth()
        if may_move and not any(self.planner.window.in_bounds):
            # A checked access is recomputed in each step anyway, so its row need hold no register.
            shared = offset.only(_suits_a_scalar_offset)
        elif may_move and self._is_narrow(access):
            # Narrow accesses are many, and their offsets would take as many registers as their
            # data. Those with the same checks lie a promised distance apart, so they share one.
            apart = offset - self._done.setdefault(access.bounds, offset)
            shared += apart if apart == apart.only(_suits_a_scalar_offset) else 0
        if (offset - shared).facts.low < 0:
            shared = Index()
        own = offset - shared
        immediate = (
            own.constant if 0 <= own.constant < 4096 and (own - own.constant).facts.low >= 0 else 0
        )

        lane_offset = self._once(self._lane_offset, own - immediate, access.bounds)
        return (
            self._once(self._buffer),
            lane_offset + immediate,
            self._once(self._wave_offset, shared),
        )

    def _is_narrow(self, access: Access) -> bool:
        return 0 < len(access.elements) * self.view.dtype.itemsize < MAX_ACCESS_BYTES // 2

    def _lane_offset(self, offset: Index, bounds: tuple[Bound, ...]) -> Any:
        inside, nbytes = (
            self.is_inside(Access((), offset, bounds)),
            _wrapped(emit(offset), int32),
        )
        return nbytes if inside is True else apply("where", inside, nbytes, -_BUFFER_BYTES)

    @property
    def _start(self) -> Index:
        return Index() if self.view.compact else self.planner.corner

    def _buffer(self) -> Any:
        return call(memory.make_buffer, self._pointer(self._start), constant(_BUFFER_BYTES, uint32))

    def _origins_share(self) -> Index:
        """The origin's share of every offset. A moving window then changes one scalar register."""
        planner, promises = self.planner, self.planner.window.in_bounds
        chosen = [
            start
            if start.uniform and start.facts.low >= 0 and (promised or not any(promises))
            else Index()
            for start, promised in zip(planner.origin, promises, strict=True)
        ]
        if any(planner.window.anchors) or not self.view.compact:
            return Index()
        there, zero = (planner.locator.locate(at)[0] for at in (chosen, [Index()] * len(chosen)))
        return ((there - zero) * self.view.dtype.itemsize).only(_suits_a_scalar_offset)

    def _wave_offset(self, shared: Index) -> Scalar:
        nbytes = _wrapped(emit(shared), int32)
        # A window far outside its view would have an offset past the buffer's end.
        planner = self.planner
        may_stray = shared.terms and (not any(planner.window.in_bounds) or planner.bounds_below())
        nbytes = nbytes & (_BUFFER_BYTES - 1) if may_stray else nbytes
        # LLVM may compute it in a vector register, and would then loop over its lanes' values.
        # In a loop, it keeps the counters scalar by itself, and this would cost instructions.
        return as_uniform(nbytes, shared.uniform) if shared.terms and not loop_depth() else nbytes

    def load(self, access: Access, fill: Any, cache: str | None) -> Pack:
        return self.load_all([access], fill, cache)[0]

    def load_all(self, accesses: Sequence[Access], fill: Any, cache: str | None) -> list[Pack]:
        dtype = self.view.dtype
        packs: list[Pack] = [
            call(memory.buffer_load(dtype, len(x.elements), cache), *self.operands(x))
            for x in accesses
        ]
        filler, insides = convert(fill, dtype), list(map(self.is_inside, accesses))
        if is_all_zero_bits(filler):
            return packs

        def filled() -> list[Pack]:
            return [_filled(*pair, filler) for pair in zip(packs, insides, strict=True)]

        if not loop_depth():
            return filled()
        # Choosing waits for the loads. Only a lane at an edge must, so a prefetch stays in flight.
        distinct = {id(inside): inside for inside in insides}.values()
        return fork(all_of(distinct), lambda: packs, filled, is_likely=True)

    def load_uniform(self, access: Access, fill: Any) -> Any:
        """One word, by an instruction that a pass makes scalar where that is safe."""
        buffer, lane_offset, wave_offset = self.operands(access)
        loaded = call(
            memory.buffer_load(self.view.dtype),
            buffer,
            lane_offset + wave_offset,
            constant(0, int32),
        )
        instruction = loaded.ir if isinstance(loaded.ir, ir.CallInstr) else loaded.ir.operands[0]
        current_trace().findings.uniform_loads[instruction] = UniformLoad(
            frozenset(self.view.owners), user_locations()
        )
        # The manuals do not promise that a scalar load gives zero when it is out of range.
        return _filled(loaded, self.is_inside(access), convert(fill, self.view.dtype))

    def store(self, access: Access, pack: Pack, cache: str | None) -> None:
        call(memory.buffer_store(pack.dtype, pack.count, cache), pack, *self.operands(access))


def _filled(pack: Pack, inside: Any, filler: Scalar) -> Any:
    if inside is True:
        return pack
    choose, count = arithmetic.elementwise("where", pack.dtype, pack.count), pack.count
    return call(choose, splat(convert(inside, bool_), count), pack, splat(filler, count))


def _suits_a_scalar_offset(term: Term, factor: int) -> bool:
    return bool(term.uniform and factor > 0 and term.facts.low >= 0)


def is_all_zero_bits(value: Scalar) -> bool:
    return repr(getattr(value.ir, "constant", None)) in ("0", "0.0")


def fits_a_buffer(planner: Planner) -> bool:
    """Whether 32 bits reach all of a window, from its view's address or from its own corner."""
    window = planner.window
    if window.view.compact:
        return True
    if window.is_gather or not planner.corner.uniform:
        return False
    within = planner.locator.locate(planner.anywhere())[0] - planner.corner
    return within.is_below(_BUFFER_BYTES // window.dtype.itemsize)


def addressing(planner: Planner, only_if: Any = True, cache: str | None = None) -> Addressing:
    """The cheapest way that the target has to reach the window's view."""
    trace, view = current_trace(), planner.window.view
    # LLVM would hoist a buffer load out of a loop that polls; a pointer's can be volatile.
    if view.space is Space.LDS or "buffer" not in trace.target.features or cache == "bypass":
        return Addressing(planner, only_if)
    if not fits_a_buffer(planner):
        trace.note_fallback(
            "the view has a negative stride or spans 2 GiB, as the window may, so it is reached "
            "through 64-bit pointers and not a buffer descriptor"
            + f"; a slice at one index of axes {view.outer_axes} would not be"
            * bool(view.outer_axes)
        )
        return Addressing(planner, only_if)
    return BufferAddressing(planner, only_if)
