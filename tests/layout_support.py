"""Modules written as a list of steps, and all that a script could see of one step of training them."""

import copy

import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn

import normfuse

CHANNELS = 4


def by_rank(x, name):
    return getattr(F, f"{name}{x.dim() - 2}d")


def write_through(view, x):
    view.mul_(0.5)
    return x


def quietly_doubled(x):
    with torch.no_grad():
        x.mul_(2)
    return x


def quietly_convolved(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return y + m.conv(x)


# Each takes the module, the latest value and an earlier one, and keeps the shape.
STEPS = {
    "conv": lambda m, x, y: m.conv(x),
    "block": lambda m, x, y: F.relu(m.bn(m.conv(x)), inplace=True),
    "pointwise block": lambda m, x, y: F.silu(m.bn2(m.pointwise(x)) + y),
    "two convs": lambda m, x, y: m.pointwise(m.conv(y)),
    "depthwise": lambda m, x, y: m.bn(m.depthwise(x)),
    "grouped": lambda m, x, y: m.grouped(x),
    "transposed": lambda m, x, y: m.bn2(m.transposed(x)),
    "narrow and wide": lambda m, x, y: m.widen(m.narrow(x).tanh()),
    "computed weight": lambda m, x, y: by_rank(x, "conv")(x, m.conv.weight * 0.5, padding=1),
    "norm": lambda m, x, y: m.bn2(x),
    "add": lambda m, x, y: y + x,
    "add in place": lambda m, x, y: x.add_(y),
    "scale in place": lambda m, x, y: write_through(y, x),
    "gate": lambda m, x, y: x * by_rank(x, "adaptive_avg_pool")(y, 1).sigmoid(),
    "mean": lambda m, x, y: x - y.mean(1, keepdim=True),
    "chunks": lambda m, x, y: torch.cat([x.chunk(2, 1)[1], y.split(2, 1)[0]], 1),
    "write a slice": lambda m, x, y: write_through(x[:, 1:3], x),
    "write a view": lambda m, x, y: write_through(x.view(-1)[::3], x),
    "write a reshape": lambda m, x, y: write_through(y.reshape(len(y), -1), x),
    "write a contiguous": lambda m, x, y: write_through(y.contiguous(), x),
    "write a copied slice": lambda m, x, y: write_through(x[:, :2].contiguous(), x),
    "write a cast": lambda m, x, y: write_through(y.to(y.dtype), x),
    "write a permuted reshape": lambda m, x, y: write_through(x.movedim(1, -1).reshape(-1, CHANNELS), x),
    "assign": lambda m, x, y: x.__setitem__((slice(None), 0), 1.0) or x,
    "alias": lambda m, x, y: y.flatten(1).view(x.shape),
    "slice of all": lambda m, x, y: y[:, :],
    "detach": lambda m, x, y: x + y.detach(),
    "no gradient": lambda m, x, y: quietly_convolved(m, x),
    "write with no gradient": lambda m, x, y: quietly_doubled(x),
    "strides": lambda m, x, y: x / x.stride(1) + y.is_contiguous(),
    "as strided": lambda m, x, y: x + y.as_strided((3,), (2,)).sum(),
    "channels inside": lambda m, x, y: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "dropout": lambda m, x, y: F.dropout(x, 0.3),
    "no dropout": lambda m, x, y: F.dropout(y, 0.0),
    "channel dropout": lambda m, x, y: by_rank(x, "dropout")(x, 0.3),
    "noise": lambda m, x, y: x + torch.rand_like(y),
    "down and up": lambda m, x, y: F.interpolate(by_rank(x, "max_pool")(x, 2), scale_factor=2.0),
    "average": lambda m, x, y: by_rank(x, "avg_pool")(x, 3, 1, 1),
    "pad": lambda m, x, y: F.pad(x, (1, 0))[..., :-1].clone(),
    "softmax": lambda m, x, y: x.softmax(1),
    "layer norm": lambda m, x, y: F.layer_norm(x.movedim(1, -1), (CHANNELS,), m.bn.weight).movedim(-1, 1) + y,
    "smooth": lambda m, x, y: F.silu(x + y) * m.bn2.bias.view(-1, *[1] * (x.dim() - 2)),
    "activate in place": lambda m, x, y: F.leaky_relu(m.conv(x), 0.1, True).tanh() * y,
    "running mean": lambda m, x, y: x + m.bn.running_mean.sum(),
    "shuffle": lambda m, x, y: (x * y).unflatten(1, (2, 2)).transpose(1, 2).contiguous().view(x.shape),
    "global max": lambda m, x, y: x * by_rank(x, "adaptive_max_pool")(y, 1),
    "group norm": lambda m, x, y: F.group_norm(x, 2),
}


class Program(nn.Module):
    """`steps` has pairs of a name and a number, which picks the earlier value. `outputs` picks more results."""

    def __init__(self, dims, steps, outputs=()):
        super().__init__()
        conv, transposed, norm = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "ConvTranspose", "BatchNorm"))
        self.conv, self.pointwise = conv(CHANNELS, CHANNELS, 3, padding=1), conv(CHANNELS, CHANNELS, 1, bias=False)
        self.depthwise, self.grouped = (conv(CHANNELS, CHANNELS, 3, padding=1, groups=n) for n in (CHANNELS, 2))
        self.narrow, self.widen = conv(CHANNELS, 1, 1), conv(1, CHANNELS, 3, padding="same")
        self.transposed, self.bn, self.bn2 = (
            transposed(CHANNELS, CHANNELS, 3, padding=1),
            norm(CHANNELS),
            norm(CHANNELS),
        )
        self.steps, self.outputs = [(STEPS[name], earlier) for name, earlier in steps], outputs

    def forward(self, x):
        values = [x]
        for step, earlier in self.steps:
            values.append(step(self, values[-1], values[-1 - earlier % len(values)]))
        return values[-1], *(values[index % len(values)] for index in self.outputs)


def observe(model, x, autocast=None):
    """Values, and what must be exactly the same: dtypes, strides, and which tensors share memory."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = leaf * 1
    with torch.autocast(DEVICE, autocast, autocast is not None):
        outputs = model(given)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    roots, seen = [out for out in outputs if out.requires_grad], {}
    named = [*model.named_parameters(), ("input", given), *((f"output {n}", out) for n, out in enumerate(roots))]
    assert all(root.grad_fn for root in roots)  # PyTorch crashes if it must renew a view's node to add a hook.
    hooks = [t.register_hook(lambda g, name=name: seen.update({name: g})) for name, t in named if t.requires_grad]
    torch.autograd.backward(roots, [randn(*out.shape, dtype=out.dtype) for out in roots])
    for hook in hooks:
        hook.remove()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    values = {"outputs": outputs, "input": given, "hooks": seen, "gradients": gradients, "state": model.state_dict()}
    memory = [tensor.untyped_storage().data_ptr() for tensor in (given, *outputs)]
    tensors = [*outputs, *model.parameters(), *(grad for grad in gradients.values() if grad is not None)]
    return values, ([(t.dtype, t.stride(), t.requires_grad) for t in tensors], [memory.index(at) for at in memory])


def pair(model, dtype, **options):
    model = model.to(DEVICE, dtype)
    stock = copy.deepcopy(model)
    return normfuse.fuse(model, **options), stock


def assert_nothing_shows(model, x, tolerance=1e-8, **options):
    fused, stock = pair(model, x.dtype, **options)
    for _ in range(2):  # The weights' gradients are grouped from the second step on.
        (ours, our_forms), (expected, forms) = observe(fused, x), observe(stock, x)
        assert our_forms == forms
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)
    return ours, expected
