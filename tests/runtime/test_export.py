import json
import shutil
from concurrent.futures import ThreadPoolExecutor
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
        (".json", '"arguments"', '"parameters"', "one has changed"),
        (".json", '"format"', '"form"', "does not describe a kernel"),
        (".json", "{", "", "does not describe a kernel"),
        (".json", '"offset": 48', '"offset": 44', "one has changed"),
        (".json", "scale.v1.ptx", "gone.ptx", "cannot load a kernel.*gone.ptx"),
        (".json", '"block_size": 256', '"block_size": 128', "one has changed"),
        (".json", '"lds_bytes": 0', '"lds_bytes": 4', "one has changed"),
        (".json", '"written": true', '"written": false', "one has changed"),
        (".json", '"alignment": 16', '"alignment": 4', "one has changed"),
        (".json", '"target": "sm_90"', '"target": "sm_80"', "one has changed"),
        (".json", '\n  "sha256"', '\n  "sha255"', "one has changed"),
        (".ptx", "ret;", "", "one has changed"),
    ],
)
def test_damaged_files_are_refused(saved, suffix, old, new, message):
    path = saved.with_suffix(suffix)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ck.TileError, match=message):
        ck.load_kernel(saved)


def test_saving_mends_a_torn_description(saved):
    saved.write_text(saved.read_text()[:100])
    scale.compile(X, X, 0.5, target="sm_90").save(saved)
    assert ck.load_kernel(saved).program.block_size == 256


@pytest.mark.parametrize(
    "name, contents",
    [("k.json", '{"mine": 1}'), ("k.json", "[1]"), ("k.json", "notes"), ("k.ptx", "// by hand")],
)
def test_saving_spares_other_files(tmp_path, name, contents):
    (tmp_path / name).write_text(contents)
    with pytest.raises(ck.TileError, match=f"{name} exists, and is no part of a saved kernel"):
        scale.compile(X, X, 0.5, target="sm_90").save(tmp_path / "k")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: contents}


def test_a_save_that_fails_leaves_the_earlier_kernel(saved, monkeypatch):
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    other, write = scale.compile(X, X, 1, target="sm_90"), Path.write_bytes

    def fill_the_disk(path, data):
        write(path, data[:10])
        if data.startswith(b"{"):
            raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(ck.TileError, match="No space"):
        other.save(saved)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


def test_writers_and_readers_at_once_see_whole_kernels(tmp_path):
    kernels = [scale.compile(X, X, factor, target="sm_90") for factor in (0.5, 1)]

    def save_and_load(number):
        return ck.load_kernel(kernels[number % 2].save(tmp_path / "k")).program.code_object

    with ThreadPoolExecutor(4) as pool:
        loaded = set(pool.map(save_and_load, range(200)))
    assert loaded <= {kernel.code_object for kernel in kernels}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["k.json", "k.ptx"]


@pytest.mark.parametrize(
    "old, new",
    [
        ('"block_size": 256', '"block_size": 128'),
        ('"block_size": 256', '"block_size": "256"'),
        ('"name": "scale"', '"name": "scal"'),
        ("gfx942", "gfx950"),
        ("gfx942", "gfx9"),
        ('"lds_bytes": 0', '"lds_bytes": -1'),
        ('"alignment": 16', '"alignment": 0'),
        ('"ndim": 2', '"ndim": 2000000000'),
    ],
)
def test_a_damaged_description_without_a_digest_is_refused(tmp_path, old, new):
    shutil.copytree(Path(__file__).with_name("saved_v1"), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "scale.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ck.TileError, match=r"scale\.json .* again"):
        ck.load_kernel(path)


def test_what_the_first_release_saved_still_opens():
    saved = Path(__file__).with_name("saved_v1")
    program = ck.load_kernel(saved / "scale.json").program
    assert program.code_object == (saved / "scale.hsaco").read_bytes()
    assert program.kernargs(X, X, 2.0) == scale.compile(X, X, 0.5, target="gfx942").kernargs(
        X, X, 2.0
    )
