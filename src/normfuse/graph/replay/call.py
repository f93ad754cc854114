"""One replayed call, and its place in the caller's autograd graph.

Nothing that the caller sees lies in the recording's memory: inputs are copied in, and outputs and gradients out. Each
output has an autograd node that hands its gradient to the call. Then each segment's node replays its part of the
backward pass and returns its gradients. A backward pass other than the recorded one runs on the recording's own
autograd graph instead, as ordinary calls.
"""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.graph.replay.recording import Passed, Recording
from normfuse.graph.replay.saved import Saved
from normfuse.runtime.compat.autograd import (
    backward_pass,
    direct_apply,
    hooks_of,
    is_partial_backward,
    keeps_graph,
    needs_reference_backward,
    will_run,
)
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import multiply_each, version

Grads = Sequence[Tensor | None]

_TWICE = "Trying to backward through the graph a second time. Specify retain_graph=True"
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a parameter or a "
    "buffer of a fused model, with shape {}"
)


def replay(recording: Recording, arguments: tuple) -> tuple[Any, ...] | None:
    """The outputs, or None while an earlier call still needs the recording's memory."""
    if not recording.pool.lock.acquire(blocking=False):
        return None
    call = _Call(recording, arguments)
    with torch.no_grad():
        for index, copy in zip(recording.traits.inputs, recording.copies, strict=True):
            copy.copy_(arguments[index])
        for step in recording.forward:
            step()
        outputs = [_output(result, arguments) for result in recording.results]
    torch.autograd.graph.increment_version([arguments[index] for index in recording.written])
    if not recording.segments:
        call.finish()
        return tuple(outputs)
    call.save()
    link = None
    for number, segment in reversed(list(enumerate(recording.segments))):
        link = _apply_segment(call, number, link, *[arguments[index] for index in segment.leaves])
    for index, ancestors in recording.ancestors.items():
        outputs[index] = _apply_output(call, index, outputs, link, *[outputs[other] for other in ancestors])
    for index in recording.intermediate:
        call.watched.append((weakref.ref(outputs[index]), hooks_of(outputs[index])))
    return tuple(outputs)


def _output(result: Any, arguments: tuple) -> Any:
    if isinstance(result, Tensor):
        return result.clone()
    return arguments[result.argument] if isinstance(result, Passed) else result


def is_plain_backward(grads: Grads, settings: tuple[Any, ...]) -> bool:
    """Whether the backward pass under way is one that a recording made under `settings` can serve."""
    unusual = keeps_graph() or needs_reference_backward(None, *grads)
    return not unusual and library_settings() == settings


