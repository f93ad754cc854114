"""Compares `batch_norm` with PyTorch and with float64."""

import torch
import torch.nn.functional as F
from support import arranged, assert_accurate, placed_alike, randn

import normfuse
from normfuse.ops import activations
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec

SLOPE = 0.2


def stock_activation(name):
    """PyTorch's function of that name, so that a wrong reference in the table shows."""
    row = activations.ACTIVATIONS[name]
    function = getattr(F, name, None) or (lambda z: row.reference(z, SLOPE))
    return (lambda z: function(z, SLOPE)) if row.has_slope else function


ACTIVATIONS = {None: lambda z: z} | {name: stock_activation(name) for name in activations.ACTIVATIONS}
KINKS = {name: row.kinks for name, row in activations.ACTIVATIONS.items()}


def forked(x, mean, variance, weight, bias, training, momentum, eps, activation, residual=None, factors=(), **stages):
    """Only `fuse` makes forks, so there is no public function. `factors` are a convolution's weight and bias."""
    spec = ChainSpec(Norm("batch", training), residual=residual is not None, activation=activation, fork=True, **stages)
    named = {"weight": weight, "bias": bias, "residual": residual, "running_mean": mean, "running_var": variance}
    return dispatch.run(spec, Operands(x, *factors, **named, momentum=momentum, eps=eps, slope=SLOPE))


INPUTS = ("x", "weight", "bias", "residual")


def aligned(t):
    """cuDNN's batch norm may end the CUDA context on an address that is no multiple of 16."""
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t) if t.data_ptr() % 16 else t


def compare(
    x, launches, *, activation="relu", residual=None, training=True, affine=True, fork=False, wanted=INPUTS,
    arrange_grad=arranged, parameter_dtype=None,
):  # fmt: skip
    """Runs forward and backward twice: the second call takes the direct launcher, and must give the same bits."""
    channels = x.shape[1]
    dtype = parameter_dtype or (torch.float64 if x.dtype == torch.float64 else torch.float32)
    inputs = {"x": x, "weight": None, "bias": None, "residual": residual}
    if affine:
        inputs.update(weight=2 * randn(channels, dtype=dtype), bias=randn(channels, dtype=dtype))
    statistics = (randn(channels, dtype=dtype), randn(channels, dtype=dtype).abs() + 0.5)

    def reference(x, weight, bias, residual, mean, variance, activation=activation):
        y = F.batch_norm(x, mean, variance, weight, bias, training, 0.3, 1e-4)
        return [ACTIVATIONS[activation](y if residual is None else y + residual)] * (1 + fork)

    def fused(x, weight, bias, residual, mean, variance):
        arguments = (x, mean, variance, weight, bias, training, 0.3, 1e-4)
        if fork:
            return forked(*arguments, activation, residual)
        return [normfuse.batch_norm(*arguments, residual=residual, activation=activation, negative_slope=SLOPE)]

    # Rounding may put a value on either side of a kink, so those get no gradient.
    doubles = [None if t is None else t.double().clone() for t in (*inputs.values(), *statistics)]
    z = reference(*doubles, activation=None)[0]
    smooth = torch.ones_like(z, dtype=torch.bool)
    for kink in KINKS.get(activation, []):
        smooth &= (z - kink).abs() > (0.1 if x.element_size() == 2 else 1e-3)
    out_dtype = x.dtype if residual is None else torch.result_type(x, residual)
    grads = [arrange_grad(randn(*z.shape, dtype=out_dtype) * smooth) for _ in range(1 + fork)]

    def run(function, convert=lambda t: t):
        leaves = {k: None if t is None else convert(t).detach().requires_grad_(k in wanted) for k, t in inputs.items()}
        buffers = [convert(t).clone() for t in statistics]
        outputs = function(*leaves.values(), *buffers)
        needing = {k: t for k, t in leaves.items() if t is not None and t.requires_grad}
        found = torch.autograd.grad(outputs, list(needing.values()), [convert(grad) for grad in grads])
        results = {"out": outputs[0].detach(), "running_mean": buffers[0], "running_var": buffers[1]}
        return results | {f"d{k}": grad for k, grad in zip(needing, found, strict=True)}

    given = [t for t in (*inputs.values(), *grads) if t is not None]
    before = [t.clone() for t in given]
    launches.clear()
    ours = run(fused)
    assert {launch.kernel.__name__ for launch in launches} == {"forward_kernel", "backward_kernel"}
    if x.is_cuda:
        assert all(torch.equal(again, ours[name]) for name, again in run(fused).items())
    assert all(map(torch.equal, given, before))

    pytorch, exact = run(reference, aligned), run(reference, lambda t: t.double())
    assert placed_alike(ours["out"], pytorch["out"])
    terms = (z.numel() / channels) ** 0.5
    invstd = (x.double().transpose(0, 1).flatten(1).var(1, unbiased=False) + 1e-4).rsqrt().max().item()
    scales = {"dx": invstd if training else 0, "dweight": terms, "dbias": terms, "running_mean": 1, "out": 1}
    for name, value in ours.items():
        assert_accurate(name, value, pytorch[name], exact[name], scales.get(name, 0))
    return ours
