"""What the dispatcher asks of a route, and what a route answers."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.shared.memory import conform, row_pitch, same_places
from normfuse.runtime.profiles import Profile

Saved = Any
"""A route's `saved_type`: what forward saves beside its inputs. Its `table` starts: mean, invstd, scale, bias."""


class Takes(NamedTuple):
    """Chains that have all of `needs`, and no other `ChainSpec.features` than `allows`. Both are lists of words.

    The word "destination" says that it writes to a slice, and "sliced" that it reads one.
    """

    needs: str
    allows: str

    def holds(self, features: frozenset[str]) -> bool:
        needed = set(self.needs.split())
        return needed <= features <= {*needed, *self.allows.split(), "keeps_order"}


class Request(NamedTuple):
    """A call to plan. Its arguments are valid as far as the chain's outermost stage, and its tensors have data."""

    spec: ChainSpec
    operands: Operands
    profile: Profile
    differentiable: bool
    autocast: torch.dtype | None = None
    traced: bool = False
    """Whether it is planned for torch.compile, so that sizes may be symbolic."""


OTHER_CONVOLUTION = "no route fuses this kind of convolution with this norm, so cuDNN runs it"
"""What a route says of another route's convolution. Any other reason tells more."""


class Declined(NamedTuple):
    """PyTorch runs the chain's outermost stage. The reason is None for a stage that costs no pass over the data."""

    reason: str | None


class Deferred(NamedTuple):
    """A residual yet to be normalized by `table`, and before that to be multiplied, if there is a `conv_weight`."""

    source: Tensor
    table: Tensor
    conv_weight: Tensor | None = None
    index_map: tuple[int, ...] = (1,)


