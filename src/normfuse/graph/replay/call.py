"""One call that follows a template, and its place in the caller's autograd graph.

Each output has an autograd node that hands its gradient to the call. Then each segment's node runs its part of the
backward pass and returns its gradients. A backward pass other than the template's runs on the template's own autograd
graph instead, as ordinary calls.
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

from normfuse.graph.replay.saved import Saved
from normfuse.graph.replay.template import Memory, Passed, Template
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
from normfuse.runtime.compat.tensors import version

Grads = Sequence[Tensor | None]

UNUSUAL = "its backward pass keeps the graph, is differentiated or batched, or runs under other settings"
_TWICE = "Trying to backward through the graph a second time. Specify retain_graph=True"
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: an input, a "
    "parameter or a buffer of a fused model, with shape {}"
)


def follow(template: Template, arguments: tuple) -> tuple[Any, ...] | None:
    """The outputs, or None if the template cannot serve this call."""
    if (memory := template.begin(arguments)) is None:
        return None
    if not template.segments:
        try:
            return tuple(_forward(template, memory, arguments))
        finally:
            memory.release()
    call = _Call(template, memory, arguments)
    outputs = _forward(template, memory, arguments)
    call.save()
    link = None
    for number, leaves in reversed(list(enumerate(template.picks.leaves))):
        link = _apply_segment(call, number, link, *leaves(arguments))
    for index, ancestors in template.ancestors.items():
        outputs[index] = _apply_output(call, index, outputs, link, *[outputs[other] for other in ancestors])
    for index in template.intermediate:
        call.watched.append((weakref.ref(outputs[index]), hooks_of(outputs[index])))
    return tuple(outputs)


def _forward(template: Template, memory: Memory, arguments: tuple) -> list[Any]:
    outputs = [arguments[out.argument] if type(out) is Passed else out for out in memory.forward(arguments)]
    if template.written:
        torch.autograd.graph.increment_version(template.picks.written(arguments))
    return outputs


def is_plain_backward(grads: Grads, settings: tuple[Any, ...]) -> bool:
    """Whether the backward pass under way is one that a template made under `settings` can serve."""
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
    """It owns its memory until its backward pass has run, or never can."""

    def __init__(self, template: Template, memory: Memory, arguments: tuple) -> None:
        self.template: Any = template
        self._memory: Any = memory
        self.watched: list[tuple[Any, dict]] = []
        """The outputs that other outputs were computed from, and their hooks."""
        self._arguments = arguments
        self._pending = set(template.ancestors)
        self._passes: dict[int, _Pass] = collections.defaultdict(_Pass)
        self._replayed = self._linked = False

    def save(self) -> None:
        """As autograd would, holds the arguments that backward reads, and notes their versions."""
        self._saved = list(map(Tensor.detach, self.template.picks.saved(self._arguments)))
        self._versions = list(map(version, self._saved))

    def finish(self) -> None:
        memory, self._memory, self.template, self._arguments, self._saved = self._memory, None, None, (), []
        if memory is not None:
            memory.release()

    __del__ = finish

    def output_backward(self, index: int, grad: Tensor | None, link: Any) -> Grads:
        """Takes an output's gradient, and returns those of the outputs that it was computed from."""
        if index not in self._pending:
            raise RuntimeError(_TWICE)
        # A partial pass visits an output that others were computed from, even if it needs nothing behind that.
        current, ancestors = self._passes[backward_pass()], self.template.ancestors[index]
        is_partial = is_partial_backward()
        current.leaves_some = is_partial and not self.template.serves_one_pass and not all(self._needed(link))
        if not (keeps_graph() or current.leaves_some or (is_partial and index in self.template.intermediate)):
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
        template, current = self.template, self._passes[backward_pass()]
        leaves = template.segments[number]
        if number == 0 and current.found is None and not current.leaves_some and self._can_replay(current.given):
            self._replayed, template.credit = True, min(template.credit + 1, 8)
            self._memory.begin_backward(current.given)
        elif number == 0:
            template.credit -= 1
            self._run_eagerly(current, current.given, node)
        if current.found is None:
            gradients = self._memory.backward(number)
            gradients += [None] * (len(leaves) - len(gradients))
        else:
            gradients = [current.found.pop(index, None) for index in leaves]
        if number == len(template.segments) - 1:
            del self._passes[backward_pass()]
            if not self._pending and not self._linked:
                self.finish()
        return gradients

    def _can_replay(self, given: dict[int, Tensor]) -> bool:
        template, saved = self.template, self.template.picks.saved(self._arguments)
        return (
            not (self._replayed or self._linked)
            and {other for index in given for other in (index, *template.ancestors[index])} == template.reached
            and is_plain_backward(list(given.values()), template.settings)
            # It would run collectives that a rank which does not replay leaves out.
            and not (template.distributed and is_partial_backward())
            and list(map(version, self._saved)) == self._versions
            and list(map(Tensor.data_ptr, saved)) == list(map(Tensor.data_ptr, self._saved))
        )

    def _needed(self, node: Any) -> list[bool]:
        """From the first segment's node: which leaves' gradients the pass under way wants."""
        needed: list[bool] = []
        for leaves in self.template.segments:
            edges = [other for other, _ in node.next_functions]
            needed += map(will_run, edges[len(edges) - len(leaves) :])
            node = edges[0]
        return needed

    def _run_eagerly(self, current: _Pass, given: dict[int, Tensor], node: Any, until: Sequence[int] = ()) -> Grads:
        """Adds to the leaves' gradients, and returns those of the outputs `until`, beyond which nothing flows."""
        template, needed = self.template, self._needed(node)
        leaves = [index for segment in template.segments for index in segment]
        inner, outer = ([side[index] for index in leaves] for side in (template.aliases, self._arguments))
        roots, stops = ([template.outputs[index] for index in chosen] for chosen in (given, until))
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
        saved = self.template.saved
        before, saved.read = saved.read, self._read
        try:
            with self.template.on_own_stream():
                yield
        finally:
            saved.read = before

    def _read(self, saved: Saved) -> Tensor:
        index, tensor = saved.argument, saved.tensor
        if index is None:
            if saved.overwritten and self._replayed:
                raise RuntimeError(_TWICE)
            return self._memory.read(saved)
        place = self.template.picks.places[index]
        base = self._saved[place]
        if version(base) != self._versions[place]:
            raise RuntimeError(_MODIFIED.format(tuple(base.shape)))
        if not saved.is_view:  # Like autograd, follow an assignment to `.data`.
            return self._arguments[index].detach()
        return base.as_strided(tensor.shape, tensor.stride(), base.storage_offset() + tensor.storage_offset())


def _without(position: int, grads: Grads) -> Grads:
    return tuple(None if place == position else grad for place, grad in enumerate(grads))


@dataclasses.dataclass
class _Link:
    """Values in the template's autograd graph, its leaves, and the caller's tensors that those stand for."""

    roots: list[Tensor]
    inner: list[Tensor]
    outer: list[Tensor]


class _Linked(torch.autograd.Function):
    """Joins gradients from the template's autograd graph to the caller's, for higher derivatives."""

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
        return torch.empty(0, device=call.template.traits.device)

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
