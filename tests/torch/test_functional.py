"""The drop-ins against `torch.nn.functional`."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cktile_jit as ck
import cktile_jit.torch as ours
from cktile_jit.torch import loss, norms, products
from cktile_jit.torch.kernels.sums import sum_rows
from tests.support.gradients import assert_same, compiled, randn

LABELS = torch.tensor([3, 0, -100, 39, 7, 3, 3, 20])


def both(call):
    return partial(call, ours), partial(call, F)


def model(m, x, weight, bias, gain):
    x = m.layer_norm(m.rms_norm(x, (40,), gain, 1e-5), (40,), gain, bias)
    return m.cross_entropy(m.linear(x, weight, bias), LABELS[: len(x)])


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "cross_entropy"])
def test_signatures_are_torchs(name):
    mine, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (ours, F))
    assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("name", ["linear", "rms_norm", "layer_norm", "cross_entropy"])
def test_torchs_own_samples(one_target, name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == f"nn.functional.{name}")
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
        values = [sample.input, *sample.args, *sample.kwargs.values()]
        leaves = [x for x in values if getattr(x, "requires_grad", False)]

        def call(m, *new, sample=sample, leaves=leaves):
            def swap(x):
                found = next((n for n, leaf in zip(new, leaves, strict=True) if leaf is x), x)
                is_float = torch.is_tensor(found) and found.is_floating_point()
                return found.to(new[0].dtype) if is_float else found

            named = {key: swap(x) for key, x in sample.kwargs.items()}
            return getattr(m, name)(*map(swap, (sample.input, *sample.args)), **named)

        assert_same(*both(call), leaves, tolerance=1e-4)


def test_every_kind_of_gpu_trains(any_kind):
    assert_same(*both(model), randn((8, 40), (40, 40), 40, 40, dtype=torch.bfloat16), 5e-2)


def test_a_compiled_model_trains_at_any_size(one_target):
    graph = compiled(partial(model, ours), dynamic=True)
    for rows, stance in (7, "default"), (5, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same(graph, partial(model, F), randn((rows, 40), (40, 40), 40, 40))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(one_target, mode):
    inputs = [x.requires_grad_() for x in randn((8, 40), (40, 40), 40, 40)]
    with mode():
        result = model(ours, *inputs)
    assert not result.requires_grad
    torch.testing.assert_close(result, model(F, *inputs))


def test_autocast_gives_torchs_types(one_target):
    def steps(m, x, weight, gain):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.linear(x, weight, gain)
            normed = m.layer_norm(y, (40,), gain, gain)
            return y, normed, m.cross_entropy(normed, LABELS)

    inputs = randn((8, 40), (40, 40), 40)
    for function in (steps, compiled(steps)):
        torch.testing.assert_close(function(ours, *inputs), steps(F, *inputs), atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    "shape, dtype",
    [((2, 8203), torch.float16), ((515, 2049), torch.float32), ((3, 40), torch.float64)],
    ids=["several chunks", "several rows a block", "float64"],
)
def test_norms_of_other_sizes(one_target, shape, dtype):
    inputs, last = randn(shape, shape[1], shape[1], dtype=dtype), shape[1:]
    assert_same(*both(lambda m, x, *vectors: m.layer_norm(x, last, *vectors)), inputs)


@pytest.mark.parametrize("size, mean", [(1, 1e4), (1e30, 0)])
def test_norms_of_extreme_rows(one_target, size, mean):
    x, weight = randn((8, 40), 40)
    for name in ("layer_norm", "rms_norm"):
        pair = both(lambda m, x, w, name=name: getattr(m, name)(x, (40,), w, eps=0.0))
        assert_same(*pair, [x * size + mean, weight])


def test_the_default_eps_of_halves_is_that_of_float32(one_target):
    x = randn((8, 40), dtype=torch.float16)[0] / 1000
    torch.testing.assert_close(ours.rms_norm(x, (40,)), F.rms_norm(x, (40,)))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_of_a_large_vocabulary(one_target, smoothing):
    x, weight = randn((3, 8203), 8203)
    labels = torch.tensor([8202, -100, 5000])
    if not smoothing:
        x[:, :4500] = -torch.inf

    def call(m, x):
        return m.cross_entropy(x + 100, labels, weight.abs().to(x.dtype), label_smoothing=smoothing)

    assert_same(*both(call), [x])


def test_cross_entropy_has_a_gradient_for_probabilities(one_target):
    def call(m, x, p):
        return m.cross_entropy(x, p.softmax(1), reduction="none", label_smoothing=0.2)

    assert_same(*both(call), randn((2, 40, 4), (2, 40, 4)))


@pytest.mark.parametrize("rows", [0, 8])
def test_a_mean_of_no_losses_is_nan(one_target, rows):
    labels = torch.full((rows,), -100)
    assert_same(*both(lambda m, x: m.cross_entropy(x, labels)), randn((rows, 40)))


def test_many_losses_are_summed_before_their_mean(one_target, monkeypatch):
    monkeypatch.setattr("cktile_jit.torch.kernels.loss._FEW_ROWS", 4)
    assert_same(*both(lambda m, x: m.cross_entropy(x, LABELS)), randn((8, 40)))


def test_many_rows_are_summed_in_parts(one_target):
    x = torch.arange(1100 * 3.0).reshape(1100, 3)
    assert torch.equal(sum_rows(x, x.dtype), x.sum(0))


def test_operators_keep_torchs_rules(one_target):
    x, weight, gain = (each.requires_grad_() for each in randn((8, 40), (40, 40), 40))
    for operator, args in [
        (products.matmul, (x, weight.detach().T.requires_grad_(), gain, None, *[None] * 5)),
        (products.transpose, (x,)),
        (products.sum_rows, (x, torch.float32)),
        (norms.softmax, (x,)),
        (norms.norm, (x, gain, None, 1e-5, True)),
        (loss.cross_entropy, (x, LABELS, None, -100, 0.0, "mean", torch.float32)),
    ]:
        torch.library.opcheck(operator.registered, args)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ours.linear(x, x.T), r"weight of \(40, 8\)"),
        (lambda x: ours.linear(x.long(), x), "`input` of linear is torch.int64"),
        (lambda x: ours.rms_norm(x, (8,)), r"last one or more axes of the input's \(8, 40\)"),
        (lambda x: ours.layer_norm(x, (40,), None, x), r"`bias` of layer_norm has shape \(8, 40\)"),
        (lambda x: ours.cross_entropy(x, LABELS + 1), "holds -99, but the classes are 0 to 39"),
        (lambda x: ours.cross_entropy(x, LABELS[1:]), r"indices of \(8,\)"),
        (lambda x: ours.cross_entropy(x, LABELS, x[0, 1:]), "each of the 40 classes"),
        (lambda x: ours.cross_entropy(x, LABELS, reduction="max"), "use one of"),
        (lambda x: ours.cross_entropy(x, LABELS, label_smoothing=2), "use 0 to 1"),
        (lambda x: ours.cross_entropy(x, LABELS, ignore_index=None), "`ignore_index` .* integer"),
        (lambda x: ours.cross_entropy(x, x, ignore_index=1), "no `ignore_index`"),
    ],
)
def test_bad_arguments(one_target, call, message):
    with pytest.raises(ck.TileError, match=message):
        call(torch.ones(8, 40))
