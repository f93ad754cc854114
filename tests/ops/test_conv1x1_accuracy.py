"""The fused products meet the accuracy contract when the gradient has a mean and follows the output, as a loss's does.

Batch norm's backward pass removes both of those parts, so what is left is a small difference of large sums.
"""

import pytest
import torch
import torch.nn.functional as F

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F16, BF16 = torch.float16, torch.bfloat16
SHAPE, CHANNELS = ((64, 64, 33, 31), 256) if DEVICE == "cuda" else ((1, 16, 33, 31), 24)
ROUNDING_UNITS = 4
KERNELS = {"gram": "apply_kernel", "small_batch": "small_batch_forward_kernel", "epilogue": "moments_kernel"}
ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "silu": F.silu}
KINDS = ["after relu", "mean 10", "mean 100, centred rows", "channel scales", "shared part"]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE)


def make_input(kind, shape, n):
    k = shape[1]
    x, w = randn(shape[0], *shape[2:], k), randn(n, k) / k**0.5
    centred, scales = w - w.mean(1, keepdim=True), torch.logspace(-3, 3, k, device=DEVICE)
    x, w = {
        "after relu": lambda: (x.relu(), w),
        "mean 10": lambda: (x + 10, w),
        "mean 100, centred rows": lambda: (x + 100, centred),
        "channel scales": lambda: (x * scales, w / scales),
        "scales and mean": lambda: ((x + 20) * scales, centred / scales),
        # Every other row takes away what the input's channels share, so it lies near the null space.
        "shared part": lambda: (
            x / 30 + x[..., :1],
            torch.where(torch.arange(n, device=DEVICE)[:, None] % 2 == 0, centred, w),
        ),
    }[kind]()
    return x.movedim(-1, 1), w[:, :, None, None]


def channel_errors(name, value, exact):
    """The RMS of the error and of the exact result, for each channel. Those of `dW` are its rows, then its columns."""
    dims = {"dW": (0, 1), "dweight": (), "dbias": ()}.get(name, (1,))
    for label, rms in [("whole", lambda t: t.square().mean().sqrt()[None])] + [
        (f"worst of dim {dim}", lambda t, dim=dim: t.movedim(dim, 0).flatten(1).square().mean(1).sqrt()) for dim in dims
    ]:
        yield label, (rms(value.double() - exact) / rms(exact)).max().item()
    if not dims:  # A channel is one number, which may happen to be near zero.
        yield "worst channel", ((value - exact).abs().max() / exact.abs().max()).item()


def measure(x, w, dtype, activation=None, residual=False, stride=1):
    """Rows of a result's name, our relative error, eager's, and what the contract allows."""
    n = len(w)
    leaves = {"dx": x.to(dtype), "dW": w.to(dtype), "dweight": 1 + randn(n).float() / 8, "dbias": randn(n).float() / 8}
    like_out = x[:, 0, ::stride, ::stride].shape
    added = randn(*like_out, n).movedim(-1, 1).to(dtype) if residual else None

    def before_activation(x, w, weight, bias):
        # The CPU's long sums lose digits that the GPU's keep, which would excuse too much. So it only rounds results.
        wide = (lambda t: t) if x.is_cuda else torch.Tensor.double
        y = F.conv2d(wide(x), wide(w), stride=stride).to(x.dtype)
        z = F.batch_norm(wide(y), None, None, wide(weight), wide(bias), True).to(x.dtype)
        return z if added is None else z + added

    def eager(*given):
        return ACTIVATIONS[activation](before_activation(*given))

    def fused(x, w, weight, bias):
        return normfuse.conv_batch_norm(
            x, w, None, None, None, weight, bias, True, stride=stride, residual=added, activation=activation
        )

    z = before_activation(*(t.double() for t in leaves.values()))
    grad = 0.01 * (0.3 * randn(*like_out, n).movedim(-1, 1) + 0.5 + ACTIVATIONS[activation](z))
    if activation == "relu":  # Rounding may put a value on either side of the kink, so those get no gradient.
        grad *= z.abs() > 0.1
    grad = grad.to(dtype)

    def run(function, convert=lambda t: t):
        given = [convert(t).detach().requires_grad_() for t in leaves.values()]
        out = function(*given)
        return {"out": out.detach()} | dict(zip(leaves, torch.autograd.grad(out, given, convert(grad)), strict=True))

    ours, theirs, exact = run(fused), run(eager), run(eager, torch.Tensor.double)
    if DEVICE == "cuda":
        assert all(torch.equal(again, ours[name]) for name, again in run(fused).items()), "a second run differs"
    return [
        (f"{name}, {label}", error, other, 2 * other + ROUNDING_UNITS * torch.finfo(dtype).eps)
        for name in exact
        for (label, error), (_, other) in zip(
            *(channel_errors(name, found[name], exact[name]) for found in (ours, theirs)), strict=True
        )
    ]


@pytest.fixture
def check(force_route, launches):
    def check(route, x, w, dtype, **options):
        force_route(route)
        rows = measure(x, w, dtype, **options)
        assert KERNELS[route] in {launch.kernel.__name__ for launch in launches}
        report = "\n".join(
            f"{name:24} ours {ours:.2e}  eager {eager:.2e}  allowed {allowed:.2e}{'' if ours <= allowed else '  FAILS'}"
            for name, ours, eager, allowed in rows
        )
        assert all(ours <= allowed for _, ours, _, allowed in rows), f"relative errors:\n{report}"

    return check


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gram_route_is_accurate(check, kind, dtype):
    check("gram", *make_input(kind, SHAPE, CHANNELS), dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("mean 100, centred rows", F16, {"activation": "relu", "residual": True}),
        ("mean 100, centred rows", BF16, {"activation": "silu", "stride": 2}),
        ("scales and mean", F16, {"activation": "silu", "residual": True, "stride": 2}),
        ("shared part", F16, {"activation": "relu", "stride": 2}),
    ],
    ids=str,
)
def test_the_gram_route_is_accurate_with_any_ending_and_stride(check, kind, dtype, options):
    check("gram", *make_input(kind, SHAPE, CHANNELS), dtype, **options)


@pytest.mark.parametrize(("k", "n"), [(8, 16), (96, 72), (256, 8)])
def test_the_gram_route_is_accurate_with_every_size_of_tile(check, k, n):
    check("gram", *make_input("scales and mean", (SHAPE[0], k, 13, 11), n), F16)


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_bfloat16_input_may_be_far_from_one(check, size):
    x, w = make_input("after relu", (2, 24, 13, 11), 16)
    check("gram", x * size, w / size, BF16)


@pytest.mark.parametrize("route", ["small_batch", "epilogue"])
@pytest.mark.parametrize("kind", KINDS[1:4])
def test_the_other_routes_are_accurate(check, route, kind):
    shape = (2, 64, 9, 7) if route == "small_batch" else (SHAPE[0], 64, 13, 11)
    check(route, *make_input(kind, shape, 64), F16)
