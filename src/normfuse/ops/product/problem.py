"""A product that the kernels can fuse, seen as (rows, K) times (K, N), and what its plans have in common."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile

Maybe = Tensor | None


class Geometry(NamedTuple):
    """A convolution's arguments. A linear product has None in its place."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1


class Shortcut(NamedTuple):
    """A residual that is yet to be normalized by `table`, and before that to be multiplied, if there is a `matrix`."""

    source: Tensor
    table: Tensor
    matrix: Maybe = None
    walk: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class Problem:
    profile: Profile
    device: torch.device
    dtype: torch.dtype
    """Of the input and the output. Under autocast the matrix is rounded to it."""
    geometry: Geometry | None
    rows: int
    k: int
    n: int
    walk: tuple[int, ...]
    """Finds the input's row for each row of the output."""
    input_rows: int
    input_strides: tuple[int, ...]
    matrix_strides: tuple[int, ...]
    matrix_dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    training: bool
    activation: str | None
    residual: bool
    differentiable: bool

    @property
    def gated(self) -> bool:
        return self.activation in activations.GATED

    @property
    def smooth(self) -> bool:
        return self.activation is not None and not self.gated

    @property
    def kind(self) -> str:
        return "linear" if self.geometry is None else "conv"

    def matches(self, other: "Problem | Tensor") -> bool:
        return (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device)

    def stand_in(self) -> Tensor:
        """A tensor with the output's shape and dtype, and no data."""
        return torch.empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype, device=self.device)

    def new_output(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def new_input_gradient(self, x: Tensor) -> Tensor:
        return torch.empty_like(x) if self.input_rows == self.rows else torch.zeros_like(x)

    def scratch(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty_strided((size,), (1,), dtype=dtype, device=self.device)

    def launch(self, kernel: Any, programs: int, warps: int, **fixed: Any) -> Launch:
        """`fixed` need not repeat what the problem itself says."""
        known = {
            "rows": self.rows,
            "walk": self.walk,
            "K": self.k,
            "N": self.n,
            "STEP_N": self.matrix_strides[0],
            "STEP_K": self.matrix_strides[1],
            "TRAINING": self.training,
            "ACTIVATION": self.activation,
            "DEPENDENT": self.profile.dependent_launch,
        }
        fixed = {name: value for name, value in known.items() if name in kernel.arg_names} | fixed
        return Launch(kernel, self.profile, self.device, programs=programs, warps=warps, tile=1, double=False, **fixed)


class Plan(Protocol):
    """A route's launches for one signature. `inputs` are x, matrix, offset, weight, bias and residual."""

    problem: Problem
    name: str
    """As `tuning.choose_route` gives it."""
    route: str

    def forward(self, inputs: tuple, buffers: tuple, scalars: tuple, shortcut: Shortcut | None) -> tuple[Tensor, tuple]:
        """The output, and the tensors to keep for backward. The first of them starts with the mean and the invstd."""

    def backward(
        self, grad: Tensor, fork_grad: Maybe, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], slope: float
    ) -> tuple[Maybe, ...]:
        """The gradients of `inputs`."""

    def opened(self, kept: tuple) -> Maybe:
        """Where a gated activation passed its input on, or None if that must be computed anew."""
