"""Which convolutions the kernels can run, and one whose passes are each ours or cuDNN's."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.plan import OTHER_CONVOLUTION
from normfuse.ops.chain.spec import Conv, per_dimension
from normfuse.ops.conv.narrow import cudnn, tuning
from normfuse.ops.conv.narrow.geometry import Shape
from normfuse.ops.conv.narrow.passes import Product, WeightGradient
from normfuse.ops.conv.narrow.tuning import Pass
from normfuse.ops.layout.form import strides_of
from normfuse.ops.layout.parts.parts import column_sums
from normfuse.ops.shared.checks import have_dtype
from normfuse.ops.shared.memory import conform, extent, is_dense, row_pitch, same_places
from normfuse.runtime import backend, launch
from normfuse.runtime.compat.modes import size_hint, without_autocast
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.profiles import Profile

CUDNN_IS_FASTER = "cuDNN is faster at this shape"


def _each(value: Any, dims: int, of_image: int) -> tuple[int, ...] | None:
    """An argument for depth, height and width."""
    values = per_dimension(value, dims)
    return values and (of_image, *values)[-3:]


def read_shape(conv: Conv, x: Tensor, weight: Tensor, dtype: torch.dtype, any_layout: bool = False) -> Shape | str:
    """The convolution as the kernels see it, or why it is cuDNN's. The tensors may be a graph's example values.

    A transposed one is the input's gradient of that shape.
    """
    sizes, filters, dims = tuple(map(size_hint, x.shape)), tuple(map(size_hint, weight.shape)), x.dim() - 2
    if conv.kind == "linear" or dims not in (2, 3) or weight.dim() != x.dim() or type(conv.groups) is not int:
        return OTHER_CONVOLUTION
    taps, groups, is_transposed = (1, *filters[2:])[-3:], conv.groups, conv.kind == "conv_transpose"
    if not 3 <= taps[1] == taps[2] <= 8 or taps[0] > 3 or groups < 1 or (groups > 1 and filters[1] == 1):
        return OTHER_CONVOLUTION
    if dtype.itemsize != 2:
        return "narrow convolutions are fused in half precision only"
    stride, extra = _each(conv.stride, dims, 1), _each(conv.output_padding, dims, 0)
    is_same = conv.padding == "same" and stride == (1, 1, 1) and math.prod(taps) % 2 == 1 and not is_transposed
    named = tuple(size // 2 for size in taps[-dims:]) if is_same else 0 if conv.padding == "valid" else conv.padding
    padding = _each(named, dims, 0)
    if not (stride and extra and padding) or stride[1] != stride[2] or not {*stride} <= {1, 2}:
        return "the convolution's stride is not 1 or 2, in height and width alike"
    if _each(conv.dilation, dims, 1) != (1, 1, 1) or any(map(int.__ge__, (*padding, *extra), (*taps, *stride))):
        return "the convolution is dilated, or padded by as much as its filter"
    given = (1, *sizes[2:])[-3:]
    axes = zip(given, stride, padding, taps, extra, strict=True)
    large = (
        tuple((n - 1) * step - 2 * pad + size + more for n, step, pad, size, more in axes) if is_transposed else given
    )
    shape = Shape(sizes[0], groups, filters[1], filters[0] // groups, large, taps, stride, padding)
    fits = filters[0] % groups == 0 and sizes[1] == (filters[0] if is_transposed else filters[1] * groups)
    if not fits or min(*sizes, *filters, *large, *shape.output) < 1:
        return "the convolution's tensors are empty, or do not match"
    if not (any_layout or size_hint(x.stride(1)) == 1) or not torch.backends.cudnn.enabled:
        return "the convolution does not run channels-last"
    return shape


def own_tiles(shape: Shape, profile: Profile) -> dict[Pass, Any]:
    """The tiles of each pass that is ours."""
    if not (profile.convolutions and (backend.backend() == "triton" or tuning.is_large(shape))):
        return {}
    wanted = [one for one in Pass if tuning.beats_library(shape, one, profile)]
    return {one: tiles for one in wanted if (tiles := tuning.choose_tiles(shape, one, profile))}


def forward_pass(conv: Conv) -> Pass:
    return Pass.INPUT_GRADIENT if conv.kind == "conv_transpose" else Pass.FORWARD


def plan_convolution(
    conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, autocast: torch.dtype | None, profile: Profile
) -> "Convolution | str":
    """The launches for this call, or why it is PyTorch's. That includes every call that PyTorch would refuse."""
    dtype = autocast or x.dtype
    shape = read_shape(conv, x, weight, dtype)
    if isinstance(shape, str):
        return shape
    is_elsewhere = any(v is not None and v.device != x.device for v in (weight, bias))
    if is_elsewhere or not have_dtype(dtype, autocast, x, weight, bias):
        return "the convolution's tensors differ in dtype or device"
    dense = strides_of(x.shape, True)
    if not (suggests_channels_last(x) and (same_places(x.shape, x.stride(), dense) or row_pitch(x, dense))):
        return "the convolution does not run channels-last"
    convolution = Convolution(conv, shape, weight, dtype, profile, own_tiles(shape, profile))
    if not is_dense(weight) or (bias is not None and bias.shape != convolution.shape[1:2]):
        return "the convolution's weight is not dense, or its bias has another shape"
    if profile.needs_int64(max(extent(x), math.prod(convolution.shape))):
        return "the convolution's kernels use 32-bit offsets"
    return convolution


class Ending(NamedTuple):
    """What follows a convolution and its bias: `activation(y * scale + residual)`, with a scale only for a residual."""

    scale: float = 1.0
    activation: str | None = None
    slope: float = 0.0
    residual_first: bool = False
    """Whether the residual is the sum's first term, whose strides the sum gets."""


