"""The passes around a convolution's ending that no convolution's kernel makes. They are chains along rows."""

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow.convolution import Convolution, Ending
from normfuse.ops.routes.rows.plan import RowsPlan, RowsSaved


def reference(y: Tensor, residual: Tensor | None, ending: Ending) -> Tensor:
    if residual is not None:
        y = y if ending.scale == 1 else y * ending.scale
        y = residual + y if ending.residual_first else y + residual
    return activations.reference(y, ending.activation, ending.slope)


def shows_its_mask(activation: str | None, slope: float) -> bool:
    """Whether the activation's result tells where it passed the gradient, so that its input need not be stored."""
    return activation == "relu" or (activation == "leaky_relu" and slope > 0)


class Unmasking:
    """Takes a gradient back through such an activation, and sums it for the bias."""

    def __init__(self, convolution: Convolution, ending: Ending, device: torch.device) -> None:
        like = torch.empty(1, dtype=convolution.dtype, device=device).expand(convolution.shape).movedim(1, -1)
        spec = ChainSpec(Norm("no", True), activation=ending.activation, held_bias=True)
        self._plan, self._slope = RowsPlan(Request(spec, Operands(like), convolution.profile, True)), ending.slope
        self._plan.build()

    def __call__(self, grad: Tensor, out: Tensor, needs_bias: bool) -> tuple[Tensor, Tensor | None]:
        """Both tensors are dense and channels-last."""
        bias = out.new_empty(out.shape[1]) if needs_bias else None
        t, needs = (
            Operands(out.movedim(1, -1), held_bias=bias, slope=self._slope),
            Gradients(True, held_bias=needs_bias),
        )
        found = self._plan.backward(grad.movedim(1, -1), None, t, RowsSaved(None, None), needs)
        return found.x.movedim(-1, 1), found.held_bias
