"""Which convolutions run channels-last, and with how many channels. From `tools/sweep_layout.py` on Hopper GPUs."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph.passes.layout import examples
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.layout import wrappers
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime import backend, profiles
from normfuse.runtime.compat.cuda import convolves_in_tf32
from normfuse.runtime.compat.fx import example_value

MOVED = "runs channels-last"
"""Marks the node of a convolution that is contiguous in eager, or of the chain that took it in."""
MOST_EXACT_CHANNELS = 15
"""Up to here cuDNN has exact float32 kernels for contiguous input, and they are about as fast as its TF32 ones."""
_FORWARD = (F.conv1d, F.conv2d, F.conv3d, wrappers.conv1d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, wrappers.conv_transpose1d)


class Convolution(NamedTuple):
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    groups: int
    transposed: bool

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in, and so what autocast would cast its operands to."""
        return example_value(self.node).dtype

    @property
    def dims(self) -> int:
        return len(examples.shape(self.x)) - 2

    @property
    def channels(self) -> tuple[int, int]:
        """Of its input and its output."""
        first, second = examples.shape(self.weight)[:2]
        return (first, second * self.groups) if self.transposed else (second * self.groups, first)


def read_convolution(node: Node) -> Convolution | None:
    """Only one of a batch, with plain tensors and fixed arguments."""
    if node.op != "call_function" or node.target not in (*_FORWARD, *_TRANSPOSED):
        return None
    named: dict[str, Any] = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | node.kwargs
    groups: Any = node.args[6] if len(node.args) > 6 else named.get("groups", 1)
    tensors = [named[name] for name in ("input", "weight", "bias") if named.get(name) is not None]
    if sorted(tensors) != sorted(node.all_input_nodes) or not all(map(examples.is_floating, (node, *tensors))):
        return None
    if len({len(examples.shape(value)) for value in (node, *tensors[:2])}) > 1:
        return None
    return Convolution(node, tensors[0], tensors[1], named.get("bias"), groups, node.target in _TRANSPOSED)


def chooses_layouts(device: torch.device) -> bool:
    """A graph on the CPU is the interpreter's or `explain`'s, and both stand for a GPU."""
    name = profiles.requested_profile() or profiles.native_profile("cuda" if device.type == "cpu" else device.type)
    return name is not None and profiles.PROFILES[name].channels_last


def prefers_channels_last(conv: Convolution) -> bool:
    on_tensor_cores = conv.dtype.itemsize == 2 or (conv.dtype == torch.float32 and convolves_in_tf32())
    if not chooses_layouts(example_value(conv.node).device):
        return False
    if backend.backend() == "auto" and not (on_tensor_cores and torch.backends.cudnn.enabled):
        return False
    width, outputs = (count // conv.groups for count in conv.channels)
    is_narrow = conv.groups == 1 and (outputs if conv.transposed else width) <= MOST_EXACT_CHANNELS
    if is_narrow and conv.dtype == torch.float32 and convolves_in_tf32():
        return False
    if conv.groups == 1 or width != outputs or conv.transposed:
        return conv.groups == 1
    # For other widths cuDNN transposes each group, and depthwise in 3-D it takes fifty times as long.
    has_kernels = width & (width - 1) == 0 or (conv.dtype == torch.float32 and width % 4 == 0)
    return (has_kernels and (width >= 8 or (width != 2 and conv.dims < 3))) or is_regrouped(conv)


def is_regrouped(conv: Convolution) -> bool:
    """Whether, in channels-last, its groups are widened to what cuDNN has kernels for."""
    width, outputs = (count // conv.groups for count in conv.channels)
    suits = conv.groups > 1 and not conv.transposed and grouped.suits(width, outputs, conv.dims, conv.dtype)
    return suits and chooses_layouts(example_value(conv.node).device)


def padded_channels(conv: Convolution, copies_input: bool, copies_output: bool) -> tuple[int, int]:
    """For a channels-last convolution: the channels of input and output with which cuDNN is fastest.

    Padding a side that is copied anyway is free. Elsewhere it costs a pass in each direction.
    """
    inputs, outputs = conv.channels
    if conv.groups > 1 or conv.dtype.itemsize > 2:
        return inputs, outputs
    taps = math.prod(examples.shape(conv.weight)[2:])
    worth_passes = taps > 1 and min(inputs, outputs) > 16 and (inputs | outputs) % 2 == 1
    if worth_passes or (copies_input and (conv.dims < 3 or taps > 27)):
        inputs = cdiv(inputs, 8) * 8
    if worth_passes or (copies_output and (conv.dims < 3 or taps == 1)):
        outputs = cdiv(outputs, 8) * 8
    return inputs, outputs
