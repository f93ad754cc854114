"""The training step that every benchmark of a model times."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.bench.errors import BenchError, users_code
from normfuse.verification.steps import tensors_in


def floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, "").values() if tensor.is_floating_point()]


class Trainer:
    """Steps of SGD on a loss that is linear in the outputs, with the same random coefficients for every peer.

    `blame` names a model that runs without normfuse, so that its exceptions are the user's.
    """

    def __init__(
        self, model: nn.Module, inputs: list[Any], dtype: torch.dtype, device: str, blame: str | None = None
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._running: Callable[[], Any] = functools.partial(users_code, blame) if blame else contextlib.nullcontext
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.inputs = inputs if parameters else copy.deepcopy(inputs)
        self.leaves: list[Tensor] = [*parameters] or [value.requires_grad_() for value in floats(self.inputs)]
        if not self.leaves:
            raise BenchError("the model has nothing to differentiate: no parameter and no floating-point input")
        # So small a rate that no model diverges, while the optimizer still does all its work.
        self.optimizer = torch.optim.SGD(parameters, lr=1e-7, momentum=0.9, fused=True) if parameters else None
        self._coefficients: list[Tensor] = []

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, self.dtype, enabled=self.dtype.itemsize == 2)

    def _forward(self) -> list[Tensor]:
        with self.autocast(), self._running():
            return floats(self.model(*self.inputs))

    def forward_and_backward(self) -> list[Tensor]:
        for leaf in self.leaves:
            leaf.grad = None
        outputs = [out for out in self._forward() if out.requires_grad]
        if not self._coefficients:
            generator = torch.Generator(self.device).manual_seed(0)
            draws = (torch.randn(out.shape, generator=generator, device=self.device).to(out) for out in outputs)
            self._coefficients = [draw / max(256, draw.numel() ** 0.5) for draw in draws]
        with self._running():
            torch.autograd.backward(outputs, self._coefficients)
        return outputs

    def step(self) -> list[Tensor]:
        outputs = self.forward_and_backward()
        if self.optimizer:
            self.optimizer.step()
        return [out.detach() for out in outputs]

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return self._forward()
