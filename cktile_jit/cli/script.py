"""`cktile run`: a script under the simulator, or in a dry run."""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback
import warnings
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

from cktile_jit.cli.child import run_in_child
from cktile_jit.cli.findings import Findings
from cktile_jit.cli.status import BAD_USAGE, FAILED, INTERRUPTED
from cktile_jit.errors import TileError, is_library_module


def run(options: Namespace) -> int:
    options.script = options.script[options.script[:1] == ["--"] :]
    if options.json:
        return run_in_child(options)
    findings, process = Findings(options), os.getpid()
    # Now, since the script may take long, change the working folder, or replace `sys.stdout`.
    with _open_json(options.json_file) if options.json_file else _own_stdout() as output:
        try:
            _check(findings)
        except TileError as error:
            print(f"cktile: {error.message}", file=sys.stderr)
            findings.fail(BAD_USAGE, error)
        else:
            _simulate(findings)
        flush_stdout()
        if os.getpid() != process:  # A fork of the script has ended.
            return findings.status
        if options.json_file:
            print(json.dumps(findings.as_dict(), indent=2), file=output)
        elif findings.status != INTERRUPTED:
            output.write(findings.as_text())
    return findings.status


def flush_stdout() -> None:
    with suppress(AttributeError, ValueError):  # A script has removed or closed it.
        sys.stdout.flush()


def _own_stdout() -> TextIO:
    descriptor = os.dup(sys.stdout.fileno())
    return open(descriptor, "w", encoding=sys.stdout.encoding, errors="backslashreplace")


def _open_json(name: str) -> TextIO:
    """With FILE left out, `name` is the script's, which must not be lost."""
    path = Path(name)
    try:
        if path.is_file() and path.suffix != ".json":
            with path.open("rb") as file:
                start = file.read(64)
            if start and not start.startswith(b'{\n  "format"'):
                raise TileError(
                    f"--json-file would overwrite {name}, which is not from an earlier run; "
                    "write `cktile run --json-file findings.json script.py`"
                )
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise TileError(f"cannot write {name}: {error.strerror}") from None


def _check(findings: Findings) -> None:
    from cktile_jit.runtime.placement import choose_target
    from cktile_jit.targets import get_target

    options = findings.options
    findings.target = get_target(options.target) if options.target else choose_target(None)
    if not options.script:
        raise TileError("name a script to run: `cktile run [options] script.py [its arguments]`")
    name = options.script[0]
    if not os.path.exists(name):
        raise TileError(f"there is no script {name!r}")
    if os.path.isdir(name) and not Path(name, "__main__.py").exists():
        raise TileError(f"{name!r} is a folder with no __main__.py; name a script in it")
    if name.endswith(".ipynb"):
        raise TileError(f"{name!r} is a notebook; `jupyter nbconvert --to script` makes a script")


def _simulate(findings: Findings) -> None:
    from cktile_jit.runtime import dry_run, simulation
    from cktile_jit.tuning.progress import Progress

    options, target = findings.options, findings.target
    assert target
    os.environ["CKTILE_TARGET"] = target.name  # For the script's threads and processes.
    simulation.observers.append(findings.add)
    try:
        with (
            warnings.catch_warnings(),  # The script's filters end with it.
            closing(Progress("simulating", "blocks")) as progress,
            dry_run(target)
            if options.dry_run
            else simulation.simulate(
                target, options.checks, progress=None if options.quiet else progress
            ),
        ):
            _execute(options.script)
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
            findings.fail(FAILED, error)
        elif status := (error.code or 0) % 256:  # As the system keeps it.
            findings.fail(status, error)
    except KeyboardInterrupt as error:
        findings.fail(INTERRUPTED, error)
    except BaseException as error:
        _show(error)
        findings.fail(FAILED, error)
    finally:
        simulation.observers.remove(findings.add)
    findings.conclude()


def _execute(argv: list[str]) -> None:
    """As `python` would: with its own arguments, and its folder first on the path."""
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def _show(error: BaseException) -> None:
    """Python's traceback, without our frames above the script's, or for a TileError, any at all."""
    shown = traceback.TracebackException.from_exception(error)
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    hidden = is_library_module if isinstance(error, TileError) else (__name__, "runpy").__contains__
    kept = (
        frame for frame, module in zip(shown.stack, modules, strict=False) if not hidden(module)
    )
    shown.stack = traceback.StackSummary.from_list(list(kept))
    print("".join(shown.format()), end="", file=sys.stderr)
