"""Basic blocks, the branches between them, and calls."""

from __future__ import annotations

import re

from cktile_jit.module import Site
from cktile_jit.sim import models
from cktile_jit.sim.flow import exits_first, order_blocks
from cktile_jit.sim.ir import register_bytes, scalars, split, take_type
from cktile_jit.sim.models.registry import Call
from cktile_jit.sim.program import NEXT_STEP, Kind, Label, Register, move
from cktile_jit.sim.routines import control
from cktile_jit.sim.routines.arithmetic import compute
from cktile_jit.sim.translate.fences import is_barrier
from cktile_jit.sim.translate.reader import ATTRIBUTES, Reader, opcode

_CALL = re.compile(r'(.*?) (?:@([^\s(]+)|asm [\w ]*("\d+"), "\d+")\((.*)\)[^)]*')
_NO_SITE = Site(())


def translate_blocks(reader: Reader) -> None:
    program, blocks = reader.program, reader.function.blocks
    successors = {
        label: re.findall(r"label (%[^\s,]+)", block[-1].text) for label, block in blocks.items()
    }
    barriers = [label for label, block in blocks.items() if any(map(is_barrier, block))]
    order, program.loops = order_blocks(exits_first(successors, barriers))
    reader.positions = {label: position for position, label in enumerate(order)}
    sites = dict(enumerate(program.staged.sites))
    for position, label in enumerate(order):
        reader.label, start, end = label, Label(position), Label(position, at_end=True)
        program.begin_block()
        program.mark(start)
        program.run(control.enter_block, position, NEXT_STEP, end)
        for name, kind, text, site in blocks[label]:
            program.site = sites.get(site, _NO_SITE)
            if kind == "phi":
                _phi_registers(reader, name, text)
            else:
                reader.values[name] = reader.instruction(kind, text)
        program.mark(end)
        for loop in program.loops:
            if loop.end == position:
                latch = next(each for each in order[::-1] if order[loop.head] in successors[each])
                program.loop_sites[loop] = sites.get(blocks[latch][-1].site, _NO_SITE)
                depth = program.loops_round(loop.head).index(loop)
                program.run(control.close_loop, loop.head, depth, Label(loop.head), NEXT_STEP)
    program.run(control.finish)


@opcode("call")
def _call(reader: Reader, text: str) -> list[Register] | None:
    match = _CALL.fullmatch(ATTRIBUTES.sub("", text, 1))
    if match is None:
        raise reader.unsupported("a call through a pointer")
    result_type, symbol, assembly, arguments = match.groups()
    name = reader.function.unquote(symbol or assembly).decode()
    operands = reader.operands(arguments)
    return models.apply(reader.program, Call(name, take_type(result_type)[0], operands))


def _phi_registers(reader: Reader, name: str, text: str) -> list[Register]:
    if name not in reader.values:
        reader.values[name] = [Register(register_bytes(s)) for s in scalars(take_type(text)[0])]
    return reader.values[name]


def _only_returns(reader: Reader, target: str) -> bool:
    """Lanes that go there have nothing left to do, so no barrier should expect them."""
    for _ in reader.function.blocks:
        _, kind, text, _ = reader.function.blocks[target.removeprefix("label ")][0]
        if kind != "br" or not text.startswith("label"):
            return kind == "ret"
        target = text
    return False


def _go_to(reader: Reader, target: str) -> None:
    """Send the active lanes along an edge."""
    program, block = reader.program, reader.function.blocks[target.removeprefix("label ")]
    if _only_returns(reader, target):
        _ret(reader, "void")
        return
    moves = {}
    for name, kind, text, _ in block:
        if kind != "phi":
            break
        type_, choices = take_type(text)
        ending = f", {reader.label} ]"
        chosen = next(c[2 : -len(ending)] for c in split(choices) if c.endswith(ending))
        pairs = zip(_phi_registers(reader, name, text), reader.value(type_, chosen), strict=True)
        moves.update({phi: source for phi, source in pairs if phi is not source})
    # Phis take their values all at once, so any that feed others are copied first.
    for phi, source in moves.items():
        if source in moves:
            moves[phi] = compute(program, "or", f"i{8 * source.nbytes}", source, source)
    for pair in moves.items():
        program.run(move, *pair)
    program.run(control.send_lanes, reader.positions[target.removeprefix("label ")])


def _branch(reader: Reader, cases: list[tuple[Register, str]], default: str) -> None:
    for condition, target in cases:
        reader.program.run(control.choose_lanes, condition)
        _go_to(reader, target)
    if cases:
        reader.program.run(control.choose_other_lanes)
    _go_to(reader, default)


@opcode("br")
def _br(reader: Reader, text: str) -> None:
    *case, default = split(text)
    _branch(reader, [(reader.typed(case[0]).registers[0], case[1])] if case else [], default)


@opcode("switch")
def _switch(reader: Reader, text: str) -> None:
    head, _, body = text.partition(" [")
    (value, default), listed = split(head), split(body.removesuffix("]"))
    type_, (register,) = reader.typed(value)
    equal = [
        compute(reader.program, "icmp eq", type_, register, *reader.typed(case).registers)
        for case in listed[::2]
    ]
    _branch(reader, list(zip(equal, listed[1::2], strict=True)), default)


@opcode("ret")
def _ret(reader: Reader, text: str) -> None:
    reader.program.run(control.retire_lanes)


@opcode("unreachable")
def _unreachable(reader: Reader, text: str) -> None:
    reader.program.run(control.trap, reader.program.event(Kind.OTHER, "unreachable"))
