import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cktile_jit.cli import main
from cktile_jit.tuning import progress

KERNEL = """\
import sys
import numpy as np
import cktile_jit as ck

@ck.tile_kernel
def swap(x, *, barrier):
    rows = ck.coalesced_distribution((64, 64), x.dtype, 4)
    window = ck.make_tile_window(ck.make_naive_tensor_view(x), (64, 64), (0, 0), rows)
    lds = ck.make_lds_view((64, 64), x.dtype)
    ck.store_tile(lds.T, ck.load_tile(window))
    if barrier:
        ck.block_sync_lds()
    ck.store_tile(window, ck.load_tile(lds, rows))

def launch(barrier=True):
    swap[1](np.ones((64, 64), np.float32), barrier=barrier)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text, encoding="utf-8")
        return str(tmp_path / "script.py")

    return write


@pytest.fixture
def run(monkeypatch, capfd):
    """In this process, whose state is put back afterwards."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CKTILE_TARGET", "")
    return lambda *args: (main(["run", *map(str, args)]), *capfd.readouterr())


def run_as_json(*args, folder=None):
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, *["-P"] * bool(folder), "-m", "cktile_jit", "run", "--json", *args],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    document = json.loads(done.stdout)
    assert document["status"] == done.returncode
    return document, done.stderr


def test_a_clean_run_shows_report_profile_and_assembly(run, script):
    status, text, _ = run("--target", "gfx1201", "--asm", script(KERNEL + "launch(); launch()"))
    assert status == 0
    assert text.count("swap for gfx1201") == text.count("swap simulated as gfx1201") == 1
    assert "| script.py:10  ck.store_tile(lds.T" in text
    assert text.endswith("2 launches simulated as gfx1201; no fault found.\n")


def test_the_whole_launch_is_modelled_for_amd_targets(run, script):
    path, line = script(KERNEL + "launch()"), "The whole launch, modelled for MI300X: "
    assert line in run(path)[1] and line in run("--dry-run", "--timeline", path)[1]
    for options in (["--dry-run"], ["--no-report"], ["--target", "sm_90"]):
        assert "The whole launch" not in run(*options, path)[1]
    run("--target", "gfx942", "--json-file", output := Path(path).with_suffix(".json"), path)
    assert json.loads(output.read_text())["kernels"][0]["launch_timing"]["blocks"] == 1


def test_a_fault_fails_with_the_users_lines_alone(run, script):
    path = script(KERNEL + "launch(barrier=False)")
    status, text, error = run(path)
    assert (status, text) == (1, "")
    assert "race" in error
    assert "script.py:13" in error
    assert "runpy" not in error
    assert "launcher.py" not in error
    expected = "\n1 launch simulated as gfx942; checks were off.\n"
    assert run("--no-checks", "--no-report", "--no-profile", path) == (0, expected, "")


def test_the_script_runs_as_python_would_run_it(run, script, tmp_path):
    (tmp_path / "beside_the_script.py").write_text("")
    path = script("import sys, beside_the_script; print(__name__, sys.argv[1:])")
    _, text, _ = run(path, "--json", "--", "-h")
    assert text == "__main__ ['--json', '--', '-h']\n\nThe script launched no kernel.\n"


def test_launches_in_the_scripts_own_simulations_are_seen(run, script):
    path = script(KERNEL + "with ck.simulate('gfx950'):\n    launch()")
    assert "1 launch simulated as gfx950" in run("--no-report", "--no-profile", path)[1]


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(5)", 5, ""),
        ("raise SystemExit('no input')", 1, "no input"),
        ("raise SystemExit(-1)", 255, ""),
        ("raise SystemExit(256)", 0, ""),
        ("raise KeyboardInterrupt", 130, ""),
        ("raise GeneratorExit", 1, "GeneratorExit"),
        ("1 / 0", 1, "line 1, in <module>"),
        ("def", 1, "SyntaxError"),
    ],
)
def test_exit_statuses(run, script, text, status, said):
    found, _, error = run(script(text))
    assert found == status
    assert said in error


def test_bad_usage(run, script, tmp_path):
    (tmp_path / "a.ipynb").write_text("{}")
    for args, message in (
        ([], "name a script"),
        ([tmp_path / "absent.py"], "there is no script"),
        ([tmp_path], "a folder with no __main__.py"),
        ([tmp_path / "a.ipynb"], "is a notebook; `jupyter nbconvert"),
        (["--target", "gfx9", script("")], "unknown target"),
        (["--json-file", tmp_path, script("")], "cannot write"),
    ):
        status, _, error = run(*args)
        assert (status, message in error) == (2, True)


