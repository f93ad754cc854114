"""`explain`: runs a model as `fuse` would, notes the dispatcher's decisions, and puts the model's state back."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, GraphModule

from normfuse.graph.capture import install
from normfuse.graph.capture.norms import kind_of_norm
from normfuse.graph.capture.region import Region
from normfuse.graph.ir.fusion import Fusion, fusion_at
from normfuse.graph.options import Options
from normfuse.graph.report import Entry, Report
from normfuse.ops.chain import dispatch, reference, stages
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.small.normalize import normalize
from normfuse.ops.small.soft_margin import soft_margin
from normfuse.runtime import backend, cuda_graphs, profiles
from normfuse.runtime.compat.fx import forward_of, module_path
from normfuse.runtime.compat.modules import buffer_slots

_OTHER_NORMS: dict[Any, str] = {
    **dict.fromkeys((nn.LayerNorm, F.layer_norm), "layer_norm"),
    **dict.fromkeys((nn.RMSNorm, F.rms_norm, torch.rms_norm), "rms_norm"),
}
_UNSEEN = "it did not run, or ran outside the captured graphs; TORCH_LOGS=graph_breaks shows where those end"
_ON_A_GPU = "No kernel runs on the CPU. This is what fuse would do with the same call on a Hopper GPU."
_NO_KERNEL = "normfuse has no kernel for this kind of norm"

Step = tuple[ChainSpec, dispatch.Decision, bool]
"""A decision, and whether it was carried out. A residual unit asks about its convolutions before it runs anything."""


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Says for each norm what `fuse` does with it in the call `model(*args, **kwargs)`, or why nothing.

    The model need not be fused. It runs once; its buffers and the random number generators are then put back.
    """
    from normfuse.graph.passes.pipeline import rewrite
    from normfuse.graph.replay.eligibility import traits
    from normfuse.graph.replay.policy import why_not_now

    install.check_model(model)
    notes = _Notes()
    replays: list[str] = []

    def compiler(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graphs = rewrite(module, Options(make=notes.new_op))
        if any(isinstance(value, torch.Tensor) and cuda_graphs.recorder(value.device) for value in inputs):
            reason = why_not_now() or traits(module.graph).obstacle
            verdict = f"is not replayed: {reason}" if reason else "is replayed while the step is CPU-bound"
            replays.append(f"graph {len(replays) + 1} {verdict}")
        for graph in graphs:
            notes.instrument(graph)
        return forward_of(module)

    with _state_restored(model), install.fused_meanwhile(model, lambda: Region(Options(), compiler)):
        notes.read_names(model)
        model(*args, **kwargs)
        regions = install.regions(model)
    for name, module in model.named_modules():
        if name not in notes.entries and (kind := _kind_of_norm(module)):
            reason = _why_unseen(name, regions) if kind_of_norm(module) else _NO_KERNEL
            notes.entries[name] = Entry(name, (kind,), None, reason)
    return Report(tuple(notes.entries.values()), tuple(replays), _ON_A_GPU * notes.imagines)


def _has_no_gpu(x: Any) -> bool:
    return x.device.type == "cpu" and backend.backend() == "auto"


class _NotingOp(dispatch.ChainOp):
    def __init__(self, steps: list[Step], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps = steps

    def decide(self, t: Operands) -> dispatch.Decision:
        decision = super().decide(t)
        if self.spec.role and self.spec.conv and isinstance(decision, Declined):
            self._steps.append((self.spec, decision, False))
        return decision

    def plan(self, t: Operands, traced: bool) -> dispatch.Decision:
        imagined = _has_no_gpu(t.x) and t.x.numel() > 0
        return self.choose(t, profiles.PROFILES["nvidia"]) if imagined else super().plan(t, traced)

    def execute(self, decision: dispatch.Decision, t: Operands) -> Result:
        self._steps.append((self.spec, decision, True))
        if isinstance(decision, Declined) or not _has_no_gpu(t.x):
            return super().execute(decision, t)
        return reference.forward(self.spec, t)


class _Notes:
    """Notes chains as they run: only then is the route known. Dynamo's caches keep this, so it holds only names."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.imagines = False
        self._steps: list[Step] = []
        self._owners: dict[int, str] = {}
        self._norms: set[str] = set()

    def read_names(self, model: nn.Module) -> None:
        for name, module in reversed(list(model.named_modules())):
            if _kind_of_norm(module):
                self._norms.add(name)
                self._owners |= {id(t): name for t in (*module.buffers(False), *module.parameters(False))}

    def new_op(self, spec: ChainSpec) -> Any:
        return dispatch.new_op(spec, self.new_op, functools.partial(_NotingOp, self._steps))

    def instrument(self, graph: Graph) -> None:
        for node in graph.nodes:
            if fusion := fusion_at(node):
                node.target = self._noting_chain(node.target, fusion)
            elif "small operator" in node.meta:
                node.target = self._noting_small(node.target, *node.meta["small operator"])
            elif kind := _OTHER_NORMS.get(node.target):
                name = self._name(module_path(node), kind)
                self.entries[name] = Entry(name, (kind,), None, _NO_KERNEL)
        graph.owning_module.recompile()  # type: ignore[union-attr]

    def _noting_chain(self, op: Any, fusion: Fusion) -> Callable[..., Any]:
        path, remarks, side = fusion.path, fusion.remarks, fusion.shortcut
        side_path, side_remarks = (side.path, side.remarks) if side else (path, [])

        def chain(t: Operands, *shortcut: Operands) -> Any:
            self.imagines |= _has_no_gpu(t.x)
            try:
                result = op(t, *shortcut)
                for operands in shortcut:
                    self._note(operands, "deferred", side_path, side_remarks)
                self._note(t, "adds_deferred", path, remarks)
            finally:
                self._steps.clear()
            return result

        return chain

    def _note(self, t: Operands, role: str, path: str, remarks: list[str]) -> None:
        """Reads the steps of one norm, which end at a plan or at the norm itself. A shortcut's come first."""
        reasons = [decision.reason for spec, decision, ran in self._steps if not ran and spec.role == role]  # type: ignore[union-attr]
        while True:
            spec, last, _ = self._steps.pop(next(place for place, step in enumerate(self._steps) if step[2]))
            if not isinstance(last, Declined) or stages.outermost(spec).name == "norm":
                break
            reasons.append(last.reason)
        route = None
        if isinstance(last, Declined):
            reasons = [last.reason]
        else:
            route = last.description + ", as a shortcut" * (spec.role == "deferred") + ", fork" * spec.fork
        name = next(filter(None, map(self._owners.get, map(id, t.tensors))), None)
        name = name or self._name(path, f"{spec.norm.kind}_norm")
        reason = "; ".join(dict.fromkeys(filter(None, reasons + remarks * bool(route))))
        self.entries.setdefault(name, Entry(name, spec.stage_names, route, reason or None))

    def _noting_small(self, target: Any, ops: tuple[str, ...], path: str) -> Callable[..., Any]:
        def small(*arguments: Any) -> Any:
            if target is soft_margin.loss:
                plan: Any = soft_margin.find_plan(*arguments)
            else:
                plan = normalize.find_plan(*normalize.operands(*arguments[:3]), *arguments[3:])
            if _has_no_gpu(arguments[0]):
                self.imagines, plan = True, types.SimpleNamespace(description="one pass")
            name = self._name(path, ops[-1])
            self.entries[name] = Entry(
                name, ops, *((None, plan) if isinstance(plan, str) else (plan.description, None))
            )
            return target(*arguments)

        return small

    def _name(self, path: str, kind: str) -> str:
        """The name of the norm module that made a call, or else a name of the call's own."""
        name = f"{path}.{kind}".lstrip(".")
        candidates = (f"{name}_{count}" if count else name for count in itertools.count())
        is_module = path in self._norms and kind.endswith("_norm")
        return path if is_module else next(candidate for candidate in candidates if candidate not in self.entries)


def _kind_of_norm(module: nn.Module) -> str | None:
    kinds = (kind for base, kind in _OTHER_NORMS.items() if isinstance(base, type) and isinstance(module, base))
    return kind_of_norm(module) or next(kinds, None)


def _why_unseen(name: str, regions: dict[str, Region]) -> str:
    """From the innermost region around the norm that was called."""
    for _ in range(name.count(".") + 2):
        if (region := regions.get(name)) and region.calls:
            if region.runner is None:
                return region.latest.partition(": ")[2]
            return next(iter(region.runner.policy.closed.values()), _UNSEEN)
        name = name.rpartition(".")[0]
    return _UNSEEN


@contextlib.contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """The model works on copies of its buffers, so that even their version counters stay as they are."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy modules that have not run yet, but must be initialized: call it once first")
    originals = [(slots, dict(slots)) for slots in map(buffer_slots, model.modules())]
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
