"""Which convolutions run channels-last, and with how many channels. From `tools/sweep_layout.py` on Hopper GPUs."""

import math

import torch
from torch.fx import Node

from normfuse.graph.ir.conv import Convolution, read
from normfuse.graph.passes.layout import examples
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.narrow import tuning
from normfuse.ops.conv.narrow.convolution import forward_pass, own_tiles, read_shape
from normfuse.ops.conv.narrow.geometry import Shape
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime import backend, profiles
from normfuse.runtime.compat.cuda import convolves_in_tf32
from normfuse.runtime.compat.fx import example_value

MOVED = "runs channels-last"
"""Marks the node of a convolution that is contiguous in eager, or of the chain that took it in."""
ANY_STRIDES = "may have any strides"
"""Marks every node whose value is contiguous in eager, and moved to channels-last."""
WANTED = "the user wants channels-last"
ADDS_BIAS_APART = "adds its bias apart"
"""Marks a rewritten convolution that would add its bias in a pass of its own, as the library does."""
MOST_EXACT_CHANNELS = 15
"""Up to here cuDNN has exact float32 kernels for contiguous input, and they are about as fast as its TF32 ones."""


def read_convolution(node: Node) -> Convolution | None:
    """Only one of a batch with plain tensors, which the library runs."""
    call = read(node)
    if call is None or call.conv.kind == "linear" or call.method != "library":
        return None
    tensors = [value for value in (call.x, call.weight, call.bias) if value is not None]
    plain = len(tensors) == len(node.all_input_nodes) and all(map(examples.is_floating, (node, *tensors)))
    return call if plain and len({len(examples.shape(value)) for value in (node, call.x, call.weight)}) == 1 else None


def channels(conv: Convolution, groups: int = 1) -> tuple[int, int]:
    """Of its input and its output, or of one of that many equal parts."""
    first, second = examples.shape(conv.weight)[:2]
    both = first // groups, second * conv.conv.groups // groups
    return both if is_transposed(conv) else both[::-1]


def is_transposed(conv: Convolution) -> bool:
    return conv.conv.kind == "conv_transpose"


def chooses_layouts(device: torch.device) -> bool:
    """A graph on the CPU is the interpreter's or `explain`'s, and both stand for a GPU."""
    name = profiles.requested_profile() or profiles.native_profile("cuda" if device.type == "cpu" else device.type)
    return name is not None and profiles.PROFILES[name].channels_last


def prefers_channels_last(conv: Convolution) -> bool:
    on_tensor_cores = conv.dtype.itemsize == 2 or (conv.dtype == torch.float32 and convolves_in_tf32())
    gains = backend.backend() != "auto" or (on_tensor_cores and torch.backends.cudnn.enabled)
    if WANTED not in conv.node.meta and not (gains and chooses_layouts(example_value(conv.node).device)):
        return False
    width, outputs = channels(conv, conv.conv.groups)
    is_narrow = conv.conv.groups == 1 and (outputs if is_transposed(conv) else width) <= MOST_EXACT_CHANNELS
    if is_narrow and conv.dtype == torch.float32 and convolves_in_tf32():
        return False
    if conv.conv.groups > 1 and len(narrow_passes(conv, any_layout=True)) == len(tuning.Pass):
        return True
    if conv.conv.groups == 1 or width != outputs or is_transposed(conv):
        return conv.conv.groups == 1
    if width == 1 and WANTED not in conv.node.meta and _is_slow_depthwise(conv):
        return False
    # For other widths cuDNN transposes each group, and depthwise in 3-D it takes fifty times as long.
    has_kernels = width & (width - 1) == 0 or (conv.dtype == torch.float32 and width % 4 == 0)
    return (has_kernels and (width >= 8 or (width != 2 and conv.dims < 3))) or is_regrouped(conv)


def _is_slow_depthwise(conv: Convolution) -> bool:
    """In channels-last, cuDNN takes two to six times as long for these 2-D filters.

    For an image of 2x2 pixels, it launches a kernel for each channel.
    """
    dilation = conv.conv.dilation if isinstance(conv.conv.dilation, tuple) else (conv.conv.dilation,)
    side = min(examples.shape(conv.weight)[2:])
    is_tiny = examples.shape(conv.x)[2:] == (2, 2)
    return conv.dims == 2 and (is_tiny or max(dilation) > 1 or side >= (13 if conv.dtype.itemsize == 2 else 9))


def is_regrouped(conv: Convolution) -> bool:
    """Whether, in channels-last, its groups are widened to what cuDNN has kernels for."""
    width, outputs = channels(conv, conv.conv.groups)
    suits = conv.conv.groups > 1 and not is_transposed(conv) and grouped.suits(width, outputs, conv.dims, conv.dtype)
    return suits and chooses_layouts(example_value(conv.node).device)


def narrow_shape(conv: Convolution, any_layout: bool = False) -> Shape | None:
    """As our kernels see it, if they can."""
    shape = read_shape(conv.conv, example_value(conv.x), example_value(conv.weight), conv.dtype, any_layout)
    return None if isinstance(shape, str) or not chooses_layouts(example_value(conv.node).device) else shape


def narrow_passes(conv: Convolution, any_layout: bool = False) -> set[tuning.Pass]:
    """Those that our kernels would run."""
    shape, device = narrow_shape(conv, any_layout), example_value(conv.node).device
    return set(own_tiles(shape, backend.expected_profile(device))) if shape else set()


def wants_fourth_channel(conv: Convolution) -> bool:
    shape = None if is_transposed(conv) else narrow_shape(conv)
    return shape is not None and tuning.wants_fourth_channel(shape) and tuning.Pass.FORWARD in narrow_passes(conv)


def padded_channels(conv: Convolution, copies_input: bool, copies_output: bool) -> tuple[int, int]:
    """For a channels-last convolution: the channels of input and output with which it is fastest.

    Padding a side that is copied anyway is free. Elsewhere it costs a pass in each direction.
    """
    inputs, outputs = channels(conv)
    if wants_fourth_channel(conv):
        return 4, outputs
    if conv.conv.groups > 1 or conv.dtype.itemsize > 2 or forward_pass(conv.conv) in narrow_passes(conv):
        return inputs, outputs
    taps = math.prod(examples.shape(conv.weight)[2:])
    worth_passes = taps > 1 and min(inputs, outputs) > 16 and (inputs | outputs) % 2 == 1
    if worth_passes or (copies_input and (conv.dims < 3 or taps > 27)):
        inputs = cdiv(inputs, 8) * 8
    if worth_passes or (copies_output and (conv.dims < 3 or taps == 1)):
        outputs = cdiv(outputs, 8) * 8
    return inputs, outputs
