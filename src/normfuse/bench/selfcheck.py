"""`check`: every operator, forward and backward, against float64 on the CPU."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import normfuse
from normfuse.bench import accuracy
from normfuse.bench.cases import OPERATORS, Case
from normfuse.ops import activations
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.narrow import narrow
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert import convert
from normfuse.ops.layout.parts.parts import take_apart
from normfuse.ops.layout.weights import weights
from normfuse.ops.layout.weights.plan import Form
from normfuse.ops.routes import check
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.inference.folding import Folding
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.broadcast import broadcast
from normfuse.ops.small.max_pool import max_pool
from normfuse.ops.small.upsample.upsample import upsample
from normfuse.runtime import backend, launch, profiles
from normfuse.runtime.profiles import Unsupported

_SHAPES = [
    ("bn+relu", (2500, 8), False),
    ("bn+add+relu", (6, 16, 7, 7), True),
    ("bn+add+relu", (6, 3, 8, 8), False),
    ("bn+relu+pool", (3, 8, 7, 6), True),
    ("gn+silu", (2, 24, 5, 7), True),
    ("in+leaky_relu", (1, 2, 24, 30, 30), False),
    ("layer_norm", (70, 48), False),
    ("rms_norm", (2, 9000), False),
    ("add+layer_norm", (5, 1000), False),
    ("add+rms_norm", (3, 7, 33), False),
    ("blend", (9, 77), False),
    ("blend", (2, 20000), False),
    ("normalize", (3, 20, 4, 4), False),
    ("soft_margin", (40001,), False),
    ("leaky_relu", (16, 16384), False),
]
_PRODUCTS = [
    ("small_batch", 20, torch.float32),
    ("small_batch", 100, torch.bfloat16),
    ("gram", 500, torch.float16),
    ("gram", 500, torch.bfloat16),
    ("epilogue", 500, torch.bfloat16),
]


class Outcome(NamedTuple):
    name: str
    ran: str
    """What computed it: the kernels or PyTorch; or "skipped", if it is beyond the profile."""
    passed: bool
    detail: str


def _activated(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return (
        lambda x, *state: normfuse.batch_norm(x, *state, activation=name),
        lambda x, *state: activations.reference(F.batch_norm(x, *state), name, 0.01),
    )


def _finalized(sums: Tensor, squares: Tensor) -> Tensor:
    return normfuse.batch_norm_finalize(sums, squares, 4, None, None, training=True, dtype=sums.dtype).shift


def _stock_finalized(sums: Tensor, squares: Tensor) -> Tensor:
    return -sums / 4 * torch.rsqrt(squares / 4 - (sums / 4) ** 2 + 1e-5)


def _linear(*inputs: Any) -> Tensor:
    return normfuse.linear_batch_norm(*inputs[:7], training=True, residual=inputs[7], activation="silu")  # type: ignore[misc]


def _stock_linear(x: Tensor, matrix: Tensor, offset: Tensor, *others: Any) -> Tensor:
    return F.silu(F.batch_norm(F.linear(x, matrix, offset), *others[:4], training=True) + others[4])  # type: ignore[misc]


def _excited(x: Tensor) -> Tensor:
    x, mean = broadcast.average(x, "keepdim")
    return broadcast.scale(x, mean, False)


def _depthwise(x: Tensor, weight: Tensor, *affine: Any) -> Tensor:
    scale, bias = affine or (None, None)
    return normfuse.conv_batch_norm(x, weight, None, None, None, scale, bias, True, padding=1, groups=len(weight))


def _stock_depthwise(x: Tensor, weight: Tensor, *affine: Any) -> Tensor:
    scale, bias = affine or (None, None)
    return F.batch_norm(F.conv2d(x, weight, padding=1, groups=len(weight)), None, None, scale, bias, True)


def _served(x: Tensor, weight: Tensor, *state: Tensor, **geometry: int) -> Tensor:
    return normfuse.conv_batch_norm(x, weight, None, *state, activation="silu", **geometry)  # type: ignore[arg-type]


def _stock_served(x: Tensor, weight: Tensor, *state: Tensor, **geometry: Any) -> Tensor:
    return F.silu(F.batch_norm(F.conv2d(x, weight, **geometry), *state))  # type: ignore[arg-type]


def _folded(x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if backend.why_not(x.device) or not (profile := backend.kernel_profile(x.device)).convolutions:
        return _stock_folded(x, weight, mean, variance)
    folding = Folding(x.shape, weight.shape, x.shape, [(1, 1)] * 3, x.dtype, profile, x.device)
    t = Operands(x, weight, running_mean=mean, running_var=variance)
    return folding(t, lambda filters, bias: conform(F.conv2d(x, filters, bias, padding=1).relu(), x.stride()))


def _stock_folded(x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance).relu()


def _trials_of_inference(device: str) -> Iterator[tuple[str, Any, Any, list[Tensor]]]:
    x = Case("", (2, 24, 9, 9), torch.float16, channels_last=True).random(device)
    state = [torch.rand(24, device=device).half() + 0.5 for _ in range(4)]
    for name, size, groups in (("1x1", 1, 1), ("depthwise", 3, 24), ("narrow", 3, 1)):
        weight = torch.randn(24, 24 // groups, size, size, device=device).half()
        both = (functools.partial(one, padding=size // 2, groups=groups) for one in (_served, _stock_served))
        yield f"{name} convolution+bn in inference", *both, [x, weight, *state]  # type: ignore[misc]
    yield "a norm folded into a filter", _folded, _stock_folded, [x, weight, *state[:2]]
    tiny = [1e3 * x, weight / 1e4, state[0], 1e4 * state[1]]
    yield "a folded filter that underflows", _folded, _stock_folded, tiny


def _pooled_globally(x: Tensor) -> Tensor:
    return dispatch.run(ChainSpec(Norm("batch", True), pool=GLOBAL_POOL), Operands(x, eps=1e-5))


def _stock_pooled_globally(x: Tensor) -> Tensor:
    return F.adaptive_max_pool2d(F.batch_norm(x, None, None, training=True), 1)


def _in_two_groups(x: Tensor, weight: Tensor) -> Tensor:
    """The second of two groups, of which the first is NaN."""
    both = torch.cat((torch.full_like(x, torch.nan), x), 1)
    return grouped.convolve(Conv("conv", groups=2), both, torch.cat((weight.detach(), weight)), None)[:, len(weight) :]


def _prepared(weight: Tensor) -> Tensor:
    return weights.attach(weights.prepare(((Form(weight.dtype, True),),), weight), 0, weight)[0]


def _enlarged(x: Tensor) -> Tensor:
    return upsample(x, (20, 13), None, False, x.dtype)


def _in_three_parts(x: Tensor, bias: Tensor) -> Tensor:
    return torch.stack(take_apart(x + bias.detach(), bias, 1, 3, False))


def _trials_for_fuse(device: str) -> Iterator[tuple[str, Any, Any, list[Tensor]]]:
    """Of the kernels that only `fuse` calls."""
    images = Case("", (3, 24, 9, 9), torch.float32, channels_last=True).random(device).requires_grad_()
    yield "squeeze and excite", _excited, lambda x: x * x.mean((2, 3), keepdim=True), [images]
    yield "bn+global max-pool", _pooled_globally, _stock_pooled_globally, [images]
    yield "max-pool", lambda x: max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), [images]
    yield "layout of activations", lambda x: convert.convert(x, False), Tensor.contiguous, [images]
    yield "layout of weights", _prepared, Tensor.clone, [images.detach().contiguous().requires_grad_()]
    yield "upsampling", _enlarged, lambda x: F.interpolate(x, (20, 13), mode="bilinear"), [images]
    operands = [torch.randn(shape, device=device).requires_grad_() for shape in ((50, 72), (72,))]
    yield "parts of a product", _in_three_parts, lambda x, bias: torch.stack((x + bias).chunk(3, 1)), operands
    operands = [images, torch.randn(24, 24, 1, 1, device=device)]
    operands = [tensor.detach().half().requires_grad_() for tensor in operands]
    yield "two groups as one", _in_two_groups, F.conv2d, operands
    for name, stride, sides in (("", 1, (9, 9)), (", stride 2", 2, (9, 9)), (" in 3-D", 1, (4, 5, 6))):
        shapes = (2, 24, *sides), (16, 24, *[3] * len(sides))
        operands = [Case("", one, torch.float16, channels_last=True).random(device).requires_grad_() for one in shapes]
        both = (
            functools.partial(one, Conv("conv", stride, 1), bias=None) for one in (narrow.convolve, wrappers.convolve)
        )
        yield f"narrow convolution{name}", *both, operands  # type: ignore[misc]


def _trials(device: str) -> Iterator[tuple[str, Any, Any, list[Tensor]]]:
    """A name, our function, its stock equivalent and the inputs."""
    wide = [torch.float64] * profiles.has_float64(torch.device(device))
    for dtype in (torch.float32, torch.float16, torch.bfloat16, *wide):
        for operator, shape, channels_last in _SHAPES:
            case, functions = Case(operator, shape, dtype, channels_last), OPERATORS[operator]
            yield case.name, functions.ours, functions.stock, functions.inputs(case, device)
    case = Case("bn+relu", (50, 24), torch.float32)
    for name in activations.ACTIVATIONS:
        yield f"bn+{name} in eval mode", *_activated(name), OPERATORS["bn+relu"].inputs(case, device)
    linear = OPERATORS["linear+bn+add+relu"]
    for route, rows, dtype in _PRODUCTS:
        case = Case("linear+bn+add+relu", (rows, 72), dtype, inner=40)
        name = f"linear+bn, {route}, {str(dtype).removeprefix('torch.')}"
        with tuning.only_route(route):
            yield name, _linear, _stock_linear, linear.inputs(case, device)
    for dtype in (torch.float32, torch.bfloat16):
        cases = Case("", (3, 24, 9, 9), dtype, channels_last=True), Case("", (24, 1, 3, 3), dtype)
        name, inputs = f"depthwise+bn, {str(dtype).removeprefix('torch.')}", [case.random(device) for case in cases]
        yield name, _depthwise, _stock_depthwise, [tensor.requires_grad_() for tensor in inputs]
        inputs = [tensor.detach() for tensor in inputs] + [torch.randn(24, device=device) for _ in range(2)]
        yield f"affine {name}", _depthwise, _stock_depthwise, [tensor.requires_grad_() for tensor in inputs]
    yield from _trials_of_inference(device)
    yield from _trials_for_fuse(device)
    data = torch.randn(4, 300, device=device)
    yield "batch_norm_finalize", _finalized, _stock_finalized, [data.sum(0), data.square().sum(0)]


@contextlib.contextmanager
def kernels_where_possible(device: torch.device) -> Iterator[str | None]:
    """Forces the kernels if they can run at all, even on a device that `auto` leaves alone. Yields their profile."""
    if backend.backend() != "torch":
        with mock.patch.dict(os.environ, NORMFUSE_BACKEND="triton"):
            if backend.why_not(device) is None:
                yield backend.kernel_profile(device).name
                return
    yield None


def outcomes(device: str) -> Iterator[Outcome]:
    torch.manual_seed(0)
    for name, ours, stock, inputs in _trials(device):
        try:
            declined = len(check.failures)
            before, errors = launch.count[0], accuracy.compare(ours, stock, inputs, "cpu")
        except Unsupported as reason:
            yield Outcome(name, "skipped", backend.why_not(torch.device(device)) is None, str(reason))
        except Exception as error:  # On an untested device a kernel may not even compile. The others still run.
            yield Outcome(name, "kernels", False, f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}")
        else:
            dtype = inputs[0].dtype
            # In float64 the reference has rounding errors of its own.
            floor = (32 if dtype == torch.float64 else 4) * torch.finfo(dtype).eps
            wrong = [error for error in errors if not error.acceptable(floor)]
            worst, passed = max(wrong or errors), not wrong
            detail = f"error {worst.ours:.1e}, PyTorch's {worst.stock:.1e}"
            if check.failures[declined:]:  # Its first use found the fault, and PyTorch ran in its place.
                passed, detail = False, check.failures[-1]
            yield Outcome(name, "kernels" if launch.count[0] > before else "PyTorch", passed, detail)
