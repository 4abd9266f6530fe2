"""The first launch on a workstation: which HIP is used, and advice when the bindings do not fit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cktile_jit.backends import rocm
from tests.support.rocm import ADAPTER

START = """
import sys
import cktile_jit as ck
from cktile_jit.backends.rocm import loaded_runtimes
from tests.support import wheels
from tests.support.kernels import random, scale

A = random(8, 16)
runtimes = {name: wheels.install(name, sys.argv[1]) for name in sys.argv[2:]}
"""
STEPS = {
    "compile": "scale.compile(A, A, target='gfx942').code_object",
    "numpy": "x = A.copy(); scale[2](x, x); assert (x == 2 * A).all()",
    "no_torch": "assert 'torch' not in sys.modules",
    "import_numba": "from numba import hip",
    "numba": "from numba import hip; x = hip.to_device(A); scale[2](x, x); "
    "assert (x.copy_to_host() == 2 * A).all()",
    "torch": "import torch; x = torch.tensor(A); scale[2](x, x); assert (x.numpy() == 2 * A).all()",
    "cupy": "import cupy; x = cupy.asarray(A); scale[2](x, x); assert (x.get() == 2 * A).all()",
    "one_runtime": "assert len(loaded_runtimes()) == 1, loaded_runtimes()",
}


def run(site, wheels, steps, **environment):
    """The error output of a new process. A variable that is None is unset."""
    script = "\n".join([START, *(STEPS[step] for step in steps.split())])
    variables = {**os.environ, "CKTILE_CACHE_MB": "0", **environment}
    done = subprocess.run(
        [sys.executable, "-c", script, site, *wheels.split()],
        env={name: value for name, value in variables.items() if value is not None},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert bool(done.returncode) == bool(done.stderr), done
    return done.stderr


@pytest.mark.numba_hip
@pytest.mark.parametrize(
    ("wheels", "steps"),
    [
        ("torch", "torch numpy numba one_runtime"),
        ("torch", "numpy no_torch torch one_runtime"),
        ("torch", "compile no_torch torch one_runtime"),
        ("torch", "import_numba torch numba"),
        ("torch cupy", "cupy numpy no_torch one_runtime"),
    ],
)
def test_the_runtime_is_torchs_or_cupys_in_any_order(tmp_path, wheels, steps):
    assert run(tmp_path, wheels, steps) == ""


@pytest.mark.numba_hip
def test_two_runtimes_are_named(tmp_path):
    said = run(tmp_path, "torch cupy", "torch cupy")
    assert "TileError: argument `x` lies at" in said
    assert f"runtimes ({tmp_path}/torch/lib/libamdhip64.so, {tmp_path}/cupy/lib/" in said


@pytest.mark.numba_hip
@pytest.mark.skipif(os.path.isdir("/opt/rocm"), reason="this ROCm cannot be hidden")
def test_torchs_runtime_launches_without_rocm(tmp_path):
    path = os.pathsep.join([*os.get_exec_path(), f"{os.environ['ROCM_PATH']}/bin"])  # For ld.lld.
    hidden = dict.fromkeys(("ROCM_PATH", "ROCM_HOME", "LD_LIBRARY_PATH"))
    assert run(tmp_path, "torch", "numpy torch", PATH=path, **hidden) == ""


@pytest.mark.numba_hip
def test_a_rocm_that_the_bindings_do_not_fit_gets_advice_that_works(tmp_path):
    """The tests' ROCm is too old for the bindings, once its adapter is taken away."""
    if not Path(os.environ.get("ROCM_PATH", ""), "lib/libamd_comgr.so.2").exists():
        pytest.skip("this ROCm fits")
    paths = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != str(ADAPTER)]
    plain = {"PYTHONPATH": os.pathsep.join(paths)}
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    said = run(first, "torch", "torch", **plain).rpartition("TileError: ")[2]
    assert 'pip install "rocm-bindings-hip==' in said and "CKTILE_TOOLCHAIN=llvmlite" in said
    assert run(second, "torch", "torch", CKTILE_TOOLCHAIN="llvmlite", **plain) == ""


@pytest.mark.parametrize(
    ("installed", "bindings", "expected"),
    [
        ("7.2.3-90\n", "10.0.0.0.1.2", 'pip install "rocm-bindings-hip==7.2.3.*" "rocm-bindings-c'),
        ("10.1.0\n", "10.0.0.0.1.2", "ROCm is 10.1.0, but its Python bindings are for 10.0.0. Ins"),
        ("6.4.1-83\n", "10.0.0.0.1.2", "takes none before 7.2.3. Install ROCm 10.0.0"),
        ("10.0.0\n", "10.0.0.0.1.2", "Repair ROCm"),
        (None, "10.0.0.0.1.2", "for ROCm 10.0.0. If yours is another release X.Y.Z (at least 7.2"),
        ("7.1.0\n", None, "bindings are missing"),
    ],
)
def test_the_advice_follows_the_releases(tmp_path, monkeypatch, installed, bindings, expected):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rocm_sdk", None)
    monkeypatch.setattr(rocm, "installed_version", {"rocm-bindings-hip": bindings}.get)
    if installed:
        (tmp_path / ".info").mkdir()
        (tmp_path / ".info/version").write_text(installed)
    assert expected in rocm.advice()


def test_importing_and_simulating_load_no_torch():
    script = f"""
import sys
from tests.support.kernels import ck, random, scale
A = random(8, 16)
ck.current_target()
with ck.simulate("gfx942"):
    {STEPS["numpy"]}
{STEPS["no_torch"]}
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
