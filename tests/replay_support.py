"""Turns replay on for a test. Without a GPU, a stand-in takes the place of CUDA graphs.

Like them it runs nothing that writes while it captures, and replays the same calls on the same memory. A replay
overwrites all that the other captures of its pool allocated.
"""

import contextlib
import functools
import itertools
import threading
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import batch
from support import DEVICE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normfuse.graph.replay import budget, call, clock
from normfuse.runtime import cuda_graphs, cuda_lanes
from normfuse.runtime.launch import Launch

both_ways = pytest.mark.parametrize("replays", ["recordings", "lists"], indirect=True)


class Net(nn.Module):
    def __init__(self, ending=lambda m, x, y: y, dropout=0.25):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.head, self.unused, self.ending = nn.Linear(24, 5), nn.Linear(1, 1), ending
        if DEVICE == "cpu":  # The interpreter then runs one program, not one for each channel.
            self.conv.to(memory_format=torch.channels_last)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("mask", torch.rand(24))
        self.register_buffer("spare", torch.ones(5))

    def forward(self, x):
        y = F.silu(self.bn2(self.dropout(F.relu(self.bn(self.conv(x))))) + x)
        return self.ending(self, x, self.head(y.flatten(1) * self.mask))


def alike(models, use):
    """Runs `use(model, x)` on both, and compares all that it returns or leaves behind."""
    x, results = batch(), []
    for model in models:
        torch.manual_seed(2)
        model.zero_grad()
        leaf = x.clone().requires_grad_()
        found = use(model, leaf * 1)
        state = [leaf.grad, [p.grad for p in model.parameters()], model.state_dict()]
        results.append((found, state, torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def pinned(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, values)


class Tape(list):
    def __init__(self, spoil):
        self.spoil = spoil

    def end(self):
        pass

    def destroy(self):
        self.clear()

    def replay(self):
        self.spoil()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self:
                step()


def run_into(targets, operator, args, kwargs):
    for target, result in zip(targets, tree_leaves(operator(*args, **kwargs)), strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(result)


class Taping(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, pool):
        super().__init__()
        self.memory, self.neighbours = [], pool.handle
        self.neighbours.append(self.memory)

    def spoil(self):
        for storage in (one for memory in self.neighbours if memory is not self.memory for one in memory):
            storage.fill_(255)

    def begin(self):
        self.tape = Tape(self.spoil)
        return self.tape

    def launch(self, run, launch, named):
        self.tape.append(functools.partial(run, launch, **pinned(named)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = self.dispatch(operator, args, kwargs or {})
        given, made = (
            {t.untyped_storage() for t in tree_leaves(values) if isinstance(t, torch.Tensor) and not t.is_meta}
            for values in ((args, kwargs), results)
        )
        self.memory += [] if "set_" in operator.name() else made - given
        return results

    def dispatch(self, operator, args, kwargs):
        name = operator.name()
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return self.run(operator, args, kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        is_meta = any(tensor.is_meta for tensor in tensors) or str(kwargs.get("device")) == "meta"
        if "empty" in name:  # Operators run on it while they are captured, and may take it for indices.
            return operator(*args, **kwargs).zero_()
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "set_" in name or is_meta:
            return operator(*args, **kwargs)
        assert torch.Tag.nondeterministic_seeded not in operator.tags or "attention" in name, "a graph drew numbers"
        if operator._schema.is_mutable:
            self.tape.append(functools.partial(operator, *pinned(args), **pinned(kwargs)))
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        return self.run(operator, args, kwargs)

    def run(self, operator, args, kwargs):
        results = operator(*args, **kwargs)
        self.tape.append(functools.partial(run_into, pinned(tree_leaves(results)), operator, *pinned((args, kwargs))))
        return results


class Streams(threading.local):
    """Without a GPU a stream is a number, and orders nothing."""

    current, is_capturing = 0, False


streams, _stream_numbers = Streams(), itertools.count(1)


def new_stream():
    return torch.cuda.Stream() if DEVICE == "cuda" else next(_stream_numbers)


@contextlib.contextmanager
def on_stream(stream):
    """None is the current one."""
    with torch.cuda.stream(stream) if DEVICE == "cuda" else contextlib.nullcontext():
        before, streams.current = streams.current, stream or streams.current
        try:
            yield
        finally:
            streams.current = before


class LaneStandIn(cuda_lanes.SharedLane):
    on_capture_stream, _stream = contextlib.nullcontext, None

    def __init__(self):
        super().__init__(torch.device("cpu"), types.SimpleNamespace(wait=id, record=id))

    def is_capturing(self):
        return streams.is_capturing

    def _callers_stream(self):
        return streams.current


class StandIn:
    """In the place of `cuda_graphs.Recorder`."""

    device = torch.device("cpu")
    allocated, room, has_memory_to_spare, limit = (lambda self, v=value: v for value in (0, 1 << 30, True, 1 << 40))

    def __init__(self):
        self.main_lane = LaneStandIn()
        self.main_lane.has_backward = True
        self.shared = cuda_lanes.SharedLanes([LaneStandIn() for _ in range(cuda_lanes.SHARED_LANES)])

    def is_current(self):
        return not streams.current

    def shared_lane(self):
        return self.shared.choose(streams.current)

    def new_pool(self, lane):
        return cuda_graphs.Pool([], lane)

    def stopwatch(self):
        return types.SimpleNamespace(stop=lambda: None, cpu_seconds=1.0, gpu_seconds=lambda: 1.0)

    @contextlib.contextmanager
    def capture(self, pool):
        taping, run, thread = Taping(pool), Launch.__call__, threading.get_ident()

        def launch(self, **named):
            return taping.launch(run, self, named) if threading.get_ident() == thread else run(self, **named)

        with (
            mock.patch.object(Launch, "__call__", launch),
            mock.patch.object(streams, "is_capturing", True),
            taping,
            cuda_graphs.Capture(taping.begin, pool.lane).running() as capture,
        ):
            pool.nbytes = pool.nbytes or 1
            yield capture


def recordings(model):
    return model._compiled_call_impl.region.runner.replays.recordings()


def reasons(model):
    return " ".join(model._compiled_call_impl.region.runner.replays.latest)


def turn_on(monkeypatch, lists=False):
    """The second call of a kind is recorded. Returns a list with one entry for each forward pass that is replayed.

    With `lists`, launch lists take the place of recordings.
    """
    monkeypatch.setenv("NORMFUSE_LAUNCH_LISTS" if lists else "NORMFUSE_REPLAY", "1")
    monkeypatch.setattr(clock, "CPU_SHARE", 0)  # Other tests share the device.
    monkeypatch.setattr(budget, "ORDINARY_CALLS", 1)
    monkeypatch.setattr(budget, "MOST_ORDINARY_CALLS", 1)
    main = threading.current_thread()
    monkeypatch.setattr(threading, "main_thread", lambda: main)
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "recorder", functools.cache(lambda device: StandIn()))
    seen, replay = [], call.follow

    def counted(recording, arguments):
        outputs = replay(recording, arguments)
        seen.extend([1] * (outputs is not None))
        return outputs

    monkeypatch.setattr(call, "follow", counted)
    return seen


def trains(model, x):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1), []
    for scale in (1, 2, 3):
        optimizer.zero_grad(set_to_none=scale == 1)
        outputs.append(model(x * scale))
        outputs[-1].square().sum().backward(inputs=list(model.parameters()))
        optimizer.step()
    return outputs


def penalizes_gradients(model, x):
    [dx] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    dx.square().sum().backward()
