"""The batch norm route: the chains that it takes, and their output's strides."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined, Deferred, Plan, Request, Saved, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.normalizer import Normalizer, NormSaved, saves_mask
from normfuse.ops.shared.memory import dense_strides, miniature
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.plans import accumulator

_ENDING = "drop_path residual activation prelu dtype fork fork_dtype destination"


def output_strides(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    """The strides of PyTorch's output for `x`."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    is_both = x.is_contiguous() and suggests_channels_last(x)  # With one channel, or one pixel.
    if not is_both and (x.is_contiguous() or x.is_contiguous(memory_format=channels_last)):
        return x.stride()
    # For other strides it depends on the device and on whether cuDNN takes the call, so ask with a miniature.
    small = miniature(x, x.device)
    ones = next((tensor for tensor in (weight, bias) if tensor is not None), x).new_ones(small.shape[1])
    output = F.batch_norm(small, ones, ones, None if weight is None else ones, None if bias is None else ones)
    return strides_of(x.shape, suggests_channels_last(output)) if is_both else dense_strides(x.shape, output.stride())


def chain_strides(spec: ChainSpec, t: Operands) -> tuple[int, ...]:
    """Of the output of a chain with no convolution."""
    if spec.keeps_order:
        return dense_strides(t.x.shape, t.x.stride())
    keeps_format = spec.norm.row.keeps_format(t.x.device)
    return output_strides(t.x, t.weight, t.bias) if keeps_format else strides_of(t.x.shape, False)


class BatchNormPlan(Plan):
    takes = (
        Takes("batch", f"training eval synchronized pre_activation {_ENDING}"),
        Takes("batch pre_activation input_bias", f"training eval {_ENDING}"),
        Takes("eval", f"frozen_batch float32_out instance {_ENDING}"),
        Takes("batch eval input_bias", _ENDING),
        Takes("identity eval", "residual activation destination"),
        Takes("batch sliced", "training eval synchronized residual activation"),
        Takes("batch passes_input", "training eval synchronized activation"),
        Takes("batch deferred", "training eval"),
        Takes("batch adds_deferred residual", "training eval activation fork"),
    )
    saved_type, description = NormSaved, "batch norm"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        t, row = request.operands, self.spec.norm.row
        self.shape = t.x.shape
        self.strides = chain_strides(self.spec, t)
        self.takes_slices = not request.traced and self.spec.role is None
        self._x_pitch, self._world = self.pitch(t.x), t.group.size() if t.group else 1
        self.input_strides = t.x.stride() if self._x_pitch else self.strides
        self.saves_input = not row.is_frozen or activations.is_smooth(self.activation)
        if request.traced and saves_mask(self):
            from torch.fx.experimental.symbolic_shapes import statically_known_true as known

            # The layout may depend on sizes that are not known yet, but its vectors are at least this long.
            positions = self.strides[1] if self.shape[1] > 1 else 1
            unit = self.shape[1] if known(positions == 1) else positions
            self.mask_size = t.x.numel() // next(size for size in (8, 4, 2, 1) if known(unit % size == 0))

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        plan, x = cls(request), request.operands.x
        reason = plan.why_not_added(request.operands.residual)
        if request.spec.drop_path and plan.strides[0] * len(x) != x.numel() and len(x) > 1:
            reason = "the samples do not lie one after another"
        spec = request.spec
        if request.differentiable and (spec.norm.kind == "identity" or (spec.input_bias and not spec.pre_activation)):
            reason = "the kernels have this chain only without gradients"
        return Declined(reason) if reason else plan

    def build(self) -> None:
        norm = Normalizer(self, self._x_pitch, self._world)
        self.forward, self.backward, self.mask = norm.forward, norm.backward, norm.mask  # type: ignore[method-assign]
        self.description = norm.description

    def allocate(self) -> tuple[Any, Saved]:
        is_deferred = self.spec.role == "deferred"
        table = torch.empty(4, self.shape[1], dtype=accumulator(self.dtype), device=self.device)
        mask = torch.empty(self.mask_size, dtype=torch.uint8, device=self.device) if saves_mask(self) else None
        return None if is_deferred else self.new_output(), (table if self.differentiable or is_deferred else None, mask)

    def defer(self, t: Operands, saved: Saved) -> Result:
        return Result(t.x.detach(), deferred=Deferred(t.x, saved.table))

    def accepts(self, deferred: Plan) -> bool:
        return deferred.spec.conv is None and super().accepts(deferred)