@dataclasses.dataclass
class _Pass:
    """One backward pass through a call."""

    given: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The gradients of outputs, until the first segment takes them."""
    found: dict[int, Tensor] | None = None
    """The gradients of leaves, once this pass is known not to be replayed."""
    leaves_some: bool = False
    """Whether it wants only some gradients, so that in eager another pass could follow for the others."""


class _Call:
    """It owns the recording's pool until its backward pass has run, or never can."""

    def __init__(self, recording: Recording, arguments: tuple) -> None:
        self.recording: Any = recording
        self.watched: list[tuple[Any, dict]] = []
        """The outputs that other outputs were computed from, and their hooks."""
        self._arguments = arguments
        self._pending = set(recording.ancestors)
        self._passes: dict[int, _Pass] = collections.defaultdict(_Pass)
        self._replayed = self._linked = False

    def save(self) -> None:
        """As autograd would, holds the parameters and buffers that backward reads, and notes their versions."""
        indices = self.recording.addresses
        self._saved = dict(zip(indices, map(Tensor.detach, map(self._arguments.__getitem__, indices)), strict=True))
        self._versions = dict(zip(self._saved, map(version, self._saved.values()), strict=True))

    def finish(self) -> None:
        recording, self.recording, self._arguments, self._saved = self.recording, None, (), {}
        if recording is not None:
            recording.pool.lock.release()

    __del__ = finish

    def output_backward(self, index: int, grad: Tensor | None, link: Any) -> Grads:
        """Takes an output's gradient, and returns those of the outputs that it was computed from."""
        if index not in self._pending:
            raise RuntimeError(_TWICE)
        # A partial pass visits an output that others were computed from, even if it needs nothing behind that.
        current, ancestors = self._passes[backward_pass()], self.recording.ancestors[index]
        is_partial = is_partial_backward()
        current.leaves_some = is_partial and not self.recording.serves_one_pass and not all(self._needed(link))
        if not (keeps_graph() or current.leaves_some or (is_partial and index in self.recording.intermediate)):
            self._pending.remove(index)
        if grad is not None and ancestors and (is_partial or self._is_watched()):
            return self._run_eagerly(current, {index: grad}, link, ancestors)
        if grad is not None:
            current.given[index] = grad
        return [None] * len(ancestors)

    def _is_watched(self) -> bool:
        """Whether the caller would see that a replay passes gradients from output to output on the inside."""
        return any(hooks or getattr(output(), "retains_grad", False) for output, hooks in self.watched)

    def segment_backward(self, number: int, node: Any) -> Grads:
        recording, current = self.recording, self._passes[backward_pass()]
        segment = recording.segments[number]
        if number == 0 and current.found is None and not current.leaves_some and self._can_replay(current.given):
            self._replayed, recording.credit = True, min(recording.credit + 1, 8)
            for index, grad in recording.grads.items():
                grad.copy_(current.given.pop(index)) if index in current.given else grad.zero_()
        elif number == 0:
            recording.credit -= 1
            self._run_eagerly(current, current.given, node)
        if current.found is None:
            for step in segment.steps:
                step()
            gradients = [grad for group in segment.gradients for grad in multiply_each(group, 1)]
            gradients += [None] * (len(segment.leaves) - len(gradients))
        else:
            gradients = [current.found.pop(index, None) for index in segment.leaves]
        if number == len(recording.segments) - 1:
            del self._passes[backward_pass()]
            if not self._pending and not self._linked:
                self.finish()
        return gradients

    def _can_replay(self, given: dict[int, Tensor]) -> bool:
        recording, saved = self.recording, map(self._arguments.__getitem__, self._saved)
        return (
            not (self._replayed or self._linked)
            and {other for index in given for other in (index, *recording.ancestors[index])} == recording.reached
            and is_plain_backward(list(given.values()), recording.settings)
            # It would run collectives that a rank which does not replay leaves out.
            and not (recording.distributed and is_partial_backward())
            and list(map(version, self._saved.values())) == list(self._versions.values())
            and list(map(Tensor.data_ptr, saved)) == list(recording.addresses.values())
        )

    def _needed(self, node: Any) -> list[bool]:
        """From the first segment's node: which leaves' gradients the pass under way wants."""
        needed: list[bool] = []
        for segment in self.recording.segments:
            edges = [other for other, _ in node.next_functions]
            needed += map(will_run, edges[len(edges) - len(segment.leaves) :])
            node = edges[0]
        return needed

    def _run_eagerly(self, current: _Pass, given: dict[int, Tensor], node: Any, until: Sequence[int] = ()) -> Grads:
        """Adds to the leaves' gradients, and returns those of the outputs `until`, beyond which nothing flows."""
        recording, needed = self.recording, self._needed(node)
        leaves = [index for segment in recording.segments for index in segment.leaves]
        inner, outer = ([side[index] for index in leaves] for side in (recording.aliases, self._arguments))
        roots, stops = ([recording.outputs[index] for index in chosen] for chosen in (given, until))
        with contextlib.ExitStack() as hooks:
            for stop in stops:
                hooks.enter_context(stop.grad_fn.register_prehook(functools.partial(_without, stop.output_nr)))
            found = self.differentiate(_Link(roots, inner, outer), list(given.values()), needed, stops)
        totals = current.found = current.found or {}
        for index, grad in zip(leaves, found, strict=False):
            if grad is not None:
                totals[index] = totals[index] + grad if index in totals else grad
        return found[len(leaves) :]

    def differentiate(self, link: "_Link", grads: Grads, needed: list[bool], others: Sequence[Tensor] = ()) -> Grads:
        """The gradients of the link's leaves and of `others`. With `create_graph` they can be differentiated again."""
        create, found = torch.is_grad_enabled(), []
        roots = [root for root, grad in zip(link.roots, grads, strict=True) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        aliases = [grad.detach().requires_grad_() if create and grad.requires_grad else grad for grad in given]
        wanted = [*(leaf for leaf, need in zip(link.inner, needed, strict=True) if need), *others]
        if roots and wanted:
            with self._reading():
                found = list(torch.autograd.grad(roots, wanted, aliases, True, create, allow_unused=True))
        if places := [place for place, grad in enumerate(found) if create and grad is not None and grad.requires_grad]:
            self._linked = True
            inner = [*link.inner, *(alias for alias in aliases if alias.requires_grad)]
            outer = [*link.outer, *(grad for grad in given if grad.requires_grad)]
            linked = _Linked.apply(self, _Link([found[place] for place in places], inner, outer), *outer)
            for place, grad in zip(places, linked, strict=True):
                found[place] = grad
        results = iter(found)
        return [next(results, None) if need else None for need in (*needed, *[True] * len(others))]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        saved = self.recording.saved
        before, saved.read = saved.read, self._read
        try:
            with self.recording.recorder.on_capture_stream():
                yield
        finally:
            saved.read = before

    def _read(self, saved: Saved) -> Tensor:
        index, tensor = saved.argument, saved.tensor
        if index is None:
            if saved.overwritten and self._replayed:
                raise RuntimeError(_TWICE)
            return tensor
        base = self._saved[index]
        if version(base) != self._versions[index]:
            raise RuntimeError(_MODIFIED.format(tuple(base.shape)))
        if not saved.is_view:  # Like autograd, follow an assignment to `.data`.
            return self._arguments[index].detach()
        return base.as_strided(tensor.shape, tensor.stride(), base.storage_offset() + tensor.storage_offset())


def _without(position: int, grads: Grads) -> Grads:
    return tuple(None if place == position else grad for place, grad in enumerate(grads))


@dataclasses.dataclass
class _Link:
    """Values in the recording's autograd graph, its leaves, and the caller's tensors that those stand for."""

    roots: list[Tensor]
    inner: list[Tensor]
    outer: list[Tensor]


class _Linked(torch.autograd.Function):
    """Joins gradients from the recording's autograd graph to the caller's, for higher derivatives."""

    @staticmethod
    def forward(ctx: Any, call: _Call, link: _Link, *outer: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.link = call, link
        ctx.set_materialize_grads(False)
        return tuple(root.detach() for root in link.roots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = [will_run(node) for node, _ in ctx.next_functions]
        return None, None, *ctx.call.differentiate(ctx.link, grads, needed)


class ReplayedSegment(torch.autograd.Function):
    """Its output has no data. It only makes the segments run in their order, after the outputs' nodes."""

    @staticmethod
    def forward(ctx: Any, call: _Call, number: int, later: Tensor | None, *leaves: Tensor) -> Tensor:
        ctx.call, ctx.number = call, number
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=call.recording.recorder.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.call.segment_backward(ctx.number, ctx)


class ReplayedOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, index: int, outputs: list[Tensor], link: Tensor, *ancestors: Tensor) -> Tensor:
        ctx.call, ctx.index = call, index
        ctx.set_materialize_grads(False)
        return outputs[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *ctx.call.output_backward(ctx.index, grad, ctx.next_functions[0][0])


_apply_segment, _apply_output = map(direct_apply, (ReplayedSegment, ReplayedOutput))
