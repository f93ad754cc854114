"""A depthwise convolution's launches, and which convolutions they can run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.plan import OTHER_CONVOLUTION
from normfuse.ops.chain.spec import Conv, per_dimension
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.tuning import Pass, Shape, Tiles
from normfuse.ops.shared.checks import CAST_BY_AUTOCAST, have_dtype
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile


def _pair(value: Any, dims: int, of_signal: int) -> tuple[int, int] | None:
    """An argument for rows and columns. `of_signal` is what a 1-D convolution has for its one row."""
    values = per_dimension(value, dims)
    return (values[0] if dims == 2 else of_signal, values[-1]) if values else None


def read_shape(conv: Conv, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Shape | str:
    """The convolution as the kernels see it, or why it is cuDNN's. The tensors may be a graph's example values."""
    sizes, filters, dims = tuple(map(size_hint, x.shape)), tuple(map(size_hint, weight.shape)), x.dim() - 2
    grouped = conv.kind == "conv" and type(conv.groups) is int and conv.groups > 1 and weight.dim() == x.dim() > 2
    if not grouped or (sizes[1], *filters[:2]) != (conv.groups, conv.groups, 1):
        return OTHER_CONVOLUTION
    if dims > 2 or filters[-1] not in tuning.FILTERS or filters[2] != filters[-1]:
        return "the depthwise filter is not 3, 5 or 7 wide, and square or 1-D"
    size, stride = filters[-1], _pair(conv.stride, dims, 1)
    if not stride or stride[1] not in tuning.STRIDES or (dims == 2 and stride[0] != stride[1]):
        return "the depthwise convolution's stride is not 1 or 2 in each dimension alike"
    named: dict[Any, int] = {"valid": 0, "same": size // 2 if stride[1] == 1 else -1}
    padding = _pair(named.get(conv.padding) if isinstance(conv.padding, str) else conv.padding, dims, 0)
    if not padding or max(padding) > size or _pair(conv.dilation, dims, 1) != (1, 1):
        return "the depthwise convolution is dilated, or padded by more than its filter"
    if dtype not in CAST_BY_AUTOCAST:
        return "depthwise convolutions are not fused in float64"
    if dims == 1 and not conv.channels_last:
        return "the 1-D convolution's result must be contiguous"
    if size_hint(x.stride(1)) != 1:
        return "the convolution's input is not dense and channels-last"
    rows = (sizes[2], size) if dims == 2 else (1, 1)
    shape = Shape(sizes[0], sizes[1], (rows[0], sizes[-1]), (rows[1], size), stride, padding, dtype.itemsize)
    if min(*shape.output, *sizes) < 1:
        return "the convolution's input or output is empty"
    return shape if backend.backend() == "triton" or tuning.beats_library(shape) else "cuDNN is faster at this shape"


def plan_convolution(
    conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, autocast: torch.dtype | None, profile: Profile
) -> "Convolution | str":
    """The launches for this call, or why it is cuDNN's. That includes every call that PyTorch would refuse."""
    dtype = autocast or x.dtype
    shape = read_shape(conv, x, weight, dtype)
    if isinstance(shape, str):
        return shape
    if not profile.convolutions:
        return "depthwise convolutions are fused on NVIDIA GPUs only"
    is_elsewhere = any(v is not None and v.device != x.device for v in (weight, bias))
    if is_elsewhere or not have_dtype(dtype, autocast, x, weight, bias):
        return "the convolution's tensors differ in dtype or device"
    if not x.movedim(1, -1).is_contiguous():
        return "the convolution's input is not dense and channels-last"
    if not weight.is_contiguous() or (bias is not None and bias.shape != weight.shape[:1]):
        return "the convolution's weight is not contiguous, or its bias has another shape"
    channels_last = conv.channels_last or any(map(suggests_channels_last, (x, weight)))
    # For an image of one pixel, which is in both formats, PyTorch's backends disagree.
    is_sure = conv.channels_last or (channels_last and not x.is_contiguous())
    if not is_sure and math.prod(shape.output) > 1:
        return "the convolution's output might not be channels-last"
    convolution = Convolution(shape, x.dim() - 2, dtype, x.device, profile, channels_last)
    if profile.needs_int64(max(x.numel(), math.prod(convolution.shape))):
        return "the convolution's kernels use 32-bit offsets"
    return convolution


class Normalized(NamedTuple):
    """The batch norm and activation after a convolution, once their parameters' gradients are known."""

    y: Tensor
    table: Tensor
    gamma: Tensor
    dgamma: Tensor
    dbeta: Tensor
    slope: float
    activation: str | None


class Walk(NamedTuple):
    splits: int
    """Programs for each block of channels."""
    share: int
    """The rows that each takes."""
    strips: int


