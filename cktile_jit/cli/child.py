"""`cktile run --json`: the script gets a process of its own.

Whatever it prints, from any language, and however it ends, the JSON is then whole.
"""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from cktile_jit.cli.findings import Findings
from cktile_jit.cli.status import FAILED


def run_in_child(options: Namespace) -> int:
    flags = [f"--no-{name}" for name in ("checks", "report", "profile") if not vars(options)[name]]
    flags += [f"--{name}" for name in ("asm", "quiet", "timeline") if vars(options)[name]]
    flags += ["--dry-run"] * options.dry_run
    flags += [f"--target={options.target}"] if options.target else []
    # With `-m`, the working folder's files would hide the modules that this process imports.
    start = f"import sys; sys.path[:] = {sys.path!a}; from cktile_jit.cli import main as m"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "findings.json")
        arguments = ["run", *flags, f"--json-file={path}", "--", *options.script]
        command = [sys.executable, "-c", f"{start}; sys.exit(m())", *arguments]
        status = _wait(subprocess.Popen(command, stdout=sys.stderr))
        try:
            document = json.loads(path.read_text())
        except (OSError, ValueError):
            findings = Findings(options)
            ended = f"the script's process ended with status {status} before it could report"
            findings.fail(status or FAILED, ChildProcessError(ended))
            document, status = findings.as_dict(), findings.status
    print(json.dumps(document, indent=2))
    return status


def _wait(child: subprocess.Popen[bytes]) -> int:
    """The child's status, as a shell gives it."""
    patience = None
    while child.returncode is None:
        try:
            child.wait(patience)
        except KeyboardInterrupt:
            patience = 2  # A terminal has interrupted the child too, but `kill` has not.
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
