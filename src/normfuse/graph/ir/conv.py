"""Reads a convolution or a linear layer from any of its spellings."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph.ir.operators import targets
from normfuse.ops.chain.spec import Conv, literal
from normfuse.ops.conv.convolve import convolve
from normfuse.runtime.compat.fx import example_value

_TENSORS = ("input", "weight", "bias")
_CONV = "conv", (*_TENSORS, "stride", "padding", "dilation", "groups")
_TRANSPOSED = "conv_transpose", (*_TENSORS, "stride", "padding", "output_padding", "groups", "dilation")
_SPELLINGS: dict[Any, tuple[Any, tuple[str, ...]]] = {
    F.linear: ("linear", _TENSORS),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED),
    **dict.fromkeys(targets("matmul mm"), ("linear", ("input", "matrix"))),
    **dict.fromkeys(targets("addmm"), ("linear", ("bias", "input", "matrix"))),
}


class Convolution(NamedTuple):
    node: Node
    x: Any
    weight: Any
    bias: Any
    conv: Conv
    method: str = "library"
    weight_is_matrix: bool = False
    """Whether the weight is (K, N), as in `x @ W`."""

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in, and so what autocast would cast its operands to."""
        return example_value(self.node).dtype

    @property
    def dims(self) -> int:
        return example_value(self.x).dim() - 2

    def set_bias(self, bias: Node | None) -> None:
        if "bias" in self.node.kwargs:
            return self.node.update_kwarg("bias", bias)
        self.node.update_arg(_TENSORS.index("bias"), bias)

    def rewrite(self, **changes: Any) -> None:
        """Makes its node one of `convolve`."""
        new = self._replace(**changes)
        self.node.target, self.node.kwargs = convolve, {}
        self.node.args = new.x, new.weight, new.bias, tuple(new.conv), new.method


def read(node: Node) -> Convolution | None:
    """Only one whose stride, padding and so on are fixed."""
    if node.target is convolve:
        x, weight, bias, conv, method = node.args[:5]
        return Convolution(node, x, weight, bias, Conv(*conv), method)  # type: ignore[arg-type, misc]
    kind, names = _SPELLINGS.get(node.target, (None, ()))
    named: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    if kind is None or len(node.args) > len(names) or not named.keys() <= set(names):
        return None
    x, weight, bias, matrix = (named.pop(name, None) for name in (*_TENSORS, "matrix"))
    if not set(node.all_input_nodes) <= {x, weight, bias, matrix}:
        return None
    return Convolution(node, x, weight or matrix, bias, Conv(*literal(Conv(kind, **named))), "library", bool(matrix))
