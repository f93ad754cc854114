"""Watches the operators of a capture.

It keeps random numbers out of CUDA graphs: each replay draws them by ordinary calls, and so gets eager's numbers. And
it declines what a replay could not repeat, by ATen's schemas and tags.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime import cuda_graphs
from normfuse.runtime.compat.autograd import in_backward
from normfuse.runtime.compat.modes import TorchDispatchMode, is_mutating, named_arguments, without_autocast, written_by
from normfuse.runtime.compat.tensors import borrow, tree_leaves, tree_map_only

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
_USING_THE_HOST = re.compile(
    r"linalg_(?!.*norm|cross)|cholesky|inverse|svd|solve|fft|rnn|lstm|gru|ctc|sparse|hist|embedding_bag|quantize|"
    r"fake_quant|assert|multinomial|randperm|chunk_cat|with_sizes_copy|nested|record_stream|lift_fresh_copy"
)
"""They wait for the device, send it tables, or keep plans that may be evicted. No tag says so."""
_TAKING_A_NUMBER = re.compile(r"fill|lift_fresh|scalar_tensor|detach|empty")


class Declined(Exception):
    """Replaying these calls would not be right, or would not pay. The message says why."""


class Watched(TorchDispatchMode):
    def __init__(self, device: torch.device, inputs: Collection[Tensor], vets: bool) -> None:
        """`inputs` are copies of the caller's. Without `vets`, all operators are known to be safe."""
        super().__init__()
        self._device, self._vets = device, vets
        self._inputs = {id(tensor.untyped_storage()) for tensor in inputs}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_attention(operator):
            named = named_arguments(operator, args, kwargs)
            return _attend_outside(operator, named) if named.get("dropout_p") else operator(*args, **kwargs)
        if self._vets:
            named = named_arguments(operator, args, kwargs)
            vet(operator, named, self._device)
            if any(id(tensor.untyped_storage()) in self._inputs for tensor in written_by(operator, named)):
                raise Declined("it writes to an input")
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        if in_backward():
            raise Declined("its backward pass draws random numbers")
        return _draw_outside(operator, args, kwargs)


def is_attention(operator: Any) -> bool:
    """Its dropout may pass a seed to backward in the host's memory."""
    return "attention" in operator.name() and operator.namespace == "aten"


def vet(operator: Any, named: dict[str, Any], device: torch.device) -> None:
    """Declines an operator whose work may depend on values, or on the host."""
    name = operator.name().partition("::")[2].partition(".")[0]
    tensors = [value for value in tree_leaves(named) if isinstance(value, Tensor)]
    waits = not _WAITING.isdisjoint(operator.tags)
    if "indices" in named and "index" in name:  # A mask's size is known only on the device.
        waits = any(t is not None and t.dtype in (torch.bool, torch.uint8) for t in tree_leaves(named["indices"]))
    takes_numbers = torch.Tag.pointwise in operator.tags or _TAKING_A_NUMBER.search(name)
    elsewhere = any(t.device != device and (t.dim() or not takes_numbers) for t in tensors)
    is_foreign = operator.namespace not in ("aten", "prims", "inductor", "normfuse")
    if waits or elsewhere or is_foreign or _USING_THE_HOST.search(name):
        raise Declined(f"{name} may need the CPU, which a CUDA graph leaves out")


def filled_by(operator: Any, named: dict[str, Any]) -> Tensor:
    """For a random operator that works in place."""
    written = written_by(operator, named)
    if len(written) != 1 or "rrelu" in operator.name():
        raise Declined(f"{operator.name()} both draws numbers and writes to its arguments")
    return written[0]


def blank_results(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Of a random operator, which does not run. Its real results may have other strides."""
    device = kwargs.get("device") or next(t.device for t in tree_leaves(args) if isinstance(t, Tensor))
    shapes, options = tree_map_only(Tensor, lambda t: _like(t, "meta"), (args, kwargs))
    options |= {"device": torch.device("meta")} if "device" in options else {}
    return tree_map_only(Tensor, lambda t: _like(t, device), operator(*shapes, **options))


def _draw_outside(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not is_mutating(operator):
        return _call_outside(operator, args, kwargs, blank_results(operator, args, kwargs))
    filled = filled_by(operator, named_arguments(operator, args, kwargs))
    given, named = tree_map_only(Tensor, borrow, (args, kwargs))
    cuda_graphs.outside_graphs(lambda: operator(*given, **named))
    return filled


def _attend_outside(operator: Any, named: dict[str, Any]) -> Any:
    """Forward and backward. Where a kernel puts its seed differs, so a call with no dropout shows its results."""
    capture: Any = cuda_graphs.current_capture()
    with capture.paused():
        examples = operator(**named | {"dropout_p": 0.0})
    return _call_outside(operator, (), named, tree_map_only(Tensor, lambda t: _like(t, t.device), examples))


def _call_outside(operator: Any, args: tuple, kwargs: dict[str, Any], results: Any) -> Any:
    given, named, targets = tree_map_only(Tensor, unowned, (args, kwargs, tree_leaves(results)))

    def call() -> None:
        with without_autocast():
            for target, found in zip(targets, tree_leaves(operator(*given, **named)), strict=True):
                if isinstance(target, Tensor):
                    target.copy_(found)

    cuda_graphs.outside_graphs(call)
    return results


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which a pool may then use again. The host's memory is in no pool, and must be kept."""
    return tensor.detach() if tensor.is_cpu else borrow(tensor)


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
