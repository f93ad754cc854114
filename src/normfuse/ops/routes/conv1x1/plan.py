"""A linear layer or a 1x1 convolution seen as (rows, K) times (K, N), and what the plans for it have in common."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request
from normfuse.ops.chain.spec import ChainSpec, Conv, per_dimension
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.after_convolution import with_its_norm
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.shared.checks import have_dtype
from normfuse.ops.shared.memory import index_map, is_dense, row_pitch
from normfuse.runtime import backend
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.launch import Launch

LIBRARY_IS_FASTER = "cuBLAS or cuDNN is faster at this shape"
_HOPPER_ONLY = "for eval-mode gradients, residual units and compilers, products are fused on Hopper GPUs only"


def _needs_hopper(spec: ChainSpec) -> bool:
    return not spec.norm.training or spec.role is not None


def why_not_1x1(conv: Any, weight: Tensor) -> str | None:
    if conv.kind == "linear":
        return None if weight.dim() == 2 else "the weight is not a matrix"
    unpadded = conv.padding in ("valid", 0) or (isinstance(conv.padding, tuple) and not any(conv.padding))
    if not (all(size == 1 for size in weight.shape[2:]) and unpadded and conv.groups == 1 and conv.kind == "conv"):
        return OTHER_CONVOLUTION
    return None if weight.dim() in (4, 5) or conv.channels_last else "the 1-D convolution's result must be contiguous"


def _obstacle(request: Request, conv: Conv, x_pitch: int) -> str | None:
    t, dtype, spatial = request.operands, request.autocast or request.operands.x.dtype, request.operands.x.dim() - 2
    is_alike = have_dtype(dtype, request.autocast, t.x, t.conv_weight, t.conv_bias)
    if reason := why_not_1x1(conv, t.conv_weight):
        return reason
    if not request.profile.convolutions or dtype == torch.float64 or not is_alike:
        return "convolutions are fused on NVIDIA GPUs only, and not in float64"
    if conv.kind == "linear" and request.differentiable and not t.conv_weight.requires_grad:
        return "a frozen linear layer does not keep its input, so the caller may overwrite it"
    if t.conv_bias is not None and t.conv_bias.shape != t.conv_weight.shape[:1]:
        return "the linear layer's bias broadcasts"
    # With one channel, the strides do not tell the format.
    if not ((x_pitch or t.x.movedim(1, -1).is_contiguous()) and is_dense(t.conv_weight)) or (
        spatial and t.x.shape[1] == 1
    ):
        return "the convolution's input is not dense and channels-last"
    geometry = ((conv.stride, 1), (0 if conv.padding == "valid" else conv.padding, 0), (conv.dilation, 1))
    if spatial and not all(per_dimension(value, spatial, least) for value, least in geometry):
        return "the stride, padding or dilation is not an integer for each dimension"
    return None


class Conv1x1Plan(Plan):
    name: ClassVar[str]
    """As `tuning.choose_route` and `tuning.only_route` call it."""
    is_checked_whole = True
    reads_slices: ClassVar[bool] = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        x, weight, conv = request.operands.x, request.operands.conv_weight, self.spec.conv
        assert conv is not None
        (self.n, self.k), spatial = weight.shape[:2], x.dim() - 2
        steps = per_dimension(conv.stride, spatial, 1) or ()
        read = x.detach()[(slice(None), slice(None), *(slice(None, None, step) for step in steps))]
        places = index_map(read, [*range(x.dim() - 1, 1, -1), 0])
        self.x_pitch = self._slice_pitch(request) or self.k
        self.index_map = tuple(value if index % 2 else value // self.x_pitch for index, value in enumerate(places))
        """Finds the input's row for each row of the output."""
        self.shape = (x.shape[0], self.n, *read.shape[2:])
        self.rows, self.input_rows = math.prod(self.shape) // self.n, x.numel() // self.k
        self.sizes = tuning.Shape(self.rows, self.k, self.n, self.dtype.itemsize)
        self.input_strides, self.weight_strides, self.weight_dtype = x.stride(), weight.stride(), weight.dtype
        self.channels_last = not spatial or conv.channels_last or any(map(suggests_channels_last, (x, weight)))
        self.strides = strides_of(self.shape, self.channels_last)

    @classmethod
    def _slice_pitch(cls, request: Request) -> int:
        x = request.operands.x
        may_be = cls.reads_slices and x.dim() > 2 and request.autocast in (None, x.dtype)  # A slice's cast is dense.
        return row_pitch(x, strides_of(x.shape, True)) if may_be else 0

    @classmethod
    def if_possible(cls, request: Request) -> "Conv1x1Plan | Declined":
        spec, t = request.spec, request.operands
        if reason := _obstacle(request, spec.conv, cls._slice_pitch(request)):  # type: ignore[arg-type]
            return Declined(reason)
        plan = cls(request)
        if not plan.channels_last and math.prod(plan.shape[2:]) > 1:
            return Declined("the convolution's output would not be channels-last")
        if plan.profile.needs_int64(max(plan.input_rows * plan.x_pitch, math.prod(plan.shape))):
            return Declined("the convolution's kernels use 32-bit offsets")
        return with_its_norm(plan, t)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        spec, plan = request.spec, cls.if_possible(request)
        if isinstance(plan, Declined):
            return plan
        if not plan.profile.fused_products and (request.traced or _needs_hopper(spec)):
            return Declined(_HOPPER_ONLY)
        rule = tuning.choose_symbolic_route if request.traced else tuning.choose_route
        chosen = rule(plan.sizes, plan.training, plan.differentiable, spec.residual or spec.role is not None)
        chosen = chosen if plan.profile.fused_products else tuning.without_hopper(chosen, plan.sizes)
        return plan if chosen == cls.name and plan.serves(request) else Declined(LIBRARY_IS_FASTER)

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        reason, sizes = why_not_1x1(spec.conv, weight), (y.numel(), x.shape[1], y.shape[1])
        is_hopper = backend.expected_profile(x.device).fused_products
        if _needs_hopper(spec) and not is_hopper:
            return reason or _HOPPER_ONLY
        if reason or not all(type(size) is int for size in sizes):
            return reason
        shape = tuning.Shape(sizes[0] // max(sizes[2], 1), *sizes[1:], y.dtype.itemsize)
        chosen = tuning.choose_route(shape, spec.norm.training, differentiable, True)
        chosen = chosen if is_hopper else tuning.without_hopper(chosen, shape)
        return None if chosen == cls.name else LIBRARY_IS_FASTER

    def serves(self, request: Request) -> bool:
        """Whether the route can run this call, where the rules choose it."""
        return True

    def new_input_gradient(self, x: Tensor) -> Tensor:
        return torch.empty_like(x) if self.input_rows == self.rows else torch.zeros_like(x)

    def scratch(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty_strided((size,), (1,), dtype=dtype, device=self.device)

    def launch(self, kernel: Any, programs: int, warps: int, **fixed: Any) -> Launch:
        """`fixed` need not repeat what the plan itself says."""
        known = {
            "rows": self.rows,
            "pixels": self.rows // self.shape[0] if self.spec.drop_path else None,
            "index_map": self.index_map,
            "K": self.k,
            "N": self.n,
            "STEP_N": self.weight_strides[0],
            "STEP_K": self.weight_strides[1],
            "TRAINING": self.training,
            "ACTIVATION": self.activation,
            "DEPENDENT": self.profile.dependent_launch,
        }
        fixed = {name: value for name, value in known.items() if name in kernel.arg_names} | fixed
        return Launch(kernel, self.profile, self.device, programs=programs, warps=warps, tile=1, double=False, **fixed)
