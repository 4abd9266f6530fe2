"""The commands and their options. Each imports the compiler only when it runs."""

from __future__ import annotations

import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Sequence

from cktile_jit.cli import catalogue, drawing, script
from cktile_jit.cli.status import BAD_USAGE, INTERRUPTED
from cktile_jit.errors import TileError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    options = _parser().parse_args(argv)
    try:
        status = options.command(options)
        script.flush_stdout()
        return status
    except TileError as error:
        print(f"cktile: {error.message}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `cktile targets | head -1`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _selftest(_: Namespace) -> int:
    from cktile_jit import selftest

    return selftest.main()


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "cktile", description="Look inside tile kernels, with or without a GPU."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: object, summary: str) -> ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(command=command)
        return added

    targets = add("targets", catalogue.list_targets, "list the GPUs that can be compiled for")
    targets.add_argument("--json", action="store_true", help="print JSON")

    instructions = add("instructions", catalogue.list_instructions, "list a target's instructions")
    instructions.add_argument("target", help="such as gfx942")
    instructions.add_argument("--json", action="store_true", help="print JSON")

    draw = add("draw", drawing.draw_instruction, "draw an instruction's layouts")
    draw.add_argument("instruction", help="its name, or enough of it")
    draw.add_argument("--target", help="needed where targets lay it out differently")
    draw.add_argument("--dtype", help="the type of A, or of A and B as in int8,uint8")
    draw.add_argument("--operand", choices=("a", "b", "c", "a_scale", "b_scale"), help="only this")
    draw.add_argument("--svg", metavar="FILE", help="write an SVG file; - is standard output")

    run = add("run", script.run, "run a script in the simulator, and report on its kernels")
    run.add_argument("--target", help="the GPU to simulate; default $CKTILE_TARGET, or gfx942")
    run.add_argument("--dry-run", action="store_true", help="compile each launch, and run none")
    run.add_argument("--no-checks", dest="checks", action="store_false", help="skip the checks")
    run.add_argument("--no-report", dest="report", action="store_false", help="skip the reports")
    run.add_argument("--no-profile", dest="profile", action="store_false", help="skip the profiles")
    run.add_argument("--asm", action="store_true", help="add assembly with Python lines beside it")
    run.add_argument("--timeline", action="store_true", help="add modelled idle cycles and waves")
    run.add_argument("--quiet", action="store_true", help="show no progress")
    as_json = run.add_mutually_exclusive_group()
    as_json.add_argument(
        "--json", action="store_true", help="print JSON; the script prints to standard error"
    )
    as_json.add_argument("--json-file", metavar="FILE", help="write JSON to a file instead")
    # One list, since argparse would take a `--` from between two positional arguments.
    run.add_argument("script", nargs=REMAINDER, help="a Python file, and then its own arguments")

    add("selftest", _selftest, "compare every instruction of this machine's GPU with the simulator")
    return parser
