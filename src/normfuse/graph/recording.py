"""A graph's forward and backward pass as two CUDA graphs, behind one autograd function.

Nothing that the caller sees lies in the graphs' memory: inputs are copied in, and outputs and gradients out.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.memory import extent, is_dense
from normfuse.runtime import torch_private
from normfuse.runtime.cuda_graphs import Recorder
from normfuse.runtime.torch_private import version

HOST_SHARE = 0.6
"""If the host issues a step in less of its time than this, the device sets the pace, and a replay gains nothing."""
COPIED_BYTES_PER_SECOND = 1e11
"""A replay may copy this much for each second of host time that it saves, which costs about a tenth of that time."""
NOMINAL_SECONDS = 1e-4
"""The host's time for one call of a graph, where the user wants the same choices in every run."""
_ADVICE = "The model is replayed as a CUDA graph; with NORMFUSE_REPLAY=0 it runs as usual"
_CHANGED = (
    "this backward pass must repeat a fused model's forward pass, but a parameter or an input has been modified by an "
    f"inplace operation since. {_ADVICE}"
)


class Declined(Exception):
    """Replaying these calls would not be right, or would not pay. The message says why."""


class Recording:
    """For arguments with the shapes and strides of `arguments`, and with their parameters and buffers."""

    def __init__(
        self, run: Callable[..., Any], roles: Sequence[str], calls: int, arguments: tuple, recorder: Recorder
    ) -> None:
        """`run` makes `calls` calls, and `roles` says what each of its arguments is."""
        self.retired = False
        """Whether a backward pass needed more than a replay, as later ones then will."""
        self._run, self._recorder, self._lock = run, recorder, threading.Lock()
        self._inputs, self._buffers, self._parameters = (
            [index for index, role in enumerate(roles) if role == kind] for kind in ("input", "buffer", "parameter")
        )
        kind = recorder.device.type
        self._modes = torch.is_grad_enabled(), torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._settings = torch_private.library_settings()
        self._buffer_memories = {_memory(arguments[index]) for index in self._buffers}
        if any(arguments[index].is_inference() for index in self._buffers + self._parameters):
            raise Declined("a parameter or a buffer was made in inference mode")
        if not all(is_dense(arguments[index]) for index in self._inputs):
            raise Declined("an input has gaps")
        with torch.inference_mode(False), torch.no_grad():
            aliases = list(arguments)  # The caller's own tensors have hooks, and histories on other streams.
            for index in self._parameters:
                aliases[index] = torch.nn.Parameter(arguments[index].detach(), arguments[index].requires_grad)
            self._copies = [arguments[index].clone() for index in self._inputs]
            for index, copy in zip(self._inputs, self._copies, strict=True):
                aliases[index] = copy.detach().requires_grad_(arguments[index].requires_grad)
            room = recorder.room()
            self._rehearse(aliases, calls, room)
            self._capture(aliases)
        if self._graphs.nbytes > room:
            raise Declined("it would hold too much memory")

    @contextlib.contextmanager
    def _as_called(self) -> Iterator[None]:
        grad, dtype, autocast = self._modes
        settings = torch_private.library_settings()
        torch_private.set_library_settings(self._settings)
        try:
            with torch.set_grad_enabled(grad), torch.autocast(self._recorder.device.type, dtype, autocast, False):
                yield
        finally:
            torch_private.set_library_settings(settings)

    @contextlib.contextmanager
    def _random_state(self, state: Tensor | None = None) -> Iterator[None]:
        generator = self._recorder.generator
        before = generator.get_state()
        try:
            generator.set_state(before if state is None else state)
            yield
        finally:
            generator.set_state(before)

    def _differentiate(self, output: Tensor, leaves: list[Tensor]) -> tuple[Any, ...]:
        with torch.autocast(output.device.type, enabled=False):
            return torch.autograd.grad(output, leaves, self._grad, allow_unused=True)

    def _rehearse(self, aliases: list[Any], calls: int, room: int) -> None:
        """Runs one step on copies of the buffers, to learn what it writes, saves and returns, and what limits it."""
        recorder, given, saved = self._recorder, list(aliases), set()
        for index in self._buffers:
            given[index] = given[index].clone()
        versions = {index: version(given[index]) for index in self._inputs + self._buffers}

        def pack(tensor: Tensor) -> Tensor:
            saved.add(tensor.data_ptr())
            return tensor.detach()

        recorder.synchronize()
        before, start = recorder.allocated(), time.perf_counter()
        with self._random_state(), self._as_called(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            outputs = self._run(*given)
        if recorder.allocated() - before > room:
            raise Declined("it would hold too much memory")
        self._result = next((index for index, output in enumerate(outputs) if output.requires_grad), None)
        self._leaves: list[int] = []
        if self._result is not None:
            leaves = [index for index in self._inputs + self._parameters if given[index].requires_grad]
            self._grad = torch.zeros_like(outputs[self._result])
            gradients = self._differentiate(outputs[self._result], [given[index] for index in leaves])
            self._leaves = [index for index, grad in zip(leaves, gradients, strict=True) if grad is not None]
        issued = time.perf_counter() - start
        recorder.synchronize()
        if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
            issued = calls * NOMINAL_SECONDS  # A replay may add gradients up in another order, so no clock may decide.
        elif issued < HOST_SHARE * (time.perf_counter() - start):
            raise Declined("the device sets the pace")

        self._reread = sorted({*self._parameters, *self._leaves})
        self._written = [index for index, count in versions.items() if version(given[index]) != count]
        self._saved = [index for index in self._buffers + self._parameters if _holds_any(given[index], saved)]
        memories = {_memory(value) for value in given if isinstance(value, Tensor)}
        if set(self._written) & set(self._inputs):
            raise Declined("it writes to an input")
        if len(set(map(_memory, outputs)) - memories) < len(outputs) or not all(map(is_dense, outputs)):
            raise Declined("an output is a view of an input or of another output, or has gaps")
        copied = [*outputs, *self._copies]
        if self._leaves:
            copied += [self._grad, *(given[index] for index in self._leaves + self._buffers)]
        if sum(tensor.nbytes for tensor in copied) > COPIED_BYTES_PER_SECOND * issued:
            raise Declined("copying its inputs and results would take too long")

    def _capture(self, aliases: list[Any]) -> None:
        # Buffers as each forward pass found them, in case its backward pass must run it again.
        buffers = [aliases[index] for index in self._buffers] if self._leaves else []
        self._snapshots = snapshots = [torch.empty_like(buffer) for buffer in buffers]
        result, leaves = self._result, [aliases[index] for index in self._leaves]
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        outputs, gradients = self._outputs, self._gradients
        pending: list[Tensor] = []

        def forward() -> None:
            for dtype in {buffer.dtype for buffer in buffers}:  # One launch serves only tensors of one dtype.
                torch_private.copy_each(*([t for t in side if t.dtype == dtype] for side in (snapshots, buffers)))
            with self._as_called():
                pending[:] = self._run(*aliases)
            outputs[:] = [output.detach() for output in pending]

        def backward() -> None:
            gradients[:] = self._differentiate(pending[result], leaves)  # type: ignore[index]

        self._graphs = self._recorder.capture([forward, backward] if leaves else [forward])

    def __call__(self, arguments: tuple) -> tuple[Tensor, ...] | None:
        """The outputs, or None while an earlier call still needs the recording's memory."""
        if any(_memory(arguments[index]) in self._buffer_memories for index in self._inputs):
            return None  # A copy of it would not see what the graph writes to the buffer.
        if not self._lock.acquire(blocking=False):
            return None
        call = _Call(self, self._lock)
        call.random_state = self._recorder.generator.get_state() if self._leaves else None
        with torch.no_grad():
            for index, copy in zip(self._inputs, self._copies, strict=True):
                copy.copy_(arguments[index])
            self._graphs.steps[0]()
            outputs = [output.clone() for output in self._outputs]
        torch.autograd.graph.increment_version([arguments[index] for index in self._written])
        if not self._leaves or self._result is None:
            call.finish()
            return tuple(outputs)
        call.arguments, call.state = arguments, self._state(arguments)
        leaves = [arguments[index] for index in self._leaves]
        outputs[self._result] = _apply(call, outputs[self._result : self._result + 1], *leaves)
        return tuple(outputs)

    def _state(self, arguments: tuple) -> tuple[list[int], ...]:
        """What must not change before a replayed backward pass, and what must not before a repeated forward pass."""
        saved = [arguments[index] for index in self._saved]
        return (
            list(map(version, saved)),
            list(map(Tensor.data_ptr, saved)),
            [version(arguments[i]) for i in self._reread],
        )

    def backward(self, call: "_Call", grad: Tensor) -> Sequence[Tensor] | None:
        """Ends the call's use of the recording. Where a replay cannot serve, it repeats the forward pass instead."""
        versions, places, reread = self._state(call.arguments)
        if versions != call.state[0]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"parameter or a buffer of a fused model. {_ADVICE}"
            )
        if places == call.state[1] and is_plain_backward(grad, self._settings):
            self._grad.copy_(grad)
            self._graphs.steps[1]()
            gradients = torch_private.multiply_each(self._gradients, 1)
            call.finish()
            return gradients
        self.retired = True
        if reread != call.state[2]:
            raise RuntimeError(_CHANGED)
        given = list(call.arguments)
        for index, kept in zip(self._buffers + self._inputs, self._snapshots + self._copies, strict=True):
            given[index] = given[index] if index in self._leaves else kept.clone()
        forward = functools.partial(self._repeat, given, call.random_state)
        call.repeated = _Repeated(forward, self._outputs[self._result or 0])
        call.finish()
        return None

    def _repeat(self, arguments: list[Any], random_state: Tensor | None) -> tuple[Tensor, list[Any]]:
        given = list(arguments)
        with self._random_state(random_state), self._as_called():
            for index in self._buffers:
                given[index] = given[index].clone()
            for index in self._leaves:  # Aliases keep apart leaves that were computed from each other.
                leaf = given[index]
                given[index] = leaf.view_as(leaf) if leaf.requires_grad else leaf.detach().requires_grad_()
            edges = [torch.autograd.graph.get_gradient_edge(given[index]) for index in self._leaves]
            return self._run(*given)[self._result], edges