class Plan:
    """A route is a subclass. An instance runs calls of one signature: it keeps no tensor, and threads may share it."""

    takes: ClassVar[tuple[Takes, ...]]
    """The route is asked about these chains, and no others."""
    saved_type: ClassVar[Any]
    description: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Of the output, the residual and their gradients."""
    input_strides: tuple[int, ...]
    mask_size: Any = 0
    """Of the saved tensor that holds the activation's mask, where a compiler must know it before the sizes."""
    ready = True
    """Whether the kernels can use every operand as it is."""
    takes_slices = False
    """Whether the output and its gradients may be slices of wider channels-last tensors."""
    is_checked_whole = False
    """On a GPU that its kernels have never run on: whether `first_use.py` checks it, and not `why_untrusted`."""
    saves_input = True
    saves_stream = saves_sum = False
    is_registered = False
    """Whether it runs inside a registered operator, whose results may share no memory."""
    copied: tuple[str, ...] = ()
    """The operands that backward reads, and of which eager saves a copy or nothing. The script may overwrite those."""

    def __init__(self, request: Request) -> None:
        """Only describes the call. It needs neither Triton nor the sizes as numbers."""
        spec, x = request.spec, request.operands.x
        self.spec, self.profile, self.differentiable = spec, request.profile, request.differentiable
        self.training, self.activation = spec.norm.training, spec.activation
        self.device, self.dtype = x.device, request.autocast or x.dtype
        self.norm_dtype = torch.float32 if spec.norm.float32_out else self.dtype
        self.out_dtype: torch.dtype = getattr(torch, spec.dtype) if spec.dtype else self.norm_dtype
        residual = request.operands.residual
        self.residual_dtype = self.out_dtype if residual is None else residual.dtype
        self._traced = request.traced
        # The buffers of a frozen norm may be overwritten before backward, as DDP does. Its table has scale and bias.
        self.saves_parameters = not spec.norm.row.is_frozen
        self.saves_residual = self.differentiable and spec.residual and activations.is_smooth(spec.activation)

    @classmethod
    def choose(cls, request: Request) -> "Plan | Declined":
        """The route's plan, if it can run this call and is the fastest that can."""
        raise NotImplementedError

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        """For a route with a convolution: why `choose` would decline it, judging by a graph's example values."""
        return None

    def build(self) -> None:
        """Makes the launches. Raises `Unsupported` if they exceed the profile."""
        raise NotImplementedError

    def why_untrusted(self, t: Operands) -> str | None:
        """For a route with a convolution, at each call: why PyTorch must run that after all. See `routes/check.py`."""
        return None

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        """The buffers change last, so that an error leaves them as they were. A fork is here only if it is a copy."""
        raise NotImplementedError

    def allocate(self) -> tuple[Any, Saved]:
        """Empty tensors like the output, of which a deferred plan has none, and like what `forward` saves."""
        raise NotImplementedError

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        """`fork_grad` is the second result's. The residual's is asked for only where it is not `grad` itself."""
        raise NotImplementedError

    def biases(self, saved: Saved) -> tuple[Tensor | None, Tensor]:
        """For second derivatives: the input's bias, unless it was saved, and the norm's, as they were in forward."""
        return None, saved.table.view(-1)[3 * self.shape[1] : 4 * self.shape[1]]

    def mask(self, saved: Saved) -> Tensor | None:
        """For second derivatives: where the activation passed its gradient, or None if that must be computed anew."""
        return None

    def before_pool(self, grad: Tensor, saved: Saved) -> Tensor:
        """For second derivatives: the gradient of the activation's output, from differentiable operators."""
        return grad

    def defer(self, t: Operands, saved: Saved) -> Result:
        """After a deferred `forward`."""
        raise NotImplementedError

    def accepts(self, deferred: "Plan") -> bool:
        """Whether this plan can add the result of that one."""
        alike = (deferred.shape, deferred.dtype, deferred.device) == (self.shape, self.residual_dtype, self.device)
        tracked = self.differentiable or not deferred.differentiable
        return alike and tracked and same_places(self.shape, deferred.strides, self.strides)

    def why_not_added(self, residual: Tensor | None) -> str | None:
        alike = residual is None or (
            (residual.shape, residual.device) == (self.shape, self.device)
            and self._adds(residual.dtype)
            and same_places(self.shape, residual.stride(), self.strides)
        )
        return None if alike else "the residual differs in shape, dtype or strides"

    def _adds(self, dtype: torch.dtype) -> bool:
        """Backward reads the residual's gradient again, so that may be no coarser than the input's."""
        if self._traced:  # The registered backward does not see the residual.
            return dtype == self.out_dtype and dtype in (self.dtype, torch.float32)
        widens = bool(self.spec.dtype) or self.spec.norm.float32_out
        return dtype == self.dtype or (widens and dtype == torch.float32 and self.dtype.itemsize == 2)

    def pitch(self, tensor: Tensor | None) -> int:
        """For a tensor of the output's shape: the elements from row to row if it is such a slice, and else zero."""
        if tensor is None or not self.takes_slices or tensor.stride() == self.strides:
            return 0
        pitch = row_pitch(tensor, self.strides)
        wide = pitch and self.profile.needs_int64(tensor.numel() // tensor.shape[1] * pitch)
        return 0 if wide else pitch

    def readable(self, grad: Tensor) -> Tensor:
        return grad if self.pitch(grad) else conform(grad, self.strides)

    def destination(self, t: Operands) -> Tensor | None:
        """The slice for the output, if there is one that the kernels can write to."""
        given = t.destination
        if given is None or (given.shape, given.dtype, given.device) != (self.shape, self.out_dtype, self.device):
            return None
        return given if self.pitch(given) else None

    def new_output(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype or self.out_dtype, device=self.device)

    def new_copy(self) -> Tensor | None:
        """For a fork's second result, if that has a dtype of its own."""
        return self.new_output(getattr(torch, self.spec.fork_dtype)) if self.spec.fork_dtype else None

    def new_sum(self) -> Tensor | None:
        return None

    def placeholder(self) -> Tensor:
        """A tensor with the output's shape and dtype, and no data."""
        return torch.empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype, device=self.device)