class Convolution:
    """Runs calls of one signature. Activations are dense and channels-last, and parameters contiguous."""

    def __init__(
        self, sizes: Shape, dims: int, dtype: torch.dtype, device: torch.device, profile: Profile,
        channels_last: bool = True, tiles: Sequence[Tiles] = (),
    ) -> None:  # fmt: skip
        """`tiles`, one for each of `tuning.Pass`, take the place of the rules'."""
        self.sizes, self.dtype, self.device, self.profile = sizes, dtype, device, profile
        self.shape = (sizes.images, sizes.channels, *sizes.output[-dims:])
        self.strides = strides_of(self.shape, channels_last)
        self._fraction = sizes.channels / math.prod(self.shape)
        self._tiles = tiles or [tuning.choose_tiles(sizes, one) for one in Pass]
        self._forward: Launch | None = None
        self._backward: dict[tuple[tuple[bool, bool, bool], Pass], tuple[Launch, Launch]] = {}
        self._walks = [self._walk(one) for one in Pass]
        self.splits = self._walks[Pass.FORWARD].splits
        """How many partial moments forward stores for each channel."""

    def _walk(self, which: Pass) -> Walk:
        sizes, tiles = self.sizes, self._tiles[which]
        rows, columns = sizes.output
        if which != Pass.FORWARD:  # Its walk covers the input too.
            rows, columns = map(max, sizes.output, map(cdiv, sizes.input, sizes.stride))
        strips = 32 * tuning.WARPS * tiles.vector // tiles.block
        groups = cdiv(sizes.images * cdiv(columns, tiles.columns), strips)
        programs = tiles.per_core * self.profile.cores // cdiv(sizes.channels, tiles.block)
        overlap = (sizes.filter[0] - 1) // sizes.stride[0]
        share = tuning.choose_share(groups, rows, programs, overlap)
        return Walk(cdiv(groups * rows, share), share, strips)

    def _launch(self, kernel: Any, which: Pass, **own: Any) -> Launch:
        sizes, tiles, (splits, share, strips) = self.sizes, self._tiles[which], self._walks[which]
        launch = Launch(
            kernel, self.profile, self.device, programs=splits * cdiv(sizes.channels, tiles.block),
            warps=tuning.WARPS, tile=strips * tiles.block, double=False,
            images=sizes.images, height=sizes.input[0], width=sizes.input[1], out_height=sizes.output[0],
            out_width=sizes.output[1], vectors=sizes.channels // tiles.vector, share=share,
            FILTER_Y=sizes.filter[0], FILTER_X=sizes.filter[1], STRIDE_Y=sizes.stride[0], STRIDE_X=sizes.stride[1],
            PAD_Y=sizes.padding[0], PAD_X=sizes.padding[1], VECTOR=tiles.vector, COLUMNS=tiles.columns, STRIPS=strips,
            BLOCK=tiles.block, STAGES=tiles.stages, DEPENDENT=self.profile.dependent_launch, **own,
        )  # fmt: skip
        # With more registers, some programs would wait for a second wave.
        launch.options["maxnreg"] = min(2048 // (tuning.WARPS * tiles.per_core) // 8 * 8, 255)
        return launch

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, partials: Tensor | None = None,
        activation: str | None = None, **norm: Any,
    ) -> Tensor:  # fmt: skip
        """All calls must have the same epilogue."""
        if self._forward is None:
            from normfuse.ops.routes.depthwise.kernels import depthwise_forward_kernel

            self._forward = self._launch(depthwise_forward_kernel, Pass.FORWARD, ACTIVATION=activation)
        y = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        self._forward(x=x, weight=weight, bias=bias, y=y, partials=partials, **norm)
        return y

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: tuple[bool, bool, bool], norm: Normalized | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias, where needed. The last has the weight's dtype.

        With `norm`, `dy` is the gradient after that, and the bias needs none.
        """
        which = Pass.BACKWARD if norm is None else Pass.THROUGH_NORM
        walk, add_up = self._backward.get((needs, which)) or self._plan_backward(needs, which, norm and norm.activation)
        (needs_dx, needs_dweight, needs_dbias), partials = needs, None
        dx = torch.empty_like(x) if needs_dx else None
        if needs_dweight or needs_dbias:
            size = self._walks[which].splits * self._columns(needs_dbias)
            partials = torch.empty_strided((size,), (1,), dtype=torch.float32, device=self.device)
        after = {"slope": 0.0, "fraction": 0.0} if norm is None else norm._asdict() | {"fraction": self._fraction}
        after.pop("activation", None)
        walk(dy=dy, x=x, weight=weight, dx=dx, partials=partials, **after)
        dweight = torch.empty_like(weight) if needs_dweight else None
        dbias = weight.new_empty(self.sizes.channels) if needs_dbias else None
        if partials is not None:
            add_up(partials=partials, dweight=dweight, dbias=dbias)
        return dx, dweight, dbias

    def _columns(self, bias: bool) -> int:
        return (math.prod(self.sizes.filter) + bias) * self.sizes.channels

    def _plan_backward(self, needs: tuple[bool, bool, bool], which: Pass, activation: Any) -> tuple[Launch, Launch]:
        from normfuse.ops.routes.depthwise.kernels_backward import depthwise_backward_kernel, depthwise_sum_kernel

        *_, bias = needs
        splits, columns = self._walks[which].splits, self._columns(bias)
        depth, block = (16, 128) if splits <= 48 else (128, 16)
        add_up = Launch(
            depthwise_sum_kernel, self.profile, self.device, programs=cdiv(columns, block), warps=4,
            tile=depth * block, double=False,
            splits=splits, channels=self.sizes.channels, taps=math.prod(self.sizes.filter), columns=columns,
            BLOCK_SPLITS=depth, BLOCK=block, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip
        walk = self._launch(depthwise_backward_kernel, which, BIAS=int(bias), ACTIVATION=activation)
        self._backward[needs, which] = walk, add_up
        return walk, add_up