def test_a_long_launch_shows_progress_unless_quiet(run, script, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    path = script(
        "from cktile_jit.runtime.simulation import current_simulation\n"
        "show = current_simulation.get().progress\n"
        "show and show(1, 4)"
    )
    assert run(path)[2] == "simulating: 1 of 4 blocks (25%)\n"
    assert run("--quiet", path)[2] == ""


def test_json_stays_whole_when_the_script_prints_and_fails(script):
    noise = (
        "import atexit, os; print('a'); os.write(1, b'b')\natexit.register(print, sys.argv[1])\n"
    )
    document, error = run_as_json(script(KERNEL + noise + "launch(); launch(False)"), "--late")
    assert (document["status"], document["error"]["type"]) == (1, "TileError")
    assert document["error"]["where"][0]["line"] in (10, 13)
    (kernel,) = document["kernels"]
    assert kernel["report"]["lds_bytes"] == 64 * 64 * 4
    assert kernel["launches"][0]["profile"]["lds_conflict_cycles"] > 0
    assert "--late" in error


def test_json_of_a_dry_run_has_the_timing_that_was_asked_for(script):
    document, _ = run_as_json("--dry-run", "--timeline", script(KERNEL + "launch()"))
    assert document["kernels"][0]["launch_timing"]["blocks"] == 1


def test_json_stays_whole_when_the_process_dies(script):
    document, _ = run_as_json(script("import os; os._exit(9)"))
    assert (document["status"], document["kernels"]) == (9, [])
    assert "ended with status 9" in document["error"]["message"]


def test_json_ignores_modules_in_the_working_folder(script, tmp_path):
    (tmp_path / "argparse.py").write_text("raise SystemExit(3)")
    assert run_as_json(script(""), folder=tmp_path)[0]["status"] == 0


def test_a_json_file_never_replaces_the_script(run, script, tmp_path):
    path = script("print('kept')")
    for args in ([path], [path, path]):
        status, _, error = run("--json-file", *args)
        assert (status, "would overwrite" in error) == (2, True)
    for _ in range(2):
        assert run("--json-file", tmp_path / "findings", path) == (0, "kept\n", "")
        assert json.loads((tmp_path / "findings").read_text())["status"] == 0


@pytest.mark.parametrize("then", ["sys.stdout = None", "sys.stdout.close()", "print('first')"])
def test_the_findings_outlast_what_a_script_does_to_its_output(run, script, monkeypatch, then):
    with io.TextIOWrapper(io.FileIO(os.dup(1), "w"), "ascii") as stdout, monkeypatch.context() as m:
        m.setattr(sys, "stdout", stdout)
        _, text, _ = run(script(KERNEL.replace("rows", "rangées") + f"launch(); {then}"))
    assert "rang\\xe9es" in text
    assert text.startswith("first") == ("first" in then)


def test_launches_without_checks_are_not_called_clean(run, script):
    unchecked = "with ck.simulate('gfx942', checks=False):\n    launch()\n"
    assert run(script(KERNEL + unchecked))[1].endswith("; checks were off.\n")
    text = run(script(KERNEL + unchecked + "launch()"))[1]
    assert text.endswith("; no fault found, but 1 had checks off.\n")


def test_scripts_saved_on_windows(run, tmp_path):
    text = (KERNEL + "launch()").replace("    ", "\t")
    (tmp_path / "saved.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert "| saved.py:10  ck.store_tile(lds.T" in run("--asm", tmp_path / "saved.py")[1]


def test_a_fork_of_the_script_reports_nothing(script):
    document, _ = run_as_json(script("import os, sys\nos.wait() if os.fork() else sys.exit(4)"))
    assert (document["status"], document["error"]) == (0, None)


@pytest.mark.parametrize(
    "hidden",
    [
        "try:\n    launch(False)\nexcept ck.TileError:\n    pass",
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "Pool().submit(ck.simulate('gfx942')(launch), False).exception()",
    ],
)
def test_a_fault_that_the_script_survives_still_fails(run, script, hidden):
    status, text, _ = run("--no-report", "--no-profile", script(f"{KERNEL}launch()\n{hidden}"))
    assert status == 1
    assert text.startswith("\nA fault stopped 1 launch, though not the script:\nrace in LDS")


def test_a_dry_run_reports_what_it_does_not_run(run, script):
    racy = script(KERNEL + "launch(barrier=False); launch(barrier=False)")
    status, text, _ = run("--dry-run", "--timeline", racy)
    assert "SIMD 0, in cycles" in text and "script.py:" in text
    assert status == 0 and "swap for gfx942" in text and "2 launches on the grid (1, 1, 1)" in text
    assert text.endswith("2 launches compiled for gfx942, and not run.\n")
    document, _ = run_as_json("--dry-run", racy)
    assert document["dry_run"] and document["kernels"][0]["launches"][0]["profile"] is None
