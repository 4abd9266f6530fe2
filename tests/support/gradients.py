"""Results and gradients, against torch's own in float64."""

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def randn(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def with_gradients(function, inputs):
    """The result, and the gradients of a weighted sum of it."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    weights = (torch.arange(result.numel()) * 5 % 7 - 2).reshape(result.shape) / 4
    return result, *torch.autograd.grad(result, leaves, weights.to(result.dtype))


def assert_same(ours, theirs, inputs, tolerance=None):
    tolerance = tolerance or TOLERANCES[inputs[0].dtype]
    expected = with_gradients(theirs, [x.double() for x in inputs])
    for got, right in zip(with_gradients(ours, inputs), expected, strict=True):
        size = right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
        bound = tolerance * (size if size > 1e-6 else 1)
        torch.testing.assert_close(got.double(), right, atol=bound, rtol=0, equal_nan=True)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})