class _Repeated:
    """An ordinary forward pass, whose backward pass can be differentiated, batched or run again."""

    def __init__(self, forward: Callable[[], tuple[Tensor, list[Any]]], expected: Tensor) -> None:
        self._forward = forward
        self._kept = self._checked(expected)

    def _checked(self, expected: Tensor) -> tuple[Tensor, list[Any]]:
        """Writes through `.data`, and those of fused optimizers, leave no trace but a changed result."""
        output, leaves = self._forward()
        one, other = (tensor.detach().nan_to_num(0, 0, 0).double() for tensor in (output, expected))
        if (one - other).norm() > 1e-3 * other.norm():
            raise RuntimeError(_CHANGED)
        return output, leaves

    def backward(self, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        # A second derivative passes through the graph that the first used, and frees it. So that gets its own.
        differentiable = torch.is_grad_enabled()
        output, leaves = self._checked(self._kept[0]) if differentiable else self._kept
        wanted = list(itertools.compress(leaves, needed))
        found = iter(torch.autograd.grad(output, wanted, grad, True, differentiable) if wanted else ())
        return [next(found) if need else None for need in needed]


def is_plain_backward(grad: Tensor, settings: tuple[Any, ...]) -> bool:
    """Whether the backward pass under way is one that a recording made under `settings` can serve."""
    unusual = torch_private.keeps_graph() or torch_private.needs_twin_backward(None, grad)
    return not unusual and torch_private.library_settings() == settings


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _holds_any(tensor: Tensor, addresses: set[int]) -> bool:
    start = tensor.data_ptr()
    end = start + extent(tensor) * tensor.element_size()
    return any(start <= address < end for address in addresses)


class _Call:
    """One replayed forward pass. It owns the recording's memory until its backward pass has run, or never can."""

    def __init__(self, recording: Recording, lock: Any) -> None:
        self.recording: Any = recording
        self.arguments: tuple = ()
        self.state: tuple[list[int], ...] = ()
        self.random_state: Tensor | None = None
        self.repeated: _Repeated | None = None
        self._lock = lock

    def finish(self) -> None:
        lock, self._lock, self.arguments, self.recording = self._lock, None, (), None
        if lock is not None:
            lock.release()

    __del__ = finish


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, output: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        call = ctx.call
        if call.recording is not None and (gradients := call.recording.backward(call, grad)):
            return None, None, *gradients
        if call.repeated is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        repeated, call.repeated = call.repeated, call.repeated if torch_private.keeps_graph() else None
        return None, None, *repeated.backward(grad, [torch_private.will_run(node) for node, _ in ctx.next_functions])


_apply = torch_private.direct_apply(Replayed)
