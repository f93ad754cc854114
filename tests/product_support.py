"""Compares the fused products with PyTorch and with float64."""

import torch
import torch.nn.functional as F
from batch_norm_support import ACTIVATIONS, KINKS, SLOPE, forked
from support import DEVICE, assert_accurate, placed_alike, randn

import normfuse
from normfuse.ops.chain.spec import Conv

KERNELS = {
    "small_batch": "small_batch_forward_kernel",
    "gram": "apply_kernel",
    "epilogue": "moments_kernel",
    "library": "forward_kernel",
}
STATISTICS = ("mean", "variance")


def branch(x, matrix, *, offset=True, affine=True):
    """The tensors of a product and its batch norm, by name."""
    n, wide = len(matrix), torch.promote_types(matrix.dtype, torch.float32)
    tensors = {"x": x, "matrix": matrix, "mean": randn(n, dtype=wide), "variance": randn(n, dtype=wide).abs() + 0.5}
    if offset:
        tensors["offset"] = randn(n, dtype=matrix.dtype)
    if affine:
        tensors |= {"weight": 2 * randn(n, dtype=wide), "bias": randn(n, dtype=wide)}
    return tensors


def weights(n, k, *ones, dtype):
    return (randn(n, k, *ones) / k**0.5).to(dtype)


def arguments(t, training, prefix=""):
    names = ("x", "matrix", "offset", "mean", "variance", "weight", "bias")
    return (*(t.get(prefix + name) for name in names), training, 0.3, 1e-4)


def stock(x, matrix, offset, *norm, **geometry):
    layer = (F.linear, F.conv1d, F.conv2d, F.conv3d)[matrix.dim() - 2]
    return F.batch_norm(layer(x, matrix, offset, **geometry), *norm)


def compare(
    tensors, launches, route, *, activation="relu", training=True, fork=False, autocast=None, frozen=(),
    shortcut=None, mean_grad=0.0, grad_size=1.0, arrange_grad=None, **geometry,
):  # fmt: skip
    """`tensors` may have a "residual". `shortcut` is a second branch, which then takes the `geometry`."""
    tensors = tensors | {f"shortcut {name}": value for name, value in (shortcut or {}).items()}

    def reference(t, activation=activation):
        z = stock(*arguments(t, training), **({} if shortcut else geometry))
        added = stock(*arguments(t, training, "shortcut "), **geometry) if shortcut else t.get("residual")
        return [ACTIVATIONS[activation](z if added is None else z + added)] * (1 + fork)

    def fused(t):
        given, ending = arguments(t, training), {"activation": activation, "negative_slope": SLOPE}
        if shortcut:
            other = normfuse.Branch(*arguments(t, training, "shortcut "), **geometry)
            return [normfuse.residual_unit(normfuse.Branch(*given), other, **ending)]
        if fork:
            return forked(given[0], *given[3:], activation, t.get("residual"), given[1:3], conv=Conv("linear"))
        function = normfuse.linear_batch_norm if t["matrix"].dim() == 2 else normfuse.conv_batch_norm
        return [function(*given, residual=t.get("residual"), **ending, **geometry)]

    def run(function, wide=False, grads=None):
        t = {name: (value.double() if wide else value).detach() for name, value in tensors.items()}
        t |= {name: value.clone() for name, value in t.items() if name.endswith(STATISTICS)}
        leaves = {k: v.requires_grad_() for k, v in t.items() if not k.endswith(STATISTICS) and k not in frozen}
        with torch.autocast(DEVICE, autocast, enabled=bool(autocast) and not wide):
            outputs = function(t)
        results = {"out": outputs[0].detach()} | {k: v for k, v in t.items() if k.endswith(STATISTICS)}
        if grads and leaves:
            found = torch.autograd.grad(outputs, list(leaves.values()), [grad.to(outputs[0].dtype) for grad in grads])
            results |= {f"d{name}": grad for name, grad in zip(leaves, found, strict=True)}
        return results

    # Rounding may put a value on either side of a kink, so those get no gradient.
    z, rounded = (run(lambda t: reference(t, None), wide)["out"] for wide in (True, False))
    smooth = torch.ones_like(z, dtype=torch.bool)
    for kink in KINKS.get(activation, []):
        smooth &= (z - kink).abs() > (0.1 if rounded.element_size() == 2 else 1e-3)
    grads = [((randn(*z.shape) + mean_grad) * grad_size * smooth).to(rounded.dtype) for _ in range(1 + fork)]

    grads = list(map(arrange_grad, grads)) if arrange_grad else grads

    given = [*tensors.values(), *grads]
    before = [t.clone() for t in given]
    launches.clear()
    ours = run(fused, grads=grads)
    ran = {launch.kernel.__name__ for launch in launches}
    assert KERNELS[route] in ran and (route != "library" or ran <= {"forward_kernel", "backward_kernel"})
    if DEVICE == "cuda":  # The second call takes the direct launcher.
        assert all(torch.equal(again, ours[name]) for name, again in run(fused, grads=grads).items())
    assert all(map(torch.equal, given, before))

    pytorch, exact = run(reference, grads=grads), run(reference, True, grads)
    assert placed_alike(ours["out"], pytorch["out"])
    terms = (z.numel() / z.shape[1]) ** 0.5 * grad_size
    for name, value in ours.items():
        scale = (
            terms
            if name.endswith(("weight", "bias", "offset", "matrix"))
            else 1
            if name.endswith(("mean", "out"))
            else 0
        )
        assert_accurate(name, value, pytorch[name], exact[name], scale)
    return ours
