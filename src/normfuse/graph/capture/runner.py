"""Runs a region's `forward` through TorchDynamo, or as plain Python where it does not trace in one piece."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from normfuse.graph.capture import carriers, graphs
from normfuse.graph.capture.graphs import FusedGraph, Ran
from normfuse.graph.capture.policy import Busy, NotWhole, Policy, SetsUp
from normfuse.graph.capture.shortcut import Shortcut
from normfuse.graph.capture.tracer import Tracer
from normfuse.graph.options import Options
from normfuse.graph.passes import pipeline
from normfuse.graph.replay.kinds import WARMING_UP, checked
from normfuse.graph.replay.policy import REPLAYED, Replays
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat import dynamo
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks
from normfuse.runtime.switches import whole_in_eager

_MOST = 8
_ALL_REPLAYED = [REPLAYED]
_SETS_UP = "it sets something up in this call, so the next one is traced"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.latest = Ran()


class Runner:
    def __init__(self, name: str, options: Options, compiler: Callable[..., Any] | None, tracers: dict) -> None:
        """`tracers` may be shared. It has one for each kind of carrier, and under None that for plain tensors."""
        self.replays, self._thread, self.has_fused = Replays(name, options.replay), _Thread(), False
        self.was_busy = False
        """Whether a call has run in eager because another thread traced."""
        backend.skipped_passes(pipeline.OPTIONAL)  # Inside Dynamo, a wrong name would only end the trace.
        self._name, self._options, self._compiler, self._tracers = name, options, compiler, tracers
        self._replayed: dict[FusedGraph, Callable[..., Any]] = {}
        self._shortcut, self._plain = Shortcut(), self._tracer(None)
        self.policy = self._plain.policy
        """Of the latest call."""

    @property
    def ran(self) -> Ran:
        """By this thread's latest call."""
        return self._thread.latest

    def run(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[[], None]) -> Any:
        was_replayed = REPLAYED in self._thread.latest.outcomes
        ran = self._thread.latest = Ran(self._replayed_form)
        # Under a checkpoint, the policy must hear of the call.
        way = None if has_saved_tensor_hooks() else self._shortcut.take(self._plain, model, args, kwargs, was_replayed)
        if way is None:
            return self._through_dynamo(ran, model, args, kwargs, refresh)
        self.policy = self._plain.policy
        self.policy.count_call(was_traced=False)
        self.replays.count_call()
        outer, graphs.current.ran, checked.by = graphs.current.ran, ran, way.voucher
        try:
            return dynamo.run_untraced(way.run, model, args, kwargs)
        finally:
            checked.by = None
            graphs.current.ran, ran.replayed_form, ran.outcomes = outer, None, self.replays.latest

    def _through_dynamo(
        self, ran: Ran, model: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[[], None]
    ) -> Any:
        if dynamo.is_replaced():
            return self._in_eager("torch.compiler.set_stance has chosen another compiler", model, args, kwargs)
        values = *args, *kwargs.values()
        if any(
            type(value) is Tensor and value.is_nested for value in values
        ):  # A trace would fail for later calls too.
            return self._in_eager("it was given a nested tensor", model, args, kwargs)
        carrier = carriers.find(values)
        if isinstance(carrier, carriers.Carrier) and carrier.key not in self._tracers and len(self._tracers) >= _MOST:
            carrier = "its tensors have too many kinds of metadata"
        if isinstance(carrier, str):
            ran.why_not_traced = carrier
            return model.forward(*args, **kwargs)
        tracer = self._tracer(carrier)
        policy = self.policy = tracer.policy
        if (call := policy.begin(model, refresh)) is None:
            ran.why_not_traced = policy.closed.get(model.training)
            return model.forward(*args, **kwargs)
        self.replays.count_call()
        if has_saved_tensor_hooks() or threading.current_thread() is not threading.main_thread():
            dynamo.keep_cache_order()
        outer, graphs.current.ran, why_eager = graphs.current.ran, ran, None
        try:
            given = model, args, kwargs
            result = self._carrying(carrier, *given) if carrier else tracer.captured.call(*given)
        except Busy:  # An exception of the model's own must not follow from these.
            self.was_busy, why_eager = True, "another thread was tracing it"
        except SetsUp as setting_up:
            ran.traces, why_eager = call.traces, f"{_SETS_UP} ({setting_up})"
        finally:
            failure, graphs.current.ran, ran.carrier, ran.replayed_form = call.end(), outer, None, None
        if why_eager:
            return self._in_eager(why_eager, model, args, kwargs)
        policy.judge(model, call, failure)
        ran.traces = call.traces
        ran.outcomes, ran.why_not_traced = self.replays.latest, ran.why_not_traced or policy.closed.get(call.training)
        self.has_fused = self.has_fused or REPLAYED in ran.outcomes or any(graph.launches for graph in ran.graphs)
        return result

    def _in_eager(self, reason: str, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.ran.why_not_traced = reason
        with whole_in_eager():
            return model.forward(*args, **kwargs)

    def _carrying(self, carrier: carriers.Carrier, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        ran, tracer, unproven = graphs.current.ran, self._tracer(carrier), None
        ran.carrier = carrier
        try:
            named = {name: carrier.unwrapped(value) for name, value in kwargs.items()}
            return tracer.captured.call(model, tuple(map(carrier.unwrapped, args)), named)
        except carriers.Unproven as error:
            [unproven] = error.args
        except NotWhole:
            pass
        if unproven is None:
            return model.forward(*args, **kwargs)
        with whole_in_eager():
            result, found = carrier.observe(functools.partial(model.forward, *args, **kwargs))
        if isinstance(found, str):
            tracer.policy.close(model.training, found)
        else:
            unproven.examples, ran.why_not_traced = found, f"{WARMING_UP}: this call checked its subclass"
        return result

    def _tracer(self, carrier: carriers.Carrier | None) -> Tracer:
        if (key := carrier and carrier.key) not in self._tracers:
            is_patient = self._options.steps_aside and not self._compiler  # `verify` and `explain` judge a first call.
            policy = Policy(self._name, carrier.own_names() if carrier else None, is_patient)
            self._tracers.setdefault(key, Tracer(policy, self._options, self._compiler))
        return self._tracers[key]

    def _replayed_form(self, graph: FusedGraph) -> Callable[..., Any]:
        return self._replayed.get(graph) or self._replayed.setdefault(graph, self.replays.wrap(graph.run, graph.traits))

    def unreplayed_on(self) -> cuda_graphs.Recorder | None:
        """The recorder of the latest call's device, if that call ran old graphs that eager might beat."""
        ran = (latest := self.ran).graphs
        if REPLAYED in latest.outcomes or latest.traces or not ran or ran[0].traits.device is None:
            return None
        # Ranks that chose differently would run their collectives in different orders.
        return None if any(graph.traits.communicates for graph in ran) else cuda_graphs.recorder(ran[0].traits.device)

    def prospects(self) -> tuple[bool, bool]:
        """Whether calls like the latest may yet be replayed or get a launch list, and whether it was replayed."""
        ran = self.ran
        if ran.outcomes == _ALL_REPLAYED:
            return False, True
        if not ran.outcomes:
            return self.policy.will_try_again or _SETS_UP in (ran.why_not_traced or ""), False
        return any(WARMING_UP in outcome for outcome in ran.outcomes), REPLAYED in ran.outcomes
