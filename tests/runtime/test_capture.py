"""Launches in graphs: on a card with torch and CuPy, and on the stand-in with their mocks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.tuning import bench, trying
from tests.support import kernels
from tests.support.kernels import random
from tests.support.wheels import ON_CARD, ON_STAND_IN
from tests.tuning.kernels import grid, tuned

A, B = random(8, 16), random(8, 16, seed=1)
VECTOR = random(1024)
CONFIGS = {"vector": [2, 4]}
MODES = ("global", "thread_local", "relaxed")
only_on_card = pytest.mark.parametrize("place", [ON_CARD], indirect=True)


@pytest.fixture(autouse=True)
def _brief_tuning(monkeypatch, tmp_path):
    monkeypatch.setenv("CKTILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(bench, "FLUSH_BYTES", 4096)
    monkeypatch.setattr(trying, "SECONDS", 0)


@pytest.fixture
def scale():
    """Neither compiled nor loaded yet."""
    return ck.tile_kernel(kernels.scale.__wrapped__)


def holds(tensor, expected):
    return np.allclose(tensor.cpu().numpy(), expected, rtol=1e-4)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("mode", MODES)
def test_first_and_planned_launches_are_captured_and_not_run(torch, scale, mode):
    x, graph = torch.tensor(A).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        scale[2](x, x, 3)
        scale[2](x, x, 5)
    assert holds(x, A)
    graph.replay()
    graph.replay()
    assert holds(x, 15**2 * A)


def test_results_and_workspaces_that_the_graph_allocates(torch):
    a, b = random(16, 512) / 16, random(512, 16, seed=1) / 16
    q, k = random(1, 1, 1, 16) / 8, random(1, 1, 1024, 16) / 8
    graph, tensors = torch.cuda.CUDAGraph(), [torch.tensor(x).cuda() for x in (a, b, q, k, k)]
    with torch.cuda.graph(graph):
        weights = ck.ops.softmax(ck.ops.matmul(*tensors[:2], split_k=2))
        attended = ck.ops.attention(*tensors[2:])
    for _ in range(2):
        graph.replay()
        assert holds(weights, softmax(a @ b))
        assert holds(attended, softmax(q @ k.mT / 4) @ k)
    assert holds(ck.ops.transpose(weights), softmax(a @ b).T)


@only_on_card
def test_split_rows_repeat_in_graphs_that_share_a_pool_and_on_other_streams(torch):
    torch.manual_seed(0)
    inputs, pool = torch.randn(3, 5, 100_003, device="cuda"), torch.cuda.graph_pool_handle()
    expected = [ck.ops.layernorm(x, None, None) for x in inputs]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in inputs], torch.empty_like(inputs)
    for graph, x, out in zip(graphs, inputs, outs, strict=True):
        with torch.cuda.graph(graph, pool=pool):
            out.copy_(ck.ops.layernorm(x, None, None))
    streams = [torch.cuda.Stream() for _ in inputs]
    for _ in range(10):
        outs.zero_()
        beside = []
        for graph, stream, x in zip(graphs, streams, inputs, strict=True):
            graph.replay()
            with torch.cuda.stream(stream):
                beside.append(ck.ops.layernorm(x, None, None))
        torch.cuda.synchronize()
        assert all(map(torch.equal, [*outs, *beside], expected * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_with_torchs_other_allocators(setting):
    """The setting is read once in a process. There, the capture also holds our first call."""
    pytest.importorskip("torch")
    script = """
