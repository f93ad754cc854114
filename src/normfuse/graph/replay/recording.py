"""A template whose forward and backward pass are captured as CUDA graphs."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.operators import Watched, unowned
from normfuse.graph.replay.saved import Saved, SavedTensors
from normfuse.graph.replay.template import Template
from normfuse.ops.shared.memory import is_dense
from normfuse.runtime.compat.tensors import base_of, multiply_each
from normfuse.runtime.cuda_graphs import Pool, Recorder, Step


class _Part(NamedTuple):
    """Of the backward pass."""

    steps: list[Step]
    gradients: list[list[Tensor]]
    """In groups that one kernel can copy."""


class Recording(Template):
    """It owns none of its pool's memory. A call must hold the pool's lock for as long as it needs what lies there.

    Nothing that the caller sees lies in the pool: inputs are copied in, and outputs and gradients out.
    """

    def __init__(
        self, run: Callable[..., Any], traits: Traits, arguments: tuple, recorder: Recorder, pool: Pool,
        reached: frozenset[int],
    ) -> None:  # fmt: skip
        super().__init__(traits, arguments, reached)
        self.pool, self.last_used, self.is_cut = pool, 0, self.distributed
        self._parts: list[_Part] = []
        differentiable = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            with recorder.capture(pool) as self.capture:
                self.aliases = self._aliases(arguments, {i: torch.empty_like(arguments[i]) for i in traits.inputs})
                self.saved = SavedTensors({index: self.aliases[index] for index in traits.state})
                self.saved.arguments.update(traits.state if traits.recomputes else ())
                inputs, is_watched = [self.aliases[i] for i in traits.inputs], traits.draws or traits.has_unlisted
                with Watched(recorder.device, inputs, traits.has_unlisted) if is_watched else contextlib.nullcontext():
                    self._capture(run)
            self._disown()
        self.copies = [self.aliases[index].data for index in traits.inputs]
        self._results = [out.data if isinstance(out, Tensor) else out for out in self.outputs]

    def _capture(self, run: Callable[..., Any]) -> None:
        self._run_forward(run)
        self._steps = self.capture.cut()
        self._grads = {index: torch.empty_like(self.outputs[index]) for index in sorted(self.reached)}
        if self.ancestors:
            # DDP's buckets must take the same places among the norms' collectives as on a rank that does not replay.
            self.capture.before_insert = lambda: self._cut() if self._complete and self.distributed else None
            try:
                self._run_backward(self._grads)
            finally:
                self.capture.before_insert = None

    def _end_segment(self, gradients: dict[int, Tensor]) -> list[int]:
        groups: dict[Any, dict[int, Tensor]] = {}
        for index, grad in gradients.items():
            groups.setdefault((grad.dtype, is_dense(grad)), {})[index] = grad.data
        self._parts.append(_Part(self.capture.cut(), [[*group.values()] for group in groups.values()]))
        return [index for group in groups.values() for index in group]

    def _disown(self) -> None:
        """Gives the pool back what is still allocated, for its other recordings."""
        outputs = [output for output in self.outputs if isinstance(output, Tensor)]
        gradients = [grad for part in self._parts for group in part.gradients for grad in group]
        inputs = [self.aliases[index] for index in self.traits.inputs]
        for tensor in (*inputs, *outputs, *map(base_of, outputs), *self._grads.values(), *gradients):
            tensor.data = unowned(tensor)
        self.saved.disown()

    def on_own_stream(self) -> contextlib.AbstractContextManager[None]:
        return self.pool.lane.on_capture_stream()

    def begin(self, arguments: tuple) -> "Recording | None":
        """It is its call's `Memory`, unless an earlier call still needs the pool."""
        return self if self.pool.lock.acquire(blocking=False) else None

    def forward(self, arguments: tuple) -> list[Any]:
        if not torch.is_grad_enabled():
            return self._replay(arguments)
        with torch.set_grad_enabled(False):  # `no_grad` takes twice as long.
            return self._replay(arguments)

    def _replay(self, arguments: tuple) -> list[Any]:
        for index, copy in zip(self.traits.inputs, self.copies, strict=True):
            copy.copy_(arguments[index])
        for step in self._steps:
            step()
        return [result.clone() if isinstance(result, Tensor) else result for result in self._results]

    def begin_backward(self, given: dict[int, Tensor]) -> None:
        for index, grad in self._grads.items():
            grad.copy_(given.pop(index)) if index in given else grad.zero_()

    def backward(self, segment: int) -> list[Tensor]:
        for step in self._parts[segment].steps:
            step()
        return [grad for group in self._parts[segment].gradients for grad in multiply_each(group, 1)]

    def read(self, saved: Saved) -> Tensor:
        return saved.tensor

    def release(self) -> None:
        self.pool.lock.release()


class SharedRecording(Recording):
    """One of a shared lane. It has no backward pass, so a call needs the pool only while it issues its work."""

    def begin(self, arguments: tuple) -> Recording:
        return self

    def forward(self, arguments: tuple) -> list[Any]:
        lane: Any = self.pool.lane
        return lane.in_turn(self._replay, arguments)

    def release(self) -> None:
        pass
