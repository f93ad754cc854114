"""Captures a graph's forward and backward pass. `call.py` replays them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.operators import Declined, Watched, unowned
from normfuse.graph.replay.saved import SavedTensors
from normfuse.ops.shared.memory import is_dense
from normfuse.runtime.compat.autograd import saves_tensors
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import base_of, borrow, version
from normfuse.runtime.cuda_graphs import Capture, Pool, Recorder, Step
from normfuse.runtime.plans import signature

SEGMENTS = 6
"""In distributed training, backward is cut into about this many parts with equal bytes of gradients."""


class Passed(NamedTuple):
    """An output that is one of the arguments."""

    argument: int


class Segment(NamedTuple):
    """A part of the backward pass, and the gradients that are complete at its end."""

    steps: list[Step]
    leaves: list[int]
    gradients: list[list[Tensor]]
    """Of the first leaves, in groups that one kernel can copy.

    Any other leaves get a gradient only from outputs that had none when this was recorded.
    """


class Recording:
    """For arguments just like `arguments`, with their parameters and buffers at the same addresses.

    It owns none of its pool's memory. A call must hold the pool's lock for as long as it needs what lies there.
    """

    def __init__(
        self, run: Callable[..., Any], traits: Traits, arguments: tuple, recorder: Recorder, pool: Pool,
        reached: frozenset[int],
    ) -> None:  # fmt: skip
        """`reached` has the outputs that the backward pass to be recorded reaches."""
        if any(arguments[index].is_inference() for index in traits.state):
            raise Declined("a parameter or a buffer was made in inference mode")
        if not all(is_dense(arguments[index]) for index in traits.inputs):
            raise Declined("an input is not dense in memory")
        self.recorder, self.pool, self.traits, self.reached = recorder, pool, traits, reached
        self.credit = 0
        """Backward passes that were replayed, less those that could not be."""
        self.last_used = 0
        self.settings, self.distributed = library_settings(), is_distributed()
        differentiable = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            with recorder.capture(pool) as self.capture:
                self.aliases = self._aliases(arguments)
                self.saved = SavedTensors({index: self.aliases[index] for index in traits.state})
                self.saved.arguments.update(traits.state if traits.recomputes else ())
                inputs, is_watched = [self.aliases[i] for i in traits.inputs], traits.draws or traits.has_unlisted
                with Watched(recorder.device, inputs, traits.has_unlisted) if is_watched else contextlib.nullcontext():
                    self._capture(run)
            self._disown()
        self.intermediate = {other for ancestors in self.ancestors.values() for other in ancestors}
        self.addresses = {index: self.aliases[index].data_ptr() for index in self.saved.arguments}
        """Of the parameters and buffers that backward reads."""
        self.copies = [self.aliases[index].data for index in traits.inputs]
        self.results = [out.data if isinstance(out, Tensor) else out for out in self.outputs]

    def _aliases(self, arguments: tuple) -> list[Any]:
        """The caller's own tensors have hooks, version counters, and histories on other streams."""
        aliases, inputs = list(arguments), set(self.traits.inputs)
        for index in self.traits.state + self.traits.inputs:
            given = arguments[index]
            alias = torch.empty_like(given) if index in inputs else borrow(given)
            is_parameter = isinstance(given, torch.nn.Parameter)
            aliases[index] = (torch.nn.Parameter(alias) if is_parameter else alias).requires_grad_(given.requires_grad)
        return aliases

    def _capture(self, run: Callable[..., Any]) -> None:
        given = {index: self.aliases[index] for index in self.traits.inputs + self.traits.state}
        versions, forms = {index: version(alias) for index, alias in given.items()}, list(map(_form, given.values()))
        passed = {id(alias): Passed(index) for index, alias in given.items()}
        self.outputs: list[Any] = [passed.get(id(output), output) for output in self._capture_forward(run)]
        self.forward = self.capture.cut()
        self.written = [index for index, count in versions.items() if version(given[index]) != count]
        if list(map(_form, given.values())) != forms:
            raise Declined("it changes an argument's shape, memory or `requires_grad`")
        self._check()
        self.ancestors, leaves = self._read_autograd_graph()
        self.grads = {index: torch.empty_like(self.outputs[index]) for index in sorted(self.reached)}
        self.segments = self._capture_backward(self.capture, leaves) if self.ancestors else []

    def _disown(self) -> None:
        """Gives the pool back what is still allocated, for its other recordings."""
        outputs = [output for output in self.outputs if isinstance(output, Tensor)]
        gradients = [grad for segment in self.segments for group in segment.gradients for grad in group]
        inputs = [self.aliases[index] for index in self.traits.inputs]
        for tensor in (*inputs, *outputs, *map(base_of, outputs), *self.grads.values(), *gradients):
            tensor.data = unowned(tensor)
        self.saved.disown()

    def _capture_forward(self, run: Callable[..., Any]) -> Sequence[Any]:
        kind = self.recorder.device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        with self.saved.hooks(), autocast:
            before = modes(kind)
            outputs = run(*self.aliases)
            if modes(kind) != before:
                raise Declined("it leaves autocast or the gradient mode changed")
        return outputs

    def _check(self) -> None:
        outputs = [output for output in self.outputs if isinstance(output, Tensor)]
        if set(self.written) & set(self.traits.inputs):
            raise Declined("it writes to an input")
        given = {id(value.untyped_storage()) for value in self.aliases if isinstance(value, Tensor)}
        if len({id(out.untyped_storage()) for out in outputs} - given) < len(outputs):
            raise Declined("an output is a view of an input or of another output")
        if not all(map(is_dense, outputs)):
            raise Declined("an output is not dense in memory")

    def _read_autograd_graph(self) -> tuple[dict[int, list[int]], list[int]]:
        """For each output that needs a gradient, the other outputs that it was computed from; and all the leaves."""
        roots = {i: out.grad_fn for i, out in enumerate(self.outputs) if isinstance(out, Tensor) and out.requires_grad}
        if None in roots.values() or (roots and not self.reached) or not self.reached <= roots.keys():
            raise Declined("its outputs do not need gradients as in earlier calls")
        self.serves_one_pass = len(roots) == 1 and _begins_with_saved_tensors(*roots.values())
        """Whether any backward pass frees what any other needs."""
        upstream = {index: _upstream(root) for index, root in roots.items()}
        ancestors = {index: [i for i, root in roots.items() if root in nodes] for index, nodes in upstream.items()}
        variables = [{id(getattr(node, "variable", None)) for node in nodes} for nodes in upstream.values()]
        reach = {i: [id(self.aliases[i]) in ids for ids in variables] for i in self.traits.state + self.traits.inputs}
        leaves = [index for index, reaches in reach.items() if any(reaches)]
        # Backward from one output visits all leaves, if only with None. Hooks and earlier operators would see that.
        self.optional = [index for index in leaves if not all(reach[index])]
        if set(self.optional) & set(self.traits.inputs):
            raise Declined("only some of its outputs depend on an input that needs a gradient")
        return dict(sorted(ancestors.items(), key=lambda item: len(item[1]))), leaves

    def _capture_backward(self, capture: Capture, leaves: list[int]) -> list[Segment]:
        segments: list[Segment] = []
        complete: dict[int, Tensor] = {}
        total, done = sum(self.aliases[index].nbytes for index in leaves), 0

        def cut(others: Sequence[int] = ()) -> None:
            groups: dict[Any, dict[int, Tensor]] = {}
            for index, grad in complete.items():
                groups.setdefault((grad.dtype, is_dense(grad)), {})[index] = grad.data
            order = [index for group in groups.values() for index in group]
            segments.append(Segment(capture.cut(), [*order, *others], [[*group.values()] for group in groups.values()]))
            complete.clear()

        def note(index: int, grad: Tensor | None) -> None:
            nonlocal done
            if grad is not None:
                complete[index], done = grad, done + self.aliases[index].nbytes
                if self.distributed and total > done >= (len(segments) + 1) * total / SEGMENTS:
                    cut()

        with contextlib.ExitStack() as hooks, torch.autocast(self.recorder.device.type, enabled=False):
            # DDP's buckets must take the same places among the norms' collectives as on a rank that does not replay.
            capture.before_insert = lambda: cut() if complete and self.distributed else None
            hooks.callback(setattr, capture, "before_insert", None)
            for index in leaves:
                hooks.enter_context(self.aliases[index].register_hook(functools.partial(note, index)))
            roots, variables = [self.outputs[i] for i in self.grads], [self.aliases[i] for i in leaves]
            found = torch.autograd.grad(roots, variables, list(self.grads.values()), True, allow_unused=True)
        cut([index for index, grad in zip(leaves, found, strict=True) if grad is None])
        return segments


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return signature(tensor), tensor.data_ptr()


def modes(device_type: str) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _begins_with_saved_tensors(node: Any) -> bool:
    """Whether a node before the first fork has some."""
    while not saves_tensors(node):
        following = [other for other, _ in node.next_functions if other is not None]
        if len(following) != 1:
            return False
        [node] = following
    return True


def _upstream(root: Any) -> set[Any]:
    """The autograd nodes that a backward pass from `root` reaches after it."""
    found, waiting = set(), [root]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found