import torch, cktile_jit as ck
a, graph = torch.rand(256, 256, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    first, out = (ck.ops.softmax(ck.ops.matmul(a, a, split_k=2) / 256) for _ in range(2))
for _ in range(2):
    a.uniform_()
    graph.replay()
    torch.testing.assert_close(out, torch.softmax(a @ a / 256, -1))
    torch.testing.assert_close(first, out)
    torch.testing.assert_close(ck.ops.transpose(out), out.T)
"""
    settings = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"), setting)
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], cwd=root, env=os.environ | settings, check=True)


@pytest.mark.parametrize("mode", MODES)
def test_tuning_comes_first_and_its_refusal_spares_the_capture(torch, scale, mode):
    x, total, marker = (torch.tensor(array).cuda() for array in (VECTOR, VECTOR, A))
    kernel, refused, graph = tuned(CONFIGS), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(refused, capture_error_mode=mode):
        with pytest.raises(ck.TileError, match=r"captured, but accumulate is not tuned.*`tune`"):
            kernel[grid](x, total)
        scale[2](marker, marker)
    refused.replay()
    assert holds(marker, 2 * A) and holds(total, VECTOR)

    kernel.tune(grid, x, total)
    with torch.cuda.graph(graph, capture_error_mode=mode):
        kernel[grid](x, total)
        tuned(CONFIGS)[grid](x, total)  # It finds the choice on disk.
    graph.replay()
    assert holds(total, 3 * VECTOR)


def only_dlpack(x):
    return SimpleNamespace(__dlpack__=lambda **_: pytest.fail("the export may wait"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: k[2](A, x), "`x` of scale is on the host.*move the array"),
        (lambda k, x: k[2](A, A.copy()), "`x` of scale is on the host"),
        (lambda k, x: ck.ops.rmsnorm(x, A[0]), "`weight` of rmsnorm_kernel is on the host"),
        (lambda k, x: k[2](only_dlpack(x), x), "DLPack must wait.*from_dlpack"),
        (lambda k, x: ck.do_bench(lambda: k[2](x, x)), "do_bench must wait"),
        (lambda k, x: tuned(CONFIGS)[grid](VECTOR, VECTOR.copy()), "not tuned"),
    ],
    ids=["mixed", "host", "op", "dlpack", "do_bench", "tuning"],
)
def test_what_must_wait_is_refused_and_spares_the_capture(torch, scale, call, message):
    x, graph = torch.tensor(A).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ck.TileError, match=f"a graph is being captured, but .*{message}"):
            call(scale, x)
        scale[2](x, x)
    graph.replay()
    assert holds(x, 2 * A)


def test_the_captured_stream_wins_over_another_arrays(torch, cupy):
    x, out, graph = cupy.asarray(B), torch.tensor(A).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.add[2](x, out, out)
    graph.replay()
    graph.replay()
    assert holds(out, A + 2 * B)


def test_cupys_graph_keeps_its_workspace(cupy, scale):
    a, b = random(16, 512), random(512, 16, seed=1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.asarray(a), cupy.asarray(b)
        stream.begin_capture()
        product = ck.ops.matmul(x, y, split_k=2)
        with pytest.raises(ck.TileError, match="is on the host"):
            scale[2](A, A.copy())
        graph = stream.end_capture()
        # They would take the workspace's place in the pool.
        bystanders = [cupy.asarray(np.ones((2, 16, 16), np.float32)) for _ in range(4)]
        graph.launch()
        assert np.array_equal(product.get(), a @ b)
        assert all((bystander.get() == 1).all() for bystander in bystanders)


@pytest.mark.parametrize("place", [ON_STAND_IN], indirect=True)
def test_numba_hip_arrays_are_captured_but_not_allocated(torch):
    from numba import hip

    x, graph = hip.to_device(A), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bound = x.bind(hip.external_stream(torch.cuda.current_stream().cuda_stream))
        with pytest.raises(ck.TileError, match=r"numba-hip would allocate.*`out=`"):
            ck.ops.softmax(bound)
        ck.ops.softmax(bound, out=bound)
    graph.replay()
    assert np.allclose(x.copy_to_host(), softmax(A))


@only_on_card
def test_side_streams_that_fork_from_the_capture(torch, cupy, scale):
    x, y, graph = torch.tensor(A).cuda(), cupy.asarray(B), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        scale[2, None, side](y, y, 3)
        with cupy.cuda.ExternalStream(side.cuda_stream):
            kernels.add[2](x, y, x)  # It joins the two.
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    graph.replay()
    assert holds(x, A + 12 * B)


@only_on_card
def test_tuning_spares_another_threads_capture(torch, scale):
    def tune():
        with torch.cuda.stream(side):
            return tuned(CONFIGS).tune(grid, total, total)

    x, total, graph = torch.tensor(A).cuda(), torch.tensor(VECTOR).cuda(), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(tune).result().timed
        scale[2](x, x)
    graph.replay()
    assert holds(x, 2 * A)


@only_on_card
def test_a_tuned_operator_in_torch_compiles_graphs(torch):
    operator = ck.register_torch_op(
        "captured::accumulate",
        tuned(CONFIGS),
        grid=lambda *_: grid,
        writes="total",
        scalars={"times": int},
    )

    @torch.compile(backend="cudagraphs", fullgraph=True)
    def model(x):
        total = x * 2
        operator(x, total, 3)
        return total

    for step in range(4):
        assert holds(model(torch.tensor(VECTOR + step).cuda()), 5 * (VECTOR + step))
