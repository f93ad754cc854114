"""Which convolutions run channels-last, and with how many channels. From `tools/sweep_layout.py` on Hopper GPUs."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph.passes.layout import examples
from normfuse.ops.layout import library
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime import backend, profiles
from normfuse.runtime.compat.cuda import convolves_in_tf32
from normfuse.runtime.compat.fx import example_value

MOVED = "runs channels-last"
"""Marks the node of a convolution that is contiguous in eager, or of the chain that took it in."""
_FORWARD = (F.conv1d, F.conv2d, F.conv3d, library.conv1d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, library.conv_transpose1d)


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
    inputs, outputs = (count // conv.groups for count in conv.channels)
    return conv.groups == 1 or (inputs == outputs and inputs in (1, 4, 8, 16, 32))


def padded_channels(conv: Convolution) -> tuple[int, int]:
    """For a channels-last convolution: the channels of input and output with which cuDNN uses the tensor cores."""
    unit = max(16 // conv.dtype.itemsize, 4)
    inputs, outputs = conv.channels
    if conv.groups > 1 or len(examples.shape(conv.x)) < 5:
        return inputs, outputs
    return cdiv(inputs, unit) * unit, cdiv(outputs, unit) * unit
