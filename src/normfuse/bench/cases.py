"""The operator benchmark's cases: what runs, its stock PyTorch equivalent, and the traffic that it cannot avoid."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import normfuse
from normfuse.ops.layout.form import strides_of
from normfuse.runtime.plans import accumulator

HALF_AND_FULL = (torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Case:
    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    inner: int = 0
    """The width of a linear layer's input. `shape` is then that of its output."""

    @property
    def name(self) -> str:
        sides = "DHW"[5 - len(self.shape) :]
        layout = "" if len(self.shape) < 4 else f" N{sides}C" if self.channels_last else f" NC{sides}"
        sizes = f"{self.shape[0]}x{self.inner}->{self.shape[1]}" if self.inner else "x".join(map(str, self.shape))
        return f"{self.operator} {sizes}{layout} {str(self.dtype).removeprefix('torch.')}"

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def floor_bytes(self) -> tuple[float, float]:
        """Of the forward pass alone, and of forward and backward."""
        forward, both = OPERATORS[self.operator].passes
        if self.operator == "leaky_relu":  # The bit mask is written and read.
            both += 2 / (8 * self.dtype.itemsize)
        factors = sum(self.shape) * self.inner * self.dtype.itemsize  # Read in each direction, and given a gradient.
        return forward * self.tensor_bytes + factors, both * self.tensor_bytes + 3 * factors

    def random(self, device: str) -> Tensor:
        strides = strides_of(self.shape, self.channels_last)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=device).normal_()


@dataclass(frozen=True)
class Operator:
    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]
    inputs: Callable[[Case, str], list[Tensor]]
    passes: tuple[float, float]
    """Tensors of the case's size that must cross the memory bus. Batch norm reads its inputs twice."""


def _batch_norm_inputs(case: Case, device: str, residual: bool = False) -> list[Tensor]:
    mean, variance, weight, bias = (
        torch.rand(case.shape[1], dtype=accumulator(case.dtype), device=device) + shift for shift in (0, 0.5, 0.5, -0.5)
    )
    inputs = [case.random(device).requires_grad_(), mean, variance, weight.requires_grad_(), bias.requires_grad_()]
    return inputs + [case.random(device).requires_grad_()] * residual


def _batch_norm(x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, *residual: Tensor) -> Tensor:
    added = residual[0] if residual else None
    return normfuse.batch_norm(x, mean, var, weight, bias, True, residual=added, activation="relu")


def _stock_batch_norm(x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, *residual: Tensor) -> Tensor:
    y = F.batch_norm(x, mean, var, weight, bias, True)
    return F.relu(y + residual[0] if residual else y)


def _pooled(*inputs: Any) -> Tensor:
    return normfuse.batch_norm_max_pool(*inputs, training=True, kernel_size=3, stride=2, padding=1, activation="relu")  # type: ignore[misc]


def _linear_inputs(case: Case, device: str, residual: bool = False) -> list[Tensor]:
    x, matrix, offset = (
        torch.randn(shape, dtype=case.dtype, device=device)
        for shape in ((case.shape[0], case.inner), (case.shape[1], case.inner), case.shape[1:])
    )
    factors = [x.requires_grad_(), matrix.div_(case.inner**0.5).requires_grad_(), offset]
    return factors + _batch_norm_inputs(case, device, residual)[1:]


def _linear(*inputs: Any) -> Tensor:
    added = inputs[7] if len(inputs) > 7 else None
    return normfuse.linear_batch_norm(*inputs[:7], training=True, residual=added, activation="relu")  # type: ignore[misc]


def _stock_linear(x: Tensor, matrix: Tensor, offset: Tensor, *others: Tensor) -> Tensor:
    return _stock_batch_norm(F.linear(x, matrix, offset), *others)


