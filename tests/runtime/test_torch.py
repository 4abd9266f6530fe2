import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime import describe, device_for, zeros_like
from tests.support.kernels import add, random, scale, window

torch = pytest.importorskip("torch")


@pytest.fixture
def x(one_target):
    place = "cuda" if device_for() and torch.cuda.is_available() else "cpu"
    return torch.from_numpy(random(8, 16)).to(place)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "bool"])
def test_dtypes_that_numpy_lacks(x, dtype):
    tensor = x.to(getattr(torch, dtype)).T
    assert describe(tensor)[:4] == (
        tensor.data_ptr(),
        (16, 8),
        (tensor.itemsize, 16 * tensor.itemsize),
        dtype,
    )


def test_tensors_are_written_in_place_even_if_they_require_grad(x):
    a = torch.nn.Parameter(x.bfloat16())
    out = zeros_like(a, (16, 8)).T
    for _ in range(3):
        add[2](a, out, out)
    assert torch.equal(out, 3 * a)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda x: x.to("meta"), "is on 'meta'"),
        (lambda x: x.to_sparse(), "no dense memory.*to_dense"),
        (lambda x: torch.complex(x, x), "'complex64' is not a supported dtype"),
        (lambda x: torch.complex(x, x).conj().imag, "resolve_neg"),
    ],
)
def test_tensors_that_memory_does_not_describe_are_refused(x, make, message):
    with pytest.raises(ck.TileError, match=f"argument `x` of scale.*{message}"):
        scale[2](make(x), x)


@pytest.mark.parametrize("start, kept_bytes", [(0, 0), (512, 0), (0, 64), (512, 4092)])
def test_a_tensor_whose_storage_was_freed_is_refused(one_target, start, kept_bytes):
    tensor = torch.ones(1024)[start:]
    tensor.untyped_storage().resize_(kept_bytes)
    with pytest.raises(ck.TileError, match="freed"):
        ck.ops.softmax(tensor)


def test_backward_refuses_a_saved_tensor_that_a_kernel_has_written(x):
    result = x.clone().requires_grad_().exp()
    scale[2](result, torch.empty_like(x))
    result.sum().backward(retain_graph=True)
    scale[2](x, result)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_custom_op_compiles_into_one_graph(x):
    operator = ck.register_torch_op(
        "cktile_tests::scale",
        scale,
        grid=lambda x, out, factor: ck.ceil_div(len(x), 4),
        writes="out",
        scalars={"factor": float},
        constants={"then": lambda tile: tile + 1},
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x):
        out = torch.empty_like(x)
        operator(x - 1, out, 3.0)
        return out * 2

    assert torch.equal(model(x), ((x - 1) * 3 + 1) * 2)
    assert torch.equal(model(x[:5]), ((x[:5] - 1) * 3 + 1) * 2)


@ck.tile_kernel
def power(x, out, factor, *, exponent=2):
    ck.store_tile(window(out), ck.load_tile(window(x)) ** exponent * factor)


def register_power(name, **options):
    return ck.register_torch_op(
        f"cktile_tests::{name}",
        power,
        grid=lambda x, out, factor, exponent: ck.ceil_div(len(x), 4),
        writes="out",
        scalars={"factor": float},
        jit_time={"exponent": int},
        **options,
    )


def new_like(x, factor, exponent):
    return torch.empty_like(x)


def test_a_custom_op_takes_jit_time_values_for_each_call(x):
    operator = register_power("power_in_place")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x):
        squares, cubes = torch.empty_like(x), torch.empty_like(x)
        operator(x, squares, 1.0)
        operator(x, cubes, 2.0, exponent=3)
        return squares + cubes

    torch.testing.assert_close(model(x), x**2 + 2 * x**3)


def test_a_custom_op_with_a_backward(x):
    def backward(grad, x, out, factor, exponent):
        return grad * operator(x, factor * exponent, exponent=exponent - 1)

    operator = register_power("power", allocate=new_like, backward=backward)
    model = torch.compile(
        lambda x: operator(x, 2.0, exponent=3), fullgraph=True, backend="aot_eager"
    )
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(gradient, 6 * x**2)
    torch.library.opcheck(operator, (x, 0.5))


def test_a_custom_op_does_not_drop_a_tangent(x):
    operator = register_power("no_tangent", allocate=new_like)
    with pytest.raises(ck.TileError, match="not in forward mode"):
        torch.func.jvp(lambda x: operator(x, 1.0), (x,), (x,))


def test_a_custom_op_without_a_backward(x):
    result = register_power("forward_only", allocate=new_like)(x.requires_grad_(), 1.0)
    with pytest.raises(ck.TileError, match="forward_only has no gradient"):
        result.sum().backward()
    with pytest.raises(ck.TileError, match="pass `allocate`"):
        register_power("in_place", backward=new_like)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_plain_launch_breaks_the_graph_and_runs(x, tuned):
    kernel = ck.autotune([{"exponent": 3}])(power) if tuned else power
    named, two = {} if tuned else {"exponent": 3}, np.float32(2)

    @torch.compile(backend="aot_eager")
    def model(x):
        out = torch.empty_like(x)
        kernel[ck.ceil_div(len(x), 4)](x - 1, out, two, **named)
        kernel.launch(lambda args: 2, out, out, 1, **named)
        return out + 1

    for rows in (8, 5):
        torch.testing.assert_close(model(x[:rows]), (2 * (x[:rows] - 1) ** 3) ** 3 + 1)


def test_a_custom_op_must_declare_what_the_kernel_writes(x):
    def register(name, writes):
        return ck.register_torch_op(f"cktile_tests::{name}", add, grid=lambda *_: 2, writes=writes)

    with pytest.raises(ck.TileError, match=r"writes=\['c'\] must name.*add\(a, b, out\)"):
        register("unknown", "c")
    with pytest.raises(ck.TileError, match="writes to `out`"):
        register("wrong", "a")(x, x, x.clone())


def test_the_sharded_gemm_runs_on_two_processes():
    example = Path(__file__).parents[2] / "examples" / "sharded_gemm.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", example, "--simulate=gfx942"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "2 shards agree with torch" in done.stdout
