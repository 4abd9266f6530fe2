"""The tutorial's scripts check their own results. Here, that each also shows what it promises."""

import os
import re

import pytest

from tests.examples.scripts import EXAMPLES, run_file

TUTORIAL = EXAMPLES / "tutorial"
SHOWN = {
    "01_add": r"buffer_load_dwordx4",
    "02_reduction": r"8x256 reduce with 0 bytes.*1x2048 reduce with [1-9]",
    "03_transpose": r"`pad=1` removes.*with pad=1: 0",
    "04_mma": r"v_mfma.*v_wmma.*C \(m, n\)",
    "05_gemm": r"^race with a load straight to LDS.*05_gemm\.py.*matches NumPy",
    "06_attention": r"with 0 bytes of LDS",
    "07_autotune": r"dropped  tile=\(16, 16\), waves=\(2, 2\).*matches NumPy",
    "09_ping_pong": r"plain, .* [56]\d% busy.*prefetched, .* [67]\d% busy.*ping_pong, .* 9\d% busy",
}
WITH_OWN_TARGETS = "03_transpose", "04_mma", "09_ping_pong"


@pytest.mark.filterwarnings("ignore:.*autotuner timed nothing")
@pytest.mark.parametrize("name", [name for name in SHOWN if name not in WITH_OWN_TARGETS])
def test_lesson(name, any_wave, capsys):
    run_file(TUTORIAL / f"{name}.py")
    assert re.search(SHOWN[name], capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("name", WITH_OWN_TARGETS)
def test_lesson_that_names_its_targets(name, one_target, capsys):
    test_lesson(name, one_target, capsys)


@pytest.mark.filterwarnings("ignore:no GPU found")
def test_torch_lesson(capsys):
    pytest.importorskip("torch")
    run_file(TUTORIAL / "08_torch.py")
    assert "matches torch" in capsys.readouterr().out


def test_stencil_lesson(capsys):
    run_file(TUTORIAL / "10_stencil.py")
    text = capsys.readouterr().out
    slow, fast = (int(n.replace(",", "")) for n in re.findall(r"MI300X: ([\d,]+) cycles", text))
    assert "use 3% of the cache lines" in text and slow > 20 * fast


def test_no_lesson_is_left_out():
    assert {path.stem for path in TUTORIAL.glob("*.py")} == {*SHOWN, "08_torch", "10_stencil"}


def test_notebook(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent), prepend=os.pathsep)
    notebook = nbformat.read(TUTORIAL / "pictures.ipynb", as_version=4)
    nbclient.NotebookClient(notebook).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/svg+xml" in output.get("data", ()) for output in outputs) == 5
    # The profile quotes the kernel's lines, which only IPython has kept.
    assert "ck.store_tile(lds," in "".join(output.get("text", "") for output in outputs)
