"""A piece's compiled graphs for one signature, and their node in autograd's graph."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from normfuse.ops.pieces.split import Split, blank
from normfuse.ops.shared.memory import conform
from normfuse.runtime import launch
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.inductor import compile_without_gradients


class Plan:
    def __init__(self, body: Callable[..., Any], arguments: Sequence[Any], exposed: frozenset[int]) -> None:
        """Runs both directions once, on blank tensors, since Inductor tunes a kernel at its first launch."""
        device = next(value for value in arguments if isinstance(value, Tensor)).device
        self.device_type, differentiable = device.type, torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiable),
            torch.autograd.set_detect_anomaly(False),
            # The caller's hooks, a checkpoint's above all, must not see these tensors.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            given = [blank(value) if isinstance(value, Tensor) else value for value in arguments]
            split = self.split = Split(body, given, exposed)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                tensors = [value for value in given if isinstance(value, Tensor)]
                self.forward, results = _compile(split.forward, tensors)
                _check_strides(results, split.strides)
                if split.backward is not None:
                    values = [(*tensors, *results)[place] for place in split.saved]
                    self.saved_strides = [value.stride() for value in values]
                    values += map(split.zeros, split.roots)
                    self.backward, _ = _compile(split.backward, values, split.passed_through)

    def __call__(self, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if self.split.backward is not None:
            return _apply(self, *tensors)
        return tuple(self.run(self.forward, tensors))

    def run(self, compiled: Callable[..., Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Autocast's casts are in the graphs already."""
        launch.count[0] += 1
        with torch.autocast(self.device_type, enabled=False):
            return compiled(*tensors)


def _compile(
    graph: GraphModule, inputs: list[Tensor], may_alias: Container[int] = ()
) -> tuple[Callable[..., Sequence[Tensor]], Sequence[Tensor]]:
    """The compiled graph, and its results. Only those in `may_alias` may lie in an input's or each other's memory.

    Inductor drops clones, copies and products with one, even where that makes two results share memory.
    """
    compiled = compile_without_gradients(graph, inputs)
    results = compiled(*inputs)
    memory = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *results)]
    shared = {
        i for i, at in enumerate(memory[len(inputs) :]) if memory.index(at) < len(inputs) + i and i not in may_alias
    }
    if not shared:
        return compiled, results

    def apart(results: Sequence[Tensor]) -> list[Tensor]:
        return [result.clone() if index in shared else result for index, result in enumerate(results)]

    return lambda *tensors: apart(compiled(*tensors)), apart(results)


def _check_strides(results: Sequence[Tensor], expected: Sequence[tuple[int, ...]]) -> None:
    for result, strides in zip(results, expected, strict=False):
        if result.stride() != strides:
            raise RuntimeError(f"a result has strides {result.stride()}, and in eager {strides}")


class CompiledPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> tuple[Tensor, ...]:
        split, results = plan.split, plan.run(plan.forward, tensors)
        ctx.plan, values, outputs = plan, (*tensors, *results), results[: len(split.strides)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[values[place] for place in split.saved])
        ctx.mark_non_differentiable(*[out for index, out in enumerate(outputs) if index not in split.roots])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, split = ctx.plan, ctx.plan.split
        present = {index for index in split.roots if grads[index] is not None}
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        saved, given = ctx.saved_tensors, [split.zeros(i) if grads[i] is None else grads[i] for i in split.roots]
        # Saved-tensor hooks may hand back other strides.
        if needs_reference_backward(None, *grads) or [t.stride() for t in saved] != plan.saved_strides:
            found = plan.run(split.reference, (*saved, *given))
        else:
            given = [conform(grad, split.strides[index]) for grad, index in zip(given, split.roots, strict=True)]
            found = plan.run(plan.backward, (*saved, *given))
        return None, *[None if present.isdisjoint(roots) else found[place] for place, roots in split.gradients]


_apply = direct_apply(CompiledPiece)
