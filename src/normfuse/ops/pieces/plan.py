"""A piece's compiled graphs for one signature, and their node in autograd's graph."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from normfuse.ops.pieces.check import check
from normfuse.ops.pieces.split import Split, blank
from normfuse.ops.shared.autograd import no_gradients
from normfuse.ops.shared.memory import conform
from normfuse.runtime import launch
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.inductor import compile_without_gradients
from normfuse.runtime.compat.modes import without_autocast
from normfuse.runtime.cuda_graphs import release_cache


class Plan:
    def __init__(self, body: Callable[..., Any], arguments: Sequence[Any], exposed: frozenset[int]) -> None:
        """Compiles both directions, and checks them on `arguments`."""
        device = next(value for value in arguments if isinstance(value, Tensor)).device
        differentiable = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiable),
            torch.autograd.set_detect_anomaly(False),
            # The caller's hooks, a checkpoint's above all, must not see these tensors.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            given = [blank(value) if isinstance(value, Tensor) else value for value in arguments]
            split = self.split = Split(body, given, exposed)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                tensors = [value for value in given if isinstance(value, Tensor)]
                # Rounding `1 - p` to bfloat16 moves a focal loss by 3%, and users compare their losses with eager's.
                is_loss = all(len(strides) < 2 for strides in split.strides)
                self.forward = _Compiled(split.forward, tensors, rounds=is_loss)
                if split.backward is not None:
                    self.backward = _Compiled(split.backward, split.backward_inputs, split.passed_through)
                results = self.forward(*tensors)
                _check_strides(results, split.strides)
                self.saved_strides = [(*tensors, *results)[place].stride() for place in split.saved]
            del given, tensors, results
            release_cache()
            check(self.apply, body, arguments)
            release_cache()

    def apply(self, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if self.split.backward is not None:
            return _apply(self, *[t.clone() if place in self.split.copied else t for place, t in enumerate(tensors)])
        return tuple(self.run(self.forward, tensors))

    __call__ = apply

    def run(self, compiled: Callable[..., Any], tensors: Sequence[Any]) -> Sequence[Tensor]:
        """Autocast's casts are in the graphs already."""
        launch.count[0] += 1
        with without_autocast():
            return heard(compiled, *tensors) if (heard := launch.listener.get()) else compiled(*tensors)


class _Compiled:
    """A graph whose kernels go on compiling until its first call."""

    def __init__(
        self, graph: GraphModule, inputs: Sequence[Any], may_alias: Container[int] = (), rounds: bool = False
    ) -> None:
        """Only the results in `may_alias` may lie in an input's or each other's memory."""
        self._run, self._compiling = compile_without_gradients(graph, inputs, rounds)
        self._may_alias = may_alias

    def __call__(self, *tensors: Any) -> Sequence[Tensor]:
        for kernel in self._compiling:
            kernel.result()
        self._compiling = []
        # Inductor drops clones, copies and products with one, even where that makes two results share memory.
        results, memory = [], {tensor.untyped_storage().data_ptr() for tensor in tensors}
        for index, result in enumerate(self._run(*tensors)):
            address = result.untyped_storage().data_ptr()
            results.append(result.clone() if address in memory and index not in self._may_alias else result)
            memory.add(address)
        return results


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
            return no_gradients(ctx)
        saved, given = ctx.saved_tensors, [split.zeros(i) if grads[i] is None else grads[i] for i in split.roots]
        # Saved-tensor hooks may hand back other strides.
        if needs_reference_backward(None, *grads) or [t.stride() for t in saved] != plan.saved_strides:
            found = plan.run(split.reference, (*saved, *given))
        else:
            given = [conform(grad, split.strides[index]) for grad, index in zip(given, split.roots, strict=True)]
            found = plan.run(plan.backward, (*saved, *given))
        return None, *[None if present.isdisjoint(roots) else found[place] for place, roots in split.gradients]


_apply = direct_apply(CompiledPiece)
