"""A narrow convolution under torch.compile: its forward and backward passes as operators."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.narrow.convolution import Convolution, plan_convolution
from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.registered import Call, Operator


def _planned(call: Call) -> Convolution:
    x, weight, *_ = call.tensors
    found = plan_convolution(Conv(*call.options["conv"]), x, weight, None, None, call.profile)
    if isinstance(found, str):
        raise RuntimeError(f"a compiled graph's convolution is not as it was traced: {found}")
    return found


def _like(shape: Any, like: Tensor) -> Tensor:
    return like.new_empty_strided(shape, strides_of(shape, True))


def _gradients(call: Call) -> list[Tensor | None]:
    x, weight, grad = call.tensors
    found = _like(x.shape, x), torch.empty_like(weight), grad.new_empty(grad.shape[1])
    return [one if need else None for one, need in zip(found, call.options["needs"], strict=True)]


def _run_backward(plan: Convolution, call: Call) -> list[Tensor | None]:
    x, weight, grad = call.tensors
    return list(plan.backward(grad, x, weight, call.options["needs"]))


_forward = Operator(
    "narrow_convolution", 1, _planned, lambda plan, call: [plan.forward(*call.tensors)],
    lambda call: [_like(call.sizes, call.tensors[0])],
)  # fmt: skip
_backward = Operator("narrow_convolution_backward", 3, _planned, _run_backward, _gradients)


class Registered:
    """Stands for a convolution whose tensors have its dtype."""

    registered = True

    def __init__(self, conv: Conv, convolution: Convolution) -> None:
        self._options, self._convolution = {"conv": tuple(conv)}, convolution

    def __getattr__(self, name: str) -> Any:
        return getattr(self._convolution, name)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        return _forward(Call((x, weight, bias), self._options, (), self._convolution.shape))[0]

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, needs: tuple[bool, bool, bool]) -> list[Tensor | None]:
        return _backward(Call((x, weight, dy), self._options | {"needs": needs}))
