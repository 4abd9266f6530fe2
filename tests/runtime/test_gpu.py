"""What only a real card can show: torch's and CuPy's memory and streams, and faults."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime import device_for, stream_for, zeros_like
from tests.support.kernels import add, random, scale

pytestmark = pytest.mark.gpu
A = random(8, 16)
#: Long enough that a launch on the wrong stream would overtake what it should wait for.
BUSY_CYCLES = 50_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OnlyInterface:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack, OnlyInterface])
def test_cupy_views_beside_numpy_arrays(cupy, wrap):
    x = cupy.asarray(A)
    for _ in range(3):
        out = zeros_like(x, (16, 8)).T
        add[2](wrap(x[::-1]), A, wrap(out))
        add[2](wrap(x), wrap(out), wrap(out))
        assert np.array_equal(out.get(), A[::-1] + 2 * A)


@pytest.mark.parametrize("explicit", [False, True])
def test_torch_side_stream(torch, explicit):
    x, out, side = torch.tensor(A).cuda(), torch.tensor(A).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for value in range(4):
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
            x.fill_(value)
            if not explicit:
                assert stream_for(x) == side.cuda_stream
                scale[2](x, out)
        if explicit:
            scale[2, None, side](x, out)
        side.synchronize()
        assert (out == 2 * value).all()


def test_cupy_side_stream_joined_with_torchs(torch, cupy):
    tensor, x, side = torch.tensor(A).cuda(), cupy.asarray(A), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    for value in range(4):
        with side:
            torch.cuda._sleep(BUSY_CYCLES)
            tensor.fill_(value)
            add[2](x, tensor, x)
            scale[2](x, x, 1)
            assert stream_for(x) == side.ptr
    side.synchronize()
    assert np.array_equal(x.get(), A + sum(range(4)))


def test_threads_and_saved_kernels(torch, tmp_path):
    x = torch.tensor(A).cuda()
    compiled = scale.compile(x, x)
    assert compiled.vgprs > 0 and compiled.spills == 0
    loaded = ck.load_kernel(compiled.save(tmp_path / "scale"))

    def work(factor):
        for _ in range(200):
            loaded[2](x, outs[factor - 1], factor)

    outs = [torch.zeros_like(x) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 9)))
    assert all(torch.equal(out, x * factor) for factor, out in enumerate(outs, 1))


def test_events_time_the_device(torch):
    device = device_for()
    with device.event() as start, device.event() as stop:
        start.record(0)
        torch.cuda._sleep(BUSY_CYCLES)
        stop.record(0)
        assert stop.seconds_since(start) > 0


@pytest.mark.parametrize("stride", [2**31, 2**32 + 64])
def test_offsets_past_32_bits(torch, stride):
    """A host array this sparse would be packed on its way to the card."""
    x = torch.zeros(stride // 4 + 16, device="cuda").as_strided((2, 16), (stride // 4, 1))
    x.copy_(torch.tensor(A[:2]))
    scale[1](x, x)
    assert np.array_equal(x.cpu(), 2 * A[:2])


def test_a_launch_waits_if_an_arrays_stream_is_unknown(torch):
    x = torch.tensor(A).cuda()
    scale[2](OnlyDLPack(x), x)
    torch.cuda._sleep(BUSY_CYCLES)
    scale[2](OnlyDLPack(x), x)
    assert torch.cuda.default_stream().query()


def test_refused_code_comes_with_the_assemblers_reason():
    if device_for().driver.name != "CUDA":
        pytest.skip("HIP is given machine code")
    with pytest.raises(ck.TileError, match="near 'nonsense'"):
        device_for().load(b".version 8.0 .target sm_80 .address_size 64 nonsense", "kernel", 32, 0)


FAULTY = """
import time, cupy
from cktile_jit.runtime import device_for
from tests.support.kernels import add, scale
x = cupy.ones((4, 4), "f4")
far, device = cupy.lib.stride_tricks.as_strided(x, (4, 4), (2**40, 4)), device_for(x)
add[1](x, x, x)
scale[1](far, far)
"""


@pytest.mark.parametrize(
    ("blocking", "then"),
    [
        ("0", "device.synchronize()"),
        ("0", "time.sleep(2); add[1](x, x, x)"),
        ("1", "add[1](x, x, x)"),
    ],
)
def test_a_fault_names_the_kernel(cupy, monkeypatch, blocking, then):
    if device_for().driver.name != "CUDA":
        pytest.skip("ROCm ends the process on a fault")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", blocking)
    command, root = [sys.executable, "-c", FAULTY + then], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "ILLEGAL_ADDRESS" in done.stderr and "launched: scale" in done.stderr, done.stderr
