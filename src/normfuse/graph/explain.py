"""`explain`: runs a model as `fuse` would, notes what each chain did, and puts its state back."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from normfuse.graph import install
from normfuse.graph.report import Entry, Report
from normfuse.ops import batch_norm, normalize, pool, soft_margin
from normfuse.ops.batch_norm.module import is_cumulative
from normfuse.ops.product.unit import unit
from normfuse.runtime import cuda_graphs, notes, torch_private


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Says for each batch norm what `fuse` does with it in the call `model(*args, **kwargs)`, or why nothing.

    The model need not be fused. It runs once; its buffers and the random number generators are then put back.
    """
    from normfuse.graph.replay.eligibility import traits
    from normfuse.graph.replay.policy import why_not_now
    from normfuse.graph.rewrite import rewrite
    from normfuse.graph.runner import Runner

    install.check_model(model)
    recorder = _Recorder(model)
    replays: list[str] = []

    def backend(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graphs: list[Graph] = []
        rewrite(module, graphs.append)
        if any(isinstance(value, torch.Tensor) and cuda_graphs.recorder(value.device) for value in inputs):
            reason = why_not_now() or traits(module.graph).obstacle
            verdict = f"is not replayed: {reason}" if reason else "is replayed while the step is CPU-bound"
            replays.append(f"graph {len(replays) + 1} {verdict}")
        for graph in graphs:
            recorder.instrument(graph)
            graph.owning_module.recompile()  # type: ignore[union-attr]
        return module.forward

    runner = Runner(backend)
    with _state_restored(model):
        runner.call(model, args, kwargs)
    entries = recorder.entries
    for name, module in model.named_modules():
        if torch_private.is_batch_norm(module) and name not in entries:
            entries[name] = Entry(name, ("batch_norm",), None, _why_unseen(module, runner.failures))
    return Report(tuple(entries.values()), tuple(replays))


class _Recorder:
    """Notes chains as they run: only then are the tensors, and so the route and the module, known."""

    def __init__(self, model: nn.Module) -> None:
        self.entries: dict[str, Entry] = {}
        self._model = model

    def instrument(self, graph: Graph) -> None:
        for node in graph.nodes:
            if "matches" in node.meta:
                node.target = self._noting(node.target, node.meta["matches"])

    def _noting(self, target: Any, matches: list[tuple[Any, str]]) -> Callable[..., Any]:
        def batch_norms(*arguments: Any, **named: Any) -> Any:
            heard: list[notes.Note] = []
            token = notes.listener.set(heard)
            try:
                result = target(*arguments, **named)
            finally:
                notes.listener.reset(token)
            calls = arguments[1::-1] if target is unit else [arguments]
            for call, (chain, path), note in zip(calls, matches, heard, strict=True):
                name = self._name(call[1:5] if target in (batch_norm.chain, pool.chain) else call[4:8], path)
                ops = (note.product, *chain.ops) if note.product else chain.ops
                route = note.route and note.route + ", fork" * (arguments[-2] and call is calls[-1])
                self.entries.setdefault(name, Entry(name, ops, route, note.reason or chain.remark))
            return result

        def other(*arguments: Any) -> Any:
            if target is soft_margin.loss:
                plan: Any = soft_margin.route(*arguments)
            else:
                plan = normalize.route(*normalize.operands(*arguments[:3]), *arguments[3:])
            [(match, path)] = matches
            name = self._unused(f"{path}.{match.ops[-1]}".lstrip("."))
            route, reason = (None, plan) if isinstance(plan, str) else (plan.route, None)
            self.entries[name] = Entry(name, match.ops, route, reason)
            return target(*arguments)

        return other if target in (soft_margin.loss, normalize.blend_normalize) else batch_norms

    def _unused(self, name: str) -> str:
        candidates = (f"{name}_{count}" if count else name for count in itertools.count())
        return next(candidate for candidate in candidates if candidate not in self.entries)

    def _name(self, tensors: Sequence[Any], path: str) -> str:
        """The batch norm module that owns one of these tensors or that made the call, or else a name of its own."""
        wanted = {id(tensor) for tensor in tensors if tensor is not None}
        modules = {name: m for name, m in self._model.named_modules() if torch_private.is_batch_norm(m)}
        for name, module in modules.items():
            if wanted & set(map(id, (*module.buffers(recurse=False), *module.parameters(recurse=False)))):
                return name
        return path if path in modules else self._unused(f"{path}.batch_norm".lstrip("."))


def _why_unseen(module: Any, failures: list[Exception]) -> str:
    if is_cumulative(module) and not failures:
        return "with momentum=None, a forward of its own that reads the batch counter on the host cannot be captured"
    if failures:
        return str(failures[0]).strip().partition("\n")[0]
    return "it did not run, or ran outside the captured graphs; TORCH_LOGS=graph_breaks shows where those end"


@contextlib.contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """The model works on copies of its buffers, so that even their version counters stay as they are."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy modules that have not run yet, but must be initialized: call it once first")
    originals = [(slots, dict(slots)) for slots in map(torch_private.buffer_slots, model.modules())]
    copies = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
    gpus = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    try:
        for slots, buffers in originals:
            slots.update({name: copies.get(id(buffer)) for name, buffer in buffers.items()})
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for slots, buffers in originals:
            slots.clear()
            slots.update(buffers)
