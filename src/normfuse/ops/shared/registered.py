"""Registers a plan's step as an operator under `torch.ops.normfuse`, which a compiler can schedule but not look into.

These operators are the compiler's view, and no public interface. The autograd functions stay around them.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.memory import conform, same_places
from normfuse.runtime import backend
from normfuse.runtime.compat.inductor import shorten_inductors_messages
from normfuse.runtime.plans import GuardedPlans

_library = torch.library.Library("normfuse", "DEF")
_BUFFERS = "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? counter, "
_options = functools.lru_cache(1024)(ast.literal_eval)


class Call(NamedTuple):
    """The arguments of a registered operator."""

    tensors: Sequence[Any]
    """The first is never None."""
    options: dict[str, Any]
    """Python literals."""
    scalars: Sequence[float] = ()
    sizes: Sequence[int] = ()
    """Integers that may be symbolic."""
    buffers: Sequence[Tensor | None] = ()
    """The running mean and variance and the batch counter."""

    @property
    def profile(self) -> Any:
        return backend.kernel_profile(self.tensors[0].device)


class Operator:
    """`plan` is called once for each signature, and `run` with its result. `describe` allocates what `run` returns."""

    def __init__(
        self,
        name: str,
        results: int,
        plan: Callable[[Call], Any],
        run: Callable[[Any, Call], Sequence[Tensor | None]],
        describe: Callable[[Call], Sequence[Tensor | None]],
        has_buffers: bool = False,
    ) -> None:
        self._plan, self._run, self._has_buffers = plan, run, has_buffers
        self._plans: GuardedPlans[Any] = GuardedPlans()
        arguments = f"Tensor?[] tensors, {_BUFFERS * has_buffers}str options, float[] scalars, SymInt[] sizes"
        _library.define(
            f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", tags=torch.Tag.needs_exact_strides
        )
        _library.impl(name, self._kernel, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        self._operator = getattr(torch.ops.normfuse, name).default

        def fake(tensors: list[Tensor | None], *others: Any) -> Any:
            return _packed(describe(self._unpacked(tensors, others)), tensors[0])

        torch.library.register_fake(self._operator, fake, lib=_library)

    def __call__(self, call: Call, updates_stats: bool = True) -> list[Any]:
        """Unless the call updates the running statistics, the compiler sees that it only reads them."""
        shorten_inductors_messages()
        tensors, buffers = list(call.tensors), list(call.buffers)
        if self._has_buffers:
            tensors += [None, None] if updates_stats else buffers[:2]
            buffers[:2] = buffers[:2] if updates_stats else [None, None]
        tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        results = self._operator(tensors, *buffers, repr(call.options), list(call.scalars), list(call.sizes))
        return [
            result if result.numel() else None for result in ([results] if isinstance(results, Tensor) else results)
        ]

    def _unpacked(self, tensors: list[Tensor | None], others: tuple[Any, ...]) -> Call:
        *buffers, options, scalars, sizes = others
        if self._has_buffers:
            if tensors[-1] is not None:
                buffers[:2] = tensors[-2:]
            tensors = tensors[:-2]
        return Call(tensors, _options(options), scalars, sizes, buffers)

    def _kernel(self, tensors: list[Tensor | None], *others: Any) -> Any:
        call = self._unpacked(tensors, others)
        key = (*call.tensors, *call.buffers), (others[-3], *call.sizes)
        try:
            plan = self._plans.find(*key)
        except LookupError:
            plan = self._plans.remember(*key, self._plan(call))
        return _packed(self._run(plan, call), tensors[0])


def _packed(results: Sequence[Tensor | None], first: Any) -> Any:
    """An operator that mutates may return only tensors, so an empty one stands for None."""
    packed = tuple(first.new_empty(0) if result is None else result for result in results)
    return packed if len(packed) > 1 else packed[0]


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as an option."""
    return str(dtype).removeprefix("torch.")


def require_strides(strides: Sequence[int], *tensors: Tensor | None) -> None:
    """The compiler promises the strides that it traced. The kernels would silently misread any others."""
    for tensor in tensors:
        if tensor is not None and not same_places(tensor.shape, tensor.stride(), strides):
            raise RuntimeError(f"a compiled graph passed strides {tensor.stride()}, but traced {tuple(strides)}")


def like_needed(tensors: Sequence[Any], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    return [torch.empty_like(tensor) if want else None for tensor, want in zip(tensors, needs_grad, strict=True)]


def finished(gradients: Sequence[Tensor | None], tensors: Sequence[Any]) -> list[Tensor | None]:
    """Does what autograd would do with the gradients of broadcast tensors, so that they are as `like_needed` says."""
    return [
        None
        if gradient is None
        else conform(
            gradient.sum_to_size(tensor.shape).to(tensor.dtype), torch.empty_like(tensor, device="meta").stride()
        )
        for gradient, tensor in zip(gradients, tensors, strict=True)
    ]