def cudnn_may_end(is_transposed: bool, shape: Shape, ending: Ending, device: torch.device, profile: Profile) -> bool:
    is_relu = ending.activation == "relu" and ending.scale == 1 and not is_transposed
    is_plain = shape.groups == shape.filter[0] == shape.input[0] == 1 and tuning.is_large(shape)
    return is_relu and is_plain and cudnn.has_epilogue((shape.inputs, shape.outputs), device, profile)


class Convolution:
    """Runs calls of one signature. It writes dense channels-last tensors, and reads those or slices of wider ones."""

    def __init__(
        self, conv: Conv, sizes: Shape, weight: Tensor, dtype: torch.dtype, profile: Profile, tiles: dict[Pass, Any]
    ) -> None:
        self.sizes, self.dtype, self.profile = sizes, dtype, profile
        device, dims = weight.device, weight.dim() - 2
        self._is_transposed, self._weight_strides = conv.kind == "conv_transpose", weight.stride()
        shapes = [
            (sizes.images, sizes.groups * channels, *sides[-dims:])
            for channels, sides in ((sizes.inputs, sizes.input), (sizes.outputs, sizes.output))
        ]
        self._input_shape, self.shape = shapes[:: -1 if self._is_transposed else 1]
        self._input_strides, self.strides = strides_of(self._input_shape, True), strides_of(self.shape, True)
        extra = (_each(conv.output_padding, dims, 0) or ())[-dims:]
        self._geometry = (
            sizes.stride[-dims:],
            sizes.padding[-dims:],
            (1,) * dims,
            self._is_transposed,
            extra,
            conv.groups,
        )
        steps = (*weight.stride()[:2], *(0, *weight.stride()[2:])[-3:])
        products = [
            Product(sizes, bool(one), steps, tiles[one], profile, device) if one in tiles else None
            for one in (Pass.FORWARD, Pass.INPUT_GRADIENT)
        ]
        self._forward, self._dx = products[:: -1 if self._is_transposed else 1]
        own = tiles.get(Pass.WEIGHT_GRADIENT)
        self._dweight = own and WeightGradient(sizes, steps, own, profile, device)
        self.has_forward, self.has_backward = bool(self._forward), bool(self._dx or self._dweight)
        self.splits = self._forward.splits if self._forward else 0
        """How many partial moments forward stores for each channel."""

    def _readable(self, tensor: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, int]:
        """With the elements from pixel to pixel."""
        pitch = tensor.stride() != strides and row_pitch(tensor, strides)
        if pitch and not self.profile.needs_int64(extent(tensor)):
            return tensor, pitch
        return conform(tensor, strides), tensor.shape[1]

    def _filter(self, weight: Tensor) -> Tensor:
        return conform(weight if weight.dtype == self.dtype else weight.to(self.dtype), self._weight_strides)

    def can_end(self, ending: Ending, x: Tensor, weight: Tensor, residual: Tensor | None) -> bool:
        """Whether forward has this ending in its epilogue. It may try that out on these tensors."""
        if self._forward or not cudnn_may_end(self._is_transposed, self.sizes, ending, x.device, self.profile):
            return self.has_forward
        with without_autocast():
            given = x.detach().to(self.dtype), self._filter(weight.detach()), residual
            return self._input_strides == given[0].stride() and cudnn.is_sound(*given, self._geometry[:3])

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, partials: Tensor | None = None,
        residual: Tensor | None = None, ending: Ending = Ending(),  # noqa: B008
        y: Tensor | None = None, **norm: Any,
    ) -> Tensor:  # fmt: skip
        """Only our own kernel takes moments, a slice `y` or a norm. Ask `can_end` before giving an ending."""
        if self._forward is None and not launch.is_only_compiling():
            with without_autocast():
                if ending.activation:
                    y = cudnn.convolve(x, self._filter(weight), bias, residual, self._geometry[:3])
                else:
                    y = torch.convolution(x, self._filter(weight), bias, *self._geometry)
            return conform(y, self.strides)
        y = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=x.device) if y is None else y
        if self._forward:
            scale, activation, slope, _ = ending
            gap = 0 if y.stride() == self.strides else row_pitch(y, self.strides) - self.shape[1]
            given = *self._readable(x, self._input_strides), self._filter(weight), y, bias, partials, residual
            self._forward(*given, scale, activation, slope, gap, **norm)
        return y

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: tuple[bool, bool, bool]
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias, where needed."""
        (needs_dx, needs_dweight, needs_dbias), dx, dweight, dbias = needs, None, None, None
        left = needs_dx and not self._dx, needs_dweight and not self._dweight, False
        grad = (
            (conform(dy, self.strides), dy.shape[1]) if any(left) or needs_dbias else self._readable(dy, self.strides)
        )
        if needs_dbias:
            dbias = column_sums(grad[0].movedim(1, -1).view(-1, self.shape[1]))
        if any(left) and not launch.is_only_compiling():
            given = grad[0], x, self._filter(weight)
            dx, dweight, _ = torch.ops.aten.convolution_backward(*given, None, *self._geometry, left)
            dx = conform(dx, self._input_strides) if left[0] else None
            dweight = conform(dweight.to(weight.dtype), self._weight_strides) if left[1] else None
        if needs_dx and self._dx:
            dx = torch.empty_strided(self._input_shape, self._input_strides, dtype=self.dtype, device=dy.device)
            self._dx(*grad, self._filter(weight), dx)
        if needs_dweight and self._dweight:
            source = self._readable(x, self._input_strides)
            dweight = weight.new_empty_strided(weight.shape, self._weight_strides)
            self._dweight(*((*grad, *source) if self._is_transposed else (*source, *grad)), dweight)
        return dx, dweight, dbias
