import json
import sys
from importlib import import_module
from pkgutil import iter_modules
from types import SimpleNamespace

import numpy as np
import pytest

import benchmarks
import benchmarks.__main__ as harness
from benchmarks import Figure, Skipped, missing


@pytest.fixture
def run_in_this_process(monkeypatch):
    def run(command, **_):
        try:
            return SimpleNamespace(returncode=harness.main(command[3:]))
        except AssertionError:
            return SimpleNamespace(returncode=1)

    monkeypatch.setattr(harness, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(harness, "missing", lambda need: f"{need} is not wanted")


def test_results_survive_a_later_failure(run_in_this_process, monkeypatch, tmp_path, capsys):
    def run():
        yield Figure("speed", "GB/s", {"cktile_jit": np.float32(1234.5), "peer": 0.25}, "higher")
        yield Skipped("more", missing("numpy", "no_such_peer"))
        raise AssertionError("a wrong result")

    monkeypatch.setitem(sys.modules, "benchmarks.compile", SimpleNamespace(run=run))
    assert harness.main(["compile", "--out", str(tmp_path)]) == 1
    found = json.loads((tmp_path / "results.json").read_text())["benchmarks"]["compile"]
    assert found["figures"][0]["values"] == {"cktile_jit": 1234.5, "peer": 0.25}
    assert found["skipped"] == [{"title": "more", "reason": "no_such_peer is not installed"}]
    assert found["failed"]
    assert "speed (GB/s, higher is better)\n  cktile_jit      1,234\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", [each.name for each in iter_modules(benchmarks.__path__)])
def test_each_module_imports(name):
    import_module(f"benchmarks.{name}")


def test_an_unknown_name_lists_the_known(capsys):
    with pytest.raises(SystemExit):
        harness.main(["peers"])
    assert "no benchmark 'peers'; there are" in capsys.readouterr().err
