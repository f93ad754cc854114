"""Runs any chain's kernels, and compares them with a plain formula in PyTorch and in float64."""

import torch
import torch.nn.functional as F
from batch_norm_support import ACTIVATIONS, KINKS, SLOPE
from support import arranged, assert_accurate, randn

from normfuse.ops.chain import dispatch
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import GLOBAL_POOL

EPS, MOMENTUM = 1e-4, 0.3


def before_activation(spec, t):
    """Written out, so that it shares nothing with the product's own reference."""

    def spread(values):
        return values.reshape(*values.shape, *[1] * (t.x.dim() - 2))

    norm, x = spec.norm, t.x
    x = F.conv2d(x, t.conv_weight) if spec.conv else x
    x = x + spread(t.input_bias).to(x.dtype) if spec.input_bias else x
    x = ACTIVATIONS[spec.pre_activation[0]](x) if spec.pre_activation else x
    x = x.float() if norm.float32_out and x.element_size() == 2 else x
    weight, bias = (None, None) if spec.modulated else (t.weight, t.bias)
    if norm.kind == "group":
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = F.group_norm(wide, norm.groups, *(v if v is None else v.to(wide.dtype) for v in (weight, bias)), EPS)
    else:
        function = F.instance_norm if norm.kind == "instance" else F.batch_norm
        y = function(x, t.running_mean, t.running_var, weight, bias, norm.training, MOMENTUM, EPS)
    y = (y * spread(t.weight) + spread(t.bias) if spec.modulated else y).to(x.dtype)
    y = y * spread(t.drop_scale[:, None]).to(y.dtype) if spec.drop_path else y
    return y + t.residual if spec.residual else y


def formula(spec, t):
    z = before_activation(spec, t)
    y = F.prelu(z, t.slopes.to(z.dtype)) if spec.activation == "prelu" else ACTIVATIONS[spec.activation](z)
    if spec.pool == GLOBAL_POOL:
        y = y.flatten(2).max(2)[0].view(*y.shape[:2], *[1] * (y.dim() - 2))
    casts = [spec.dtype, spec.fork_dtype or spec.dtype][: 1 + spec.fork]
    outputs = [y.to(getattr(torch, name)) if name and y.dtype != torch.float64 else y for name in casts]
    return outputs + [t.x] * spec.passes_input


def compare(spec, x, launches, *, affine=True, tracks=False, frozen=(), arrange_grad=arranged, seconds=False, **given):
    """Makes the operands that `spec` needs and `given` lacks. Those named in `frozen` get no gradient."""
    samples, channels = x.shape[0], len(given["conv_weight"]) if spec.conv else x.shape[1]
    dtype, rows = torch.promote_types(x.dtype, torch.float32), (samples, channels) if spec.modulated else (channels,)
    made = {"weight": 2 * randn(*rows, dtype=dtype), "bias": randn(*rows, dtype=dtype)} if affine else {}
    if spec.input_bias:
        made["input_bias"] = randn(channels, dtype=x.dtype).to(dtype)
    if spec.residual and not spec.conv:
        made["residual"] = torch.empty_like(x).normal_()
    if spec.activation == "prelu":
        made["slopes"] = randn(channels, dtype=x.dtype).to(dtype)
    if spec.drop_path:
        made["drop_scale"] = (torch.arange(samples, device=x.device) % 3 != 1).to(x.dtype) * 1.25
    if tracks or not spec.norm.training:
        made.update(running_mean=randn(channels, dtype=dtype), running_var=randn(channels, dtype=dtype).abs() + 0.5)
    tensors = made | given | {"x": x}
    wanted = [name for name in tensors if name not in (*frozen, "drop_scale", "running_mean", "running_var")]

    def operands(convert):
        copies = {k: convert(v).detach().requires_grad_(k in wanted) for k, v in tensors.items()}
        copies |= {k: v.clone() for k, v in copies.items() if k.startswith("running")}
        return Operands(**copies, momentum=MOMENTUM, eps=EPS, slope=SLOPE)

    def fused(spec, t):
        out = dispatch.run(spec, t)
        return list(out[:2]) if isinstance(out, tuple) else [out]

    # Rounding may put a value on either side of a kink, so those get no gradient.
    z, outputs = before_activation(spec, operands(torch.Tensor.double)), formula(spec, operands(lambda v: v))
    kinks = () if spec.pool else KINKS.get(spec.activation, [0] if spec.activation == "prelu" else [])
    smooth = sum((z - kink).abs() < (0.1 if x.element_size() == 2 else 1e-3) for kink in kinks) == 0
    grads = [arrange_grad((randn(*out.shape) * smooth + 0.25 * smooth).to(out.dtype)) for out in outputs]

    def run(function, convert=lambda v: v):
        t = operands(convert)
        outputs, leaves = function(spec, t), [getattr(t, name) for name in wanted]
        found = torch.autograd.grad(outputs, leaves, list(map(convert, grads)), create_graph=seconds)
        results = dict(zip([f"d{name}" for name in wanted], found, strict=True))
        if seconds:
            again = torch.autograd.grad(sum(g.square().sum() for g in found), leaves, materialize_grads=True)
            results |= dict(zip([f"dd{name}" for name in wanted], again, strict=True))
        results |= {f"out{place}": out for place, out in enumerate(outputs)}
        results |= {name: getattr(t, name) for name in tensors if name.startswith("running")}
        return {name: value.detach() for name, value in results.items()}

    before = [v.clone() for v in (*tensors.values(), *grads)]
    assert not isinstance(dispatch.chain_op(spec).decide(operands(lambda v: v)), dispatch.Declined)
    launches.clear()
    ours = run(fused)
    assert len(launches) >= 2 - seconds
    if x.is_cuda and not seconds:  # The second call takes the direct launcher.
        assert all(torch.equal(again, ours[name]) for name, again in run(fused).items())
    assert all(map(torch.equal, (*tensors.values(), *grads), before))
    pytorch, exact = run(formula), run(formula, torch.Tensor.double)
    # Few values may nearly agree, and their inverse deviation then magnifies rounding.
    spread = x.double().reshape(samples, spec.norm.groups or x.shape[1], -1).var(2, unbiased=False)
    invstd, terms = (spread + EPS).rsqrt().max().item() if spec.norm.by_sample else 1, (z.numel() / channels) ** 0.5
    for name, value in ours.items():
        scale = {"dx": invstd, "dinput_bias": invstd * terms}.get(
            name, terms if name[0] == "d" and value.dim() < 3 else 1
        )
        assert_accurate(name, value, pytorch[name], exact[name], 1e3 * scale if name.startswith("dd") else scale)
    return ours
