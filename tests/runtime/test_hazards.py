import json

import numpy as np
import pytest
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

import cktile_jit as ck
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.backends.llvmlite_toolchain import LlvmliteToolchain
from cktile_jit.cli import main
from cktile_jit.module import NOTE, Note
from cktile_jit.runtime.hazards import SWITCH
from tests.support.kernels import window

pytestmark = pytest.mark.hazardous
X = np.zeros((4, 256), np.int32)


@intrinsic
def bare_barrier(_):
    def codegen(context, builder, signature, args):
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(builder.module.declare_intrinsic("llvm.amdgcn.s.barrier", fnty=kind), [])

    return types.none(), codegen


def relay(x, *, careful=False):
    lds = ck.make_lds_view(X.shape, x.dtype)
    ck.store_tile(lds, ck.load_tile(window(x)) + 1)
    if careful:
        ck.block_sync_lds()
    else:
        bare_barrier()
    ck.store_scalar(x, (0, ck.thread_id()), ck.load_scalar(lds, (3, ck.thread_id())))


def compiled(target="gfx942"):
    with pytest.warns(ck.TileWarning, match="may give wrong results"):
        return ck.tile_kernel(relay).compile(X, target=target)


def test_a_hazard_stops_the_save_and_names_everything(tmp_path):
    kernel = compiled()
    with pytest.raises(ck.TileError) as raised:
        kernel.save(tmp_path / "relay")
    for part in ("barrier-wait", "`s_barrier`", "bare_barrier()", "please report", SWITCH):
        assert part in str(raised.value)
    assert not list(tmp_path.iterdir())
    assert "s_barrier" in kernel.asm


def test_the_report_shows_it():
    report = compiled().report()
    (hazard,) = report.as_dict()["hazards"]
    assert hazard["rule"] == "barrier-wait" and hazard["where"][0]["file"] == __file__
    assert "barrier-wait" in str(report) and "no hazard" not in str(report)


def test_code_from_the_cache_does_not_escape(monkeypatch):
    toolchain = find_toolchain(compiled().target)
    monkeypatch.setattr(toolchain, "assembly", pytest.fail)
    assert compiled().refusal()


@pytest.mark.parametrize(
    "allowed, refused",
    [("load-wait", True), ("1", True), ("load-wait, barrier-wait", False), ("all", False)],
)
def test_the_switch_names_rules(monkeypatch, allowed, refused):
    kernel = compiled()
    monkeypatch.setenv(SWITCH, allowed)
    assert bool(kernel.refusal()) == refused and kernel.hazards


@pytest.mark.numba_hip
@pytest.mark.filterwarnings("ignore:.*may give wrong results")
def test_a_hazard_stops_the_launch_until_it_is_allowed(stand_in, monkeypatch):
    kernel, x = ck.tile_kernel(relay), X.copy()
    for _ in range(2):
        with pytest.raises(ck.TileError, match="barrier-wait"):
            kernel[1](x)
    assert not x.any()
    monkeypatch.setenv(SWITCH, "barrier-wait")
    kernel[1](x)
    assert x[0].all()


@pytest.mark.filterwarnings("ignore:.*timed nothing")
def test_the_tuner_drops_it():
    kernel = ck.autotune([{"careful": False}, {"careful": True}])(ck.tile_kernel(relay))
    with ck.simulate("gfx942"):
        tuning = kernel.tune(1, X.copy())
    assert tuning.best == {"careful": True}
    assert "barrier-wait" in str(tuning)


def test_cktile_run_fails_on_it(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("CKTILE_TARGET", "")
    monkeypatch.setattr("sys.argv", [])
    script, findings = tmp_path / "script.py", tmp_path / "findings.json"
    script.write_text(
        f"import runpy\nglobals().update(runpy.run_path({__file__!r}))\n"
        "with ck.simulate('gfx942', checks=False):\n    ck.tile_kernel(relay)[1](X)"
    )
    assert main(["run", "--json-file", str(findings), str(script)]) == 1
    assert "barrier-wait" in json.loads(findings.read_text())["error"]["message"]
    assert main(["run", "--no-report", str(script)]) == 1
    assert "barrier-wait" in capfd.readouterr().out


def test_llvmlite_makes_no_code_object_that_lacks_the_assemblys_padding():
    with pytest.raises(ck.TileError, match=r"left wait states out.*install numba-hip"):
        LlvmliteToolchain().code_object("", NOTE + Note.PADDING, ck.get_target("gfx942"))
