import json
from pathlib import Path

import pytest

import cktile_jit as ck
from tests.support.kernels import random, scale

X = random(8, 16)


@pytest.fixture
def saved(tmp_path):
    """For NVIDIA, whose code needs no linker."""
    return scale.compile(X, X, 0.5, target="sm_90").save(tmp_path / "new" / "scale.v1")


def test_the_description_says_how_to_launch(saved):
    description = json.loads(saved.read_text())
    x, out, factor = description["arguments"]
    assert (description["version"], description["block_size"]) == (1, 256)
    assert saved.with_name(description["code_object"]["file"]).name == "scale.v1.ptx"
    assert (x["written"], out["written"], x["assumes"]["alignment"]) == (False, True, 16)
    assert factor["kernargs"] == [{"offset": 48, "role": "value", "axis": 0, "dtype": "float64"}]


def test_a_loaded_kernel_packs_and_refuses_as_the_original(saved):
    loaded = ck.load_kernel(saved)
    original = scale.compile(X, X, 0.5, target="sm_90")
    assert loaded.program.kernargs(X, X, 2.0) == original.kernargs(X, X, 2.0)
    with ck.simulate("sm_90"):
        with pytest.raises(ck.TileError, match="`out` must be contiguous along axis 1"):
            loaded[2](X, X.T, 2.0)
        with pytest.raises(ck.TileError, match=r"arguments \(x, out, factor\), not 2"):
            loaded[2](X, X)
        with pytest.raises(ck.TileError, match="needs a sm_90 GPU and cannot be simulated"):
            loaded[2](X, X, 2.0)


@pytest.mark.parametrize(
    "suffix, old, new, message",
    [
        (".json", '"version": 1', '"version": 2', "is version 2.*reads version 1"),
        (".json", '"arguments"', '"parameters"', "does not describe a kernel"),
        (".json", "{", "", "does not describe a kernel"),
        (".json", '"offset": 48', '"offset": 44', "one has changed"),
        (".json", "scale.v1.ptx", "gone.ptx", "cannot load a kernel.*gone.ptx"),
        (".ptx", "ret;", "", "one has changed"),
    ],
)
def test_damaged_files_are_refused(saved, suffix, old, new, message):
    path = saved.with_suffix(suffix)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ck.TileError, match=message):
        ck.load_kernel(saved)


def test_what_the_first_release_saved_still_opens():
    saved = Path(__file__).with_name("saved_v1")
    program = ck.load_kernel(saved / "scale.json").program
    assert program.code_object == (saved / "scale.hsaco").read_bytes()
    assert program.kernargs(X, X, 2.0) == scale.compile(X, X, 0.5, target="gfx942").kernargs(
        X, X, 2.0
    )
