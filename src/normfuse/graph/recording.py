"""A graph's forward and backward pass as two CUDA graphs, behind one autograd function.

Nothing that the caller sees lies in the graphs' memory: inputs are copied in, and outputs and gradients out.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import twin_gradients
from normfuse.ops.shared.memory import is_dense
from normfuse.runtime import torch_private
from normfuse.runtime.cuda_graphs import Recorder
from normfuse.runtime.torch_private import version

HOST_SHARE = 0.6
"""If the host issues a step in less of its time than this, the device sets the pace, and a replay gains nothing."""
COPIED_BYTES_PER_SECOND = 1e11
"""A replay may copy this much for each second of host time that it saves, which costs about a tenth of that time."""


class Declined(Exception):
    """Replaying these calls would not be right, or would not pay. The message says why."""


class Recording:
    """For arguments with the shapes and strides of `arguments`, and with their parameters and buffers."""

    def __init__(self, run: Callable[..., Any], roles: Sequence[str], arguments: tuple, recorder: Recorder) -> None:
        self.retired = False
        """Whether a backward pass needed more than a replay, as later ones then will."""
        self._run, self._recorder, self._lock = run, recorder, threading.Lock()
        self._inputs, self._buffers, self._parameters = (
            [index for index, role in enumerate(roles) if role == kind] for kind in ("input", "buffer", "parameter")
        )
        kind = recorder.device.type
        self._modes = torch.is_grad_enabled(), torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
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
            self._rehearse(aliases, room)
            self._capture(aliases)
        if self._graphs.nbytes > room:
            raise Declined("it would hold too much memory")

    @contextlib.contextmanager
    def _as_called(self) -> Iterator[None]:
        grad, dtype, autocast = self._modes
        with torch.set_grad_enabled(grad), torch.autocast(self._recorder.device.type, dtype, autocast, False):
            yield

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

    def _rehearse(self, aliases: list[Any], room: int) -> None:
        """Runs one step on copies of the buffers, to learn what it writes, saves and returns, and what limits it."""
        recorder, given, saved = self._recorder, list(aliases), set()
        for index in self._buffers:
            given[index] = given[index].clone()
        versions = {index: version(given[index]) for index in self._inputs + self._buffers}

        def pack(tensor: Tensor) -> Tensor:
            saved.add(_memory(tensor))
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
        if issued < HOST_SHARE * (time.perf_counter() - start):
            raise Declined("the device sets the pace")

        self._reread = sorted({*self._parameters, *self._leaves})
        self._written = [index for index, count in versions.items() if version(given[index]) != count]
        self._saved = [index for index in self._buffers + self._parameters if _memory(given[index]) in saved]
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

    def backward(self, call: "_Call", grad: Tensor) -> Sequence[Tensor | None]:
        versions, places, reread = self._state(call.arguments)
        if versions != call.state[0]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                "parameter or a buffer of a fused model"
            )
        if call.replayed or places != call.state[1] or torch_private.needs_twin_backward(self, grad):
            self.retired = True
            if reread != call.state[2]:
                raise RuntimeError(
                    "this backward pass must repeat a fused model's forward pass, but a parameter or an input has been "
                    "modified by an inplace operation since. NORMFUSE_REPLAY=0 avoids the repetition"
                )
            gradients = self._recompute(call, grad)
        else:
            call.replayed = True  # The replay overwrites what the forward pass saved.
            self._grad.copy_(grad)
            self._graphs.steps[1]()
            gradients = torch_private.multiply_each(self._gradients, 1)
        if not torch_private.keeps_graph():
            call.finish()
        return gradients

    def _recompute(self, call: "_Call", grad: Tensor) -> Sequence[Tensor | None]:
        """The gradients from an ordinary forward pass, which can be differentiated, batched or repeated."""
        given = list(call.arguments)
        for index, kept in zip(self._buffers + self._inputs, self._snapshots + self._copies, strict=True):
            given[index] = given[index] if index in self._leaves else kept.clone()

        def forward(*leaves: Tensor) -> Tensor:
            for index, leaf in zip(self._leaves, leaves, strict=True):
                given[index] = leaf
            with self._random_state(call.random_state), self._as_called():
                return self._run(*given)[self._result]

        return twin_gradients(forward, [given[index] for index in self._leaves], [True] * len(self._leaves), grad)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Call:
    """One replayed forward pass. It owns the recording's memory until its backward pass has run, or never can."""

    def __init__(self, recording: Recording, lock: Any) -> None:
        self.recording: Any = recording
        self.arguments: tuple = ()
        self.state: tuple[list[int], ...] = ()
        self.random_state: Tensor | None = None
        self.replayed = False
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
        if ctx.call.recording is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        return None, None, *ctx.call.recording.backward(ctx.call, grad)


_apply = torch_private.direct_apply(Replayed)
