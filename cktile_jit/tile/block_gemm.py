"""`BlockGemm`: a block's product of operands in LDS, which may run beside its other work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any, NoReturn

from cktile_jit.dtypes import DType, as_dtype, int32
from cktile_jit.emit.carried import Carried
from cktile_jit.emit.effects import Drain, Finish, Started, mark
from cktile_jit.emit.promotion import Kind, is_storable
from cktile_jit.emit.registers import Pack, Registers
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import Scalar, call, constant, describe
from cktile_jit.errors import TileError
from cktile_jit.families.schema.machine import SIMDS
from cktile_jit.intrinsics import block_products, llvm
from cktile_jit.intrinsics.block_products import ROWS, WAVES, BlockOp, block_ops
from cktile_jit.intrinsics.types import Space
from cktile_jit.layout import Digit, Distribution, TensorDescriptor
from cktile_jit.layout.arguments import as_int, as_ints
from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.targets import Target, given_or_current
from cktile_jit.tile.alignment import corresponding_elements
from cktile_jit.tile.lds_operand import ALIGNMENT, panelled_layout, pieces_of
from cktile_jit.tile.mma import WaveWiseMma
from cktile_jit.tile.tensor import DistributedTensor, as_tile, full, spread
from cktile_jit.tile.threads import claim
from cktile_jit.tile.transfer import load_store_traits, load_tile, load_tile_transpose
from cktile_jit.tile.view import TensorView, TileWindow, as_window

#: What a lane can address, and what it needs beside its sums.
_MOST_REGISTERS, _OTHER_REGISTERS = 256, 32


@dataclass(frozen=True, eq=False, repr=False)
class PendingSums(Carried):
    """Sums that may still be under way. Only a `BlockGemm` takes them."""

    _tile: DistributedTensor
    #: It stands for the product in the analysis of waits, and is no code.
    _ticket: Scalar

    carried = ("_tile", "_ticket")

    def fields_of(self, other: Any) -> dict[str, Any] | None:
        """A tile that meets them is sums that have ended."""
        is_tile = isinstance(other, DistributedTensor)
        return {"_tile": other, "_ticket": constant(0, int32)} if is_tile else None

    def __repr__(self) -> str:
        return f"pending {self._tile!r}, which `BlockGemm.finish` gives"

    def _refuse(self, *_: Any) -> NoReturn:
        raise TileError("these sums may still be under way; `gemm.finish(sums)` gives their tile")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __neg__ = __getitem__ = astype = _refuse


@dataclass(frozen=True, init=False, repr=False)
class BlockGemm:
    """`c + a @ b.T` for a `block` of (m, n, k), whose rows the `waves` share out.

    B is a view of LDS, and A is one too or a tile in `.a`. The sums are in `.c`. Where the target
    has an instruction that reads LDS itself, `.op` is its row, and a product runs from `start`
    until `finish` or `wait` while the waves go on. Elsewhere `.op` is None, and `start` multiplies
    at once with `WaveWiseMma`. All of a block's threads make each call.

    Hopper's instruction sums 8-bit floats to only about 14 bits, so add up their products in parts.
    That is why `GemmPipeline` widens them.
    """

    a_dtype: DType
    b_dtype: DType
    c_dtype: DType
    block: tuple[int, ...]
    waves: int
    target: Target
    op: BlockOp | None = field(compare=False)

    def __init__(
        self,
        a_dtype: Any,
        b_dtype: Any,
        c_dtype: Any,
        block: Sequence[int],
        *,
        waves: int = WAVES,
        target: str | Target | None = None,
    ) -> None:
        gpu = given_or_current(target, "BlockGemm")
        a, b, c = dtypes = as_dtype(a_dtype), as_dtype(b_dtype), as_dtype(c_dtype)
        block, waves = as_ints(block, "the block (m, n, k)", 1, 3), as_int(waves, "waves", 1)
        if block[0] % waves:
            raise TileError(f"{waves} waves cannot share out the rows of the block {block}")
        vars(self).update(a_dtype=a, b_dtype=b, c_dtype=c, block=block, waves=waves, target=gpu)
        vars(self).update(op=block_op_for(gpu, dtypes, block, waves))
        if self.op is None:
            self.mma  # noqa: B018 - It refuses what no instruction fits.

    @cached_property
    def mma(self) -> WaveWiseMma:
        """What multiplies where `.op` is None."""
        (m, n, k), dtypes = self.block, (self.a_dtype, self.b_dtype, self.c_dtype)
        options: dict[str, Any] = {"waves": (self.waves, 1), "target": self.target}
        return WaveWiseMma(*dtypes, (m // self.waves, n, k), **options)

    @cached_property
    def a(self) -> Distribution:
        """The distribution of an A in registers: (m, k)."""
        return self._over_block(self.op.a, self.block[2]) if self.op else self.mma.a

    @cached_property
    def c(self) -> Distribution:
        """The distribution of the sums: (m, n)."""
        return self._over_block(self.op.c(self.block[1]), self.block[1]) if self.op else self.mma.c

    @property
    def c_pack(self) -> int:
        """How many consecutive elements of C a lane holds along n."""
        return self.c.run_length(1)

    @property
    def alignment(self) -> int:
        """In bytes, of an operand in LDS."""
        return ALIGNMENT if self.op else MAX_ACCESS_BYTES

    def layout(self, lengths: Sequence[int], dtype: Any) -> TensorDescriptor:
        """For an operand in LDS, after any dimensions of buffers.

        A 16-bit operand with a multiple of 16 rows may be kept as (k, rows) and passed as `view.T`.
        """
        lengths = as_ints(lengths, "lengths", 1)
        if len(lengths) < 2:
            raise TileError(f"an operand has rows and columns, but the lengths are {lengths}")
        return panelled_layout(lengths, as_dtype(dtype), by_address=self.op is not None)

    @cached_property
    def _widths(self) -> list[int]:
        """The n of each instruction across the block. All but the last are powers of two.

        So each starts at a panel of a transposed B. NVIDIA's assembler can spill all but the sums
        of one instruction.
        """
        assert self.op is not None
        most = 2 * most_sums(self.target, self.waves)
        widths, left = [n for n in self.op.widths if n <= most], self.block[1]
        found = []
        while left:
            cuts = (n for n in widths if n == left or (n < left and n.bit_count() == 1))
            found.append(max(cuts))
            left -= found[-1]
        return found

    def _sums(self, tile: DistributedTensor) -> list[Pack]:
        """Those of each instruction."""
        sizes = [n // 2 for n in self._widths]
        ends = accumulate(sizes * (len(tile.registers) // sum(sizes)), initial=0)
        return [tile.registers.pack(range(*run)) for run in pairwise(ends)]

    def _over_block(self, one: Distribution, columns: int) -> Distribution:
        rows, width = self.waves * ROWS, one.lengths[1]
        threads = Digit(self.waves, 0, ROWS), *one.thread_digits
        repeats = Digit(self.block[0] // rows, 0, rows), Digit(columns // width, 1, width)
        p_lengths = self.waves, self.target.wave_size
        return Distribution.from_digits(2, threads, (*repeats, *one.element_digits), p_lengths)

    def start(self, a: Any, b: Any, c: Any = None) -> PendingSums:
        """Start to add `a @ b.T` to `c`, which is a tile, pending sums, or None for zeros.

        A barrier must lie between the writes to LDS and this call. The operands may be overwritten
        after the product has ended, and after another barrier.
        """
        trace = current_trace()
        if trace.target != self.target:
            raise TileError(
                f"this BlockGemm is for {self.target}, but the kernel is for {trace.target}; "
                "make it inside the kernel, without `target=`"
            )
        a = self._tile(a, "a") if isinstance(a, DistributedTensor) else self._in_lds(a, "a")
        b, is_pending = self._in_lds(b, "b"), isinstance(c, PendingSums)
        c = None if c is None else self._tile(c._tile if is_pending else c, "c")
        if self.op is None:
            a = a if isinstance(a, DistributedTensor) else _loaded(a, self.a)
            c = full(self.c, 0, self.c_dtype) if c is None else c
            return PendingSums(self.mma(a, _loaded(b, self.mma.b), c), constant(0, int32))
        trace.tally["products"] += 1
        with trace.site():
            sums = self._issue(self.op, a, b, c, is_pending)
            ticket = llvm.verbatim(trace.builder, llvm.I32, "freeze %s", llvm.I32(0))
            mark(Started(ticket))
        tile = DistributedTensor(claim(self.c), Registers.of(sums))
        return PendingSums(tile, Scalar(ticket, int32))

    def _issue(self, op: BlockOp, a: Any, b: TileWindow, c: Any, is_pending: bool) -> list[Pack]:
        widths, steps = self._widths, self.block[2] // op.k
        columns: Sequence[Any] = pieces_of(b, "b", op, widths)
        rows: Sequence[Any]
        if isinstance(a, DistributedTensor):
            packs = [(_held(pack), None) for pack in a.registers.packs(op.a.elements)]
            rows = [packs[first : first + steps] for first in range(0, len(packs), steps)]
        else:
            heights = [WAVES * ROWS] * (self.block[0] // (self.waves * ROWS))
            rows = pieces_of(a, "a", op, heights, self.waves // WAVES)
        sums: list[Any] = [None] * (len(rows) * len(columns))
        if c is not None:
            sums = [pack if is_pending else _held(pack) for pack in self._sums(c)]
        call(block_products.begin)
        for k, at in product(range(steps), range(len(sums))):
            row, column = divmod(at, len(columns))
            (x, x_place), (y, y_place) = rows[row][k], columns[column][k]
            earlier = [] if sums[at] is None else [sums[at]]
            start = op.start(widths[column], x_place, y_place, adds=bool(earlier))
            sums[at] = call(start, x, y, *earlier)
        call(block_products.commit)
        return sums

    def finish(self, sums: Any) -> DistributedTensor:
        """Wait for these sums, and so for every earlier product. A tile is given back as it is."""
        if not isinstance(sums, PendingSums):
            return self._tile(sums, "c")
        tile = self._tile(sums._tile, "c")
        if self.op is None:
            return tile
        with current_trace().site():
            mark(Finish(sums._ticket.ir))
            packs = [_held(pack) for pack in self._sums(tile)]
        return replace(tile, registers=Registers.of(packs))

    def wait(self, pending: int = 0) -> None:
        """Wait until this wave's products have ended, but for the newest `pending`."""
        mark(Drain(as_int(pending, "pending", 0)))

    def _tile(self, tile: Any, name: str) -> DistributedTensor:
        tile, wanted = as_tile(tile, f"the operand {name}"), claim(getattr(self, name))
        dtype = getattr(self, f"{name}_dtype")
        if (
            tile.lengths != wanted.lengths
            or not is_storable(Kind(tile.dtype, tile.weak), dtype)
            or corresponding_elements(tile.distribution, wanted) is None
        ):
            raise TileError(
                f"the operand {name} must be a tile of {dtype} in `gemm.{name}`, but it is a "
                f"{tile!r}; `convert_tile` changes a distribution:"
                f"\n    it has {tile.distribution}\n    not {wanted}"
            )
        return DistributedTensor(wanted, spread(tile, wanted, dtype))

    def _in_lds(self, operand: Any, name: str) -> TileWindow:
        window = as_window(operand) if isinstance(operand, TensorView | TileWindow) else None
        lengths, dtype = (self.block[name == "b"], self.block[2]), getattr(self, f"{name}_dtype")
        wanted = Space.LDS, lengths, dtype
        if window is None or (window.view.space, window.lengths, window.dtype) != wanted:
            raise TileError(
                f"the operand {name} must be {lengths} of {dtype} in LDS, but it is "
                f"{describe(operand)}; A is (m, k) and B is (n, k)"
            )
        return window

    def __repr__(self) -> str:
        shape, op = "x".join(map(str, self.block)), self.op or self.mma.op.name
        return f"BlockGemm({shape} by {op}, waves={self.waves}, on {self.target})"


def block_op_for(
    target: Target, dtypes: Sequence[DType], block: Sequence[int], waves: int
) -> BlockOp | None:
    """The instruction that reads such operands from LDS, if it divides the block."""
    (a, *others), (m, n, k) = dtypes, block
    for op in block_ops(target, a):
        divides = not (waves % WAVES or m % (waves * ROWS) or n % op.widths[0] or k % op.k)
        if [op.b_dtype, op.c_dtype] == others and divides:
            return op
    return None


def most_sums(target: Target, waves: int) -> int:
    """For how many a lane has the registers, in a block of so many waves."""
    granules = target.unit.vgprs // -(-waves // SIMDS) // target.unit.vgpr_granule
    return min(granules * target.unit.vgpr_granule, _MOST_REGISTERS) - _OTHER_REGISTERS


def _held(pack: Pack) -> Pack:
    held: Pack = call(block_products.held(pack.dtype, pack.count), pack)
    return held


def _loaded(window: TileWindow, distribution: Distribution) -> DistributedTensor:
    if load_store_traits(window, distribution).vector_width > 1 or distribution.run_length(1) == 1:
        return load_tile(window, distribution)
    return load_tile_transpose(window.T, distribution)
