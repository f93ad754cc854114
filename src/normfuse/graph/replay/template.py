"""One call of a graph, forward and backward, that stands for all later calls of its kind.

Its autograd graph is kept for good, to serve any backward pass that differs from its own.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.operators import Declined
from normfuse.graph.replay.saved import Saved, SavedTensors
from normfuse.ops.shared.memory import is_dense
from normfuse.runtime.compat.autograd import next_nodes, saves_tensors
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import borrow, version
from normfuse.runtime.plans import signature
from normfuse.runtime.python import closure

SEGMENTS = 6
"""Where backward is cut, it has about this many parts with equal bytes of gradients."""


class Passed(NamedTuple):
    """An output that is one of the arguments."""

    argument: int


class Picks(NamedTuple):
    """What a call takes from its arguments."""

    written: Callable[[tuple], tuple]
    saved: Callable[[tuple], tuple]
    places: dict[int, int]
    """For each argument that backward reads, its place among the `saved`."""
    leaves: list[Callable[[tuple], tuple]]
    """For each segment."""


class Memory(Protocol):
    """Runs one call's kernels, and has the values that its backward pass needs."""

    def forward(self, arguments: tuple) -> list[Any]:
        """The outputs, which belong to the caller. Those that are arguments are `Passed`."""

    def begin_backward(self, given: dict[int, Tensor]) -> None:
        """Takes the outputs' gradients out of `given`. Any that is missing is zero."""

    def backward(self, segment: int) -> list[Tensor]:
        """The gradients of the segment's first leaves."""

    def read(self, saved: Saved) -> Tensor:
        """This call's tensor in the place of one that the template saved, and that lies in no argument."""

    def release(self) -> None: ...


class Template:
    """For arguments just like `arguments`, with their parameters and buffers at the same addresses."""

    aliases: list[Any]
    saved: SavedTensors
    is_cut = False
    """Whether gradients leave in segments, and not all at the end of backward."""

    def __init__(self, traits: Traits, arguments: tuple, reached: frozenset[int]) -> None:
        """`reached` has the outputs that its backward pass reaches."""
        if reached and any(arguments[index].is_inference() for index in traits.state):
            raise Declined("a parameter or a buffer was made in inference mode, and backward cannot check it")
        if not all(is_dense(arguments[index]) for index in traits.inputs):
            raise Declined("an input is not dense in memory")
        self.traits, self.reached = traits, reached
        self.credit = 0
        """Backward passes that were like its own, less those that were not."""
        self.settings, self.distributed = library_settings(), is_distributed()
        self.segments: list[list[int]] = []
        """The leaves whose gradients are complete at the end of each part of backward.

        The last part also lists those that get a gradient only from outputs which have none here.
        """

    @functools.cached_property
    def picks(self) -> Picks:
        """For calls that follow it, once it is complete."""
        saved = sorted(self.saved.arguments)
        places = {index: place for place, index in enumerate(saved)}
        return Picks(picker(self.written), picker(saved), places, list(map(picker, self.segments)))

    def begin(self, arguments: tuple) -> Memory | None:
        """None if it cannot serve this call."""
        raise NotImplementedError

    def on_own_stream(self) -> contextlib.AbstractContextManager[None]:
        """For backward passes over its autograd graph."""
        return contextlib.nullcontext()

    def _end_segment(self, gradients: dict[int, Tensor]) -> list[int]:
        """Returns their leaves, in the order of `Memory.backward`."""
        raise NotImplementedError

    def _aliases(self, arguments: tuple, copies: dict[int, Tensor]) -> list[Any]:
        """The caller's own tensors have hooks, version counters, and histories on other streams."""
        aliases = list(arguments)
        for index in self.traits.state + self.traits.inputs:
            given = arguments[index]
            alias = copies[index] if index in copies else borrow(given)
            is_parameter = isinstance(given, torch.nn.Parameter)
            aliases[index] = (torch.nn.Parameter(alias) if is_parameter else alias).requires_grad_(given.requires_grad)
        return aliases

    def _run_forward(self, run: Callable[..., Any]) -> None:
        given = {index: self.aliases[index] for index in self.traits.inputs + self.traits.state}
        versions, forms = {index: version(alias) for index, alias in given.items()}, list(map(_form, given.values()))
        passed = {id(alias): Passed(index) for index, alias in given.items()}
        kind = self.traits.device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        with self.saved.hooks(), autocast:
            before = modes(kind)
            self.outputs: list[Any] = [passed.get(id(output), output) for output in run(*self.aliases)]
            if modes(kind) != before:
                raise Declined("it leaves autocast or the gradient mode changed")
        self.written = [index for index, count in versions.items() if version(given[index]) != count]
        if list(map(_form, given.values())) != forms:
            raise Declined("it changes an argument's shape, memory or `requires_grad`")
        self._check()
        self.ancestors, self._leaves = self._read_autograd_graph()
        self.intermediate = {other for ancestors in self.ancestors.values() for other in ancestors}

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
        upstream = {index: closure(next_nodes(root), next_nodes) for index, root in roots.items()}
        ancestors = {index: [i for i, root in roots.items() if root in nodes] for index, nodes in upstream.items()}
        variables = [{id(getattr(node, "variable", None)) for node in nodes} for nodes in upstream.values()]
        reach = {i: [id(self.aliases[i]) in ids for ids in variables] for i in self.traits.state + self.traits.inputs}
        leaves = [index for index, reaches in reach.items() if any(reaches)]
        # Backward from one output visits all leaves, if only with None. Hooks and earlier operators would see that.
        self.optional = [index for index in leaves if not all(reach[index])]
        if set(self.optional) & set(self.traits.inputs):
            raise Declined("only some of its outputs depend on an input that needs a gradient")
        return dict(sorted(ancestors.items(), key=lambda item: len(item[1]))), leaves

    def _run_backward(self, grads: dict[int, Tensor]) -> None:
        leaves = self._leaves
        self._complete: dict[int, Tensor] = {}
        total, done = sum(self.aliases[index].nbytes for index in leaves), 0

        def note(index: int, grad: Tensor | None) -> None:
            nonlocal done
            if grad is not None:
                self._complete[index], done = grad, done + self.aliases[index].nbytes
                if self.is_cut and total > done >= (len(self.segments) + 1) * total / SEGMENTS:
                    self._cut()

        with contextlib.ExitStack() as hooks, torch.autocast(self.traits.device.type, enabled=False):
            for index in leaves:
                hooks.enter_context(self.aliases[index].register_hook(functools.partial(note, index)))
            roots, variables = [self.outputs[i] for i in grads], [self.aliases[i] for i in leaves]
            found = torch.autograd.grad(roots, variables, list(grads.values()), True, allow_unused=True)
        self._cut([index for index, grad in zip(leaves, found, strict=True) if grad is None])

    def _cut(self, others: Sequence[int] = ()) -> None:
        complete, self._complete = self._complete, {}
        self.segments.append([*self._end_segment(complete), *others])


def picker(indices: Sequence[int]) -> Callable[[tuple], tuple]:
    """A function that takes these items from a tuple in one C call."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return signature(tensor), tensor.data_ptr()


def modes(device_type: str) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _begins_with_saved_tensors(node: Any) -> bool:
    """Whether a node before the first fork has some."""
    while not saves_tensors(node):
        following = next_nodes(node)
        if len(following) != 1:
            return False
        [node] = following
    return True