def _affine_inputs(case: Case, device: str) -> list[Tensor]:
    x, _, _, weight, bias = _batch_norm_inputs(case, device)
    return [x, weight, bias]


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """As the next convolution would convert it, and cast it under autocast."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return y.to(x.dtype, memory_format=torch.contiguous_format if x.is_contiguous() else formats[x.dim()])


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return normfuse.group_norm(x, math.gcd(x.shape[1], 32), weight, bias, activation="silu")


def _stock_group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _in_format_of(x, F.silu(F.group_norm(x.to(weight.dtype), math.gcd(x.shape[1], 32), weight, bias)))


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return normfuse.instance_norm(x, weight=weight, bias=bias, activation="leaky_relu")


def _stock_instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _in_format_of(x, F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias)))


def _row_inputs(case: Case, device: str, vectors: int, residual: bool = False) -> list[Tensor]:
    shifts = (0.5, -0.5)[:vectors]
    parameters = [torch.rand(case.shape[-1], dtype=case.dtype, device=device) + shift for shift in shifts]
    tensors = [case.random(device) for _ in range(1 + residual)]
    return [value.requires_grad_() for value in (*tensors, *parameters)]


def _along_rows(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *parameters: norm(x, x.shape[-1:], *parameters, eps=1e-5)


def _added(norm: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    return lambda x, residual, *parameters: norm(x, residual, x.shape[-1:], *parameters, eps=1e-5)[0]


def _stock_added(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, residual, *parameters: norm(x + residual, x.shape[-1:], *parameters, eps=1e-5)


def _one_input(case: Case, device: str) -> list[Tensor]:
    return [case.random(device).requires_grad_()]


def _blend_inputs(case: Case, device: str) -> list[Tensor]:
    return [
        value.requires_grad_() for value in (case.random(device), case.random(device), case.random(device).sigmoid_())
    ]


def _stock_blend(a: Tensor, b: Tensor, gate: Tensor) -> Tensor:
    v = gate * a + (1 - gate) * b
    return v * torch.rsqrt((v * v).sum(-1, keepdim=True) + 1e-12)


def _loss_inputs(case: Case, device: str) -> list[Tensor]:
    return [case.random(device).requires_grad_(), case.random(device).sign_()]


OPERATORS = {
    "bn+relu": Operator(_batch_norm, _stock_batch_norm, _batch_norm_inputs, (3, 8)),
    "bn+add+relu": Operator(
        _batch_norm, _stock_batch_norm, functools.partial(_batch_norm_inputs, residual=True), (4, 10)
    ),
    "bn+relu+pool": Operator(
        _pooled, lambda *inputs: F.max_pool2d(_stock_batch_norm(*inputs), 3, 2, 1), _batch_norm_inputs, (2.25, 4.75)
    ),
    "linear+bn+relu": Operator(_linear, _stock_linear, _linear_inputs, (1, 2)),
    "linear+bn+add+relu": Operator(_linear, _stock_linear, functools.partial(_linear_inputs, residual=True), (2, 4)),
    "gn+silu": Operator(_group_norm, _stock_group_norm, _affine_inputs, (3, 8)),
    "in+leaky_relu": Operator(_instance_norm, _stock_instance_norm, _affine_inputs, (3, 8)),
    "layer_norm": Operator(
        _along_rows(normfuse.layer_norm), _along_rows(F.layer_norm), functools.partial(_row_inputs, vectors=2), (2, 5)
    ),
    "rms_norm": Operator(
        _along_rows(normfuse.rms_norm), _along_rows(F.rms_norm), functools.partial(_row_inputs, vectors=1), (2, 5)
    ),
    "add+layer_norm": Operator(
        _added(normfuse.add_layer_norm),
        _stock_added(F.layer_norm),
        functools.partial(_row_inputs, vectors=2, residual=True),
        (4, 7),
    ),
    "add+rms_norm": Operator(
        _added(normfuse.add_rms_norm),
        _stock_added(F.rms_norm),
        functools.partial(_row_inputs, vectors=1, residual=True),
        (4, 7),
    ),
    "blend": Operator(normfuse.gate_blend_normalize, _stock_blend, _blend_inputs, (4, 11)),
    "normalize": Operator(normfuse.normalize, F.normalize, _one_input, (2, 5)),
    "soft_margin": Operator(normfuse.soft_margin_loss, F.soft_margin_loss, _loss_inputs, (2, 5)),
    "leaky_relu": Operator(normfuse.leaky_relu, F.leaky_relu, _one_input, (2, 4)),
}


def _cases() -> list[Case]:
    common = [
        ("bn+relu", (256, 64, 56, 56), True),
        ("bn+relu", (256, 256, 14, 14), True),
        ("bn+relu", (256, 512, 7, 7), True),
        ("bn+add+relu", (256, 256, 56, 56), True),
        ("bn+add+relu", (256, 1024, 14, 14), True),
        ("bn+relu", (256, 64, 56, 56), False),
        ("bn+relu", (256, 512, 7, 7), False),
        ("bn+relu", (65536, 1024), False),
    ]
    cases = [Case(op, shape, dtype, last) for op, shape, last in common for dtype in (torch.float16, *HALF_AND_FULL)]
    others = [
        *(("bn+relu", shape) for shape in [(10**7, 3), (10**6, 65), (65536, 1000), (2, 1024), (64, 512)]),
        *(("bn+relu", shape) for shape in [(32, 512, 13, 13), (64, 1024, 13, 13), (128, 64, 35, 35)]),
        *(("bn+relu", (rows, 64)) for rows in (10**6, 10**7)),
        *(("blend", (2**26 // length, length)) for length in (32, 33, 128, 1001, 1536, 4096, 5000, 16383, 131072)),
        *(("normalize", (2**26 // length, length)) for length in (127, 768, 16384, 131072)),
        *((op, (count,)) for op in ("soft_margin", "leaky_relu") for count in (2**26, 2**26 + 1)),
        *((op, (64, 512)) for op in ("blend", "soft_margin", "leaky_relu")),
    ]
    cases += [
        Case("bn+relu+pool", (256, 64, 112, 112), torch.bfloat16, True),
        Case("linear+bn+relu", (802816, 256), torch.bfloat16, inner=64),
        Case("linear+bn+add+relu", (200704, 512), torch.bfloat16, inner=128),
        Case("linear+bn+relu", (65536, 1024), torch.bfloat16, inner=1024),
        Case("linear+bn+relu", (4096, 1024), torch.bfloat16, inner=1024),
        Case("linear+bn+relu", (16, 2048), torch.float32, inner=1024),
    ]
    # Those of a diffusion U-Net, an autoencoder and a 3-D U-Net, and large single samples.
    images = [(16, 128, 128), (16, 256, 128), (16, 128, 64), (16, 384, 64), (16, 256, 32), (16, 512, 32), (16, 256, 16)]
    images += [(4, 128, 256), (4, 256, 128), (4, 512, 64), (4, 512, 32), (1, 128, 1024)]
    images += [(16, 320, 64), (16, 640, 32), (16, 1280, 16)]
    volumes = [(2, 32, 128), (2, 64, 64), (2, 128, 32), (2, 256, 16), (2, 320, 8), (1, 32, 160)]
    for operator, dims, sizes in (("gn+silu", 2, images), ("in+leaky_relu", 3, volumes)):
        cases += [Case(operator, (count, width, *[side] * dims), torch.bfloat16, True) for count, width, side in sizes]
    cases += [
        Case("gn+silu", (16, 128, 128, 128), torch.bfloat16),
        Case("gn+silu", (4, 320, 128, 128), torch.float32, True),
    ]
    for operator in ("layer_norm", "rms_norm"):
        cases += [
            Case(operator, (2**25 // width + 1, width), torch.bfloat16) for width in (32, 96, 320, 768, 2048, 8192)
        ]
        cases += [Case(operator, (2**26 // width, width), torch.bfloat16) for width in (1000, 4096, 32768)]
        cases += [Case(operator, (2**25 // width, width), torch.float32) for width in (32, 768, 8192)]
    return cases + [Case(op, shape, dtype) for op, shape in others for dtype in HALF_AND_FULL]


CASES = _cases()
