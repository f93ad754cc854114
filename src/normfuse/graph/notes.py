"""Follows a rewritten graph as it runs, and notes for `explain` what becomes of each norm and convolution."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, Node

from normfuse.graph.capture.norms import kind_of_norm
from normfuse.graph.ir import conv
from normfuse.graph.ir.fusion import Aside, Fusion, fusion_at
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.layout.rules import MOVED
from normfuse.graph.report import INDUCTOR, Entry
from normfuse.ops.chain import dispatch, reference, stages
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.small.normalize import normalize
from normfuse.ops.small.soft_margin import soft_margin
from normfuse.runtime import backend, profiles
from normfuse.runtime.compat.fx import caller_of

NO_KERNEL = "fuse matches it over one last dimension of a fixed size, where its result is contiguous"
_OTHER_NORMS: dict[Any, str] = {
    **dict.fromkeys((nn.LayerNorm, F.layer_norm), "layer_norm"),
    **dict.fromkeys((nn.RMSNorm, F.rms_norm, torch.rms_norm), "rms_norm"),
}
Step = tuple[ChainSpec, dispatch.Decision, bool]
"""A decision, and whether it was carried out. A residual unit asks about its convolutions before it runs anything."""


def any_kind_of_norm(module: nn.Module) -> str | None:
    kinds = (kind for base, kind in _OTHER_NORMS.items() if isinstance(base, type) and isinstance(module, base))
    return kind_of_norm(module) or next(kinds, None)


def has_no_gpu(x: Any) -> bool:
    return x.device.type == "cpu" and backend.backend() == "auto"


def _uncompiled(piece: Any) -> Callable[..., Any]:
    """Compiling it would only take time."""

    def body(*arguments: Any) -> Any:
        return piece.body(*arguments)

    return body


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
        imagined = has_no_gpu(t.x) and t.x.numel() > 0
        return self.choose(t, profiles.PROFILES["nvidia"]) if imagined else super().plan(t, traced)

    def execute(self, decision: dispatch.Decision, t: Operands) -> Result:
        self._steps.append((self.spec, decision, True))
        if isinstance(decision, Declined) or not has_no_gpu(t.x):
            return super().execute(decision, t)
        return reference.forward(self.spec, t)


class Notes:
    """Only when a chain runs is its route known. Dynamo's caches keep this, so it holds only names."""

    def __init__(self, model: nn.Module) -> None:
        self.entries: dict[str, Entry] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        """Of the convolutions, of those in channels-last and on each of our kernels, and of the pieces."""
        self._steps: list[Step] = []
        self._names = {id(module): name for name, module in model.named_modules()}
        self._norms = {name for name, module in model.named_modules() if any_kind_of_norm(module)}
        self._owners = {
            id(tensor): name
            for name, module in reversed(list(model.named_modules()))
            for tensor in (*module.buffers(False), *module.parameters(False))
            if name in self._norms
        }

    def new_op(self, spec: ChainSpec) -> Any:
        return dispatch.new_op(spec, self.new_op, functools.partial(_NotingOp, self._steps))

    def instrument(self, graph: Graph) -> None:
        for node in graph.nodes:
            if fusion := fusion_at(node):
                for own in filter(None, (fusion, fusion.shortcut)):
                    self._count_convolution(own.node, own.spec.conv, "library")
                node.target = self._noting_chain(node.target, fusion)
            elif "small operator" in node.meta:
                node.target = self._noting_small(node.target, node.meta["small operator"], self._path(node))
            elif "piece" in node.meta:
                self.counts["pieces"] += 1
                node.target = _uncompiled(node.meta["piece"])
                for inner in node.meta["replaces"]:
                    self._note_other(inner, INDUCTOR, None)
            elif call := conv.read(node):
                self._count_convolution(node, call.conv, call.method)
            else:
                self._note_other(node, None, NO_KERNEL)
        graph.owning_module.recompile()  # type: ignore[union-attr]

    def _count_convolution(self, node: Node, call: Any, method: str) -> None:
        if call is not None and call.kind != "linear":
            is_inside = MOVED in node.meta or examples.has_channels_inside(node)
            self.counts.update(["convolutions", *["channels-last"] * is_inside, method])

    def _note_other(self, node: Node, route: str | None, reason: str | None) -> None:
        if kind := _OTHER_NORMS.get(node.target):
            name = self._name(self._path(node), kind)
            self.entries.setdefault(name, Entry(name, (kind,), route, reason, reason))

    def _noting_chain(self, op: Any, fusion: Fusion) -> Callable[..., Any]:
        main, side = ((self._path(one.node), one.remarks) for one in (fusion, fusion.shortcut or fusion))

        def chain(t: Operands, *shortcut: Operands) -> Any:
            try:
                result = op(t, *shortcut)
                for operands in shortcut:
                    self._note(operands, "deferred", *side)
                self._note(t, "adds_deferred", *main)
            finally:
                self._steps.clear()
            return result

        return chain

    def _note(self, t: Operands, role: str, path: str, remarks: list[str]) -> None:
        """Reads the steps of one norm, which end at a plan or at the norm itself. A shortcut's come first."""
        asked: Any = [decision for spec, decision, ran in self._steps if not ran and spec.role == role]
        reasons: list[Any] = [Aside(decision.reason or "") for decision in asked]
        while True:
            spec, last, _ = self._steps.pop(next(place for place, step in enumerate(self._steps) if step[2]))
            if not isinstance(last, Declined) or stages.outermost(spec).name == "norm":
                break
            reasons.append(Aside(last.reason or "") if spec.conv else last.reason)
        if isinstance(last, Declined):
            route, reasons = None, [last.reason]
        else:
            route = last.description + ", as a shortcut" * (spec.role == "deferred") + ", fork" * spec.fork
            reasons += remarks
            self.counts["in a chain"] += spec.conv is not None and spec.conv.kind != "linear"
        if not spec.norm.normalizes:
            return
        name = next(filter(None, map(self._owners.get, map(id, t.tensors))), None)
        name = name or self._name(path, f"{spec.norm.kind}_norm")
        advice = [reason for reason in reasons if not isinstance(reason, Aside)]
        texts = ("; ".join(dict.fromkeys(filter(None, some))) or None for some in (reasons, advice))
        self.entries.setdefault(name, Entry(name, spec.stage_names, route, *texts))

    def _noting_small(self, target: Any, ops: tuple[str, ...], path: str) -> Callable[..., Any]:
        def small(*arguments: Any) -> Any:
            if target is soft_margin.loss:
                plan: Any = soft_margin.find_plan(*arguments)
            else:
                plan = normalize.find_plan(*normalize.operands(*arguments[:3]), *arguments[3:])
            route = "one pass" if has_no_gpu(arguments[0]) else None if isinstance(plan, str) else plan.description
            name, reason = self._name(path, ops[-1]), None if route else plan
            self.entries[name] = Entry(name, ops, route, reason, reason)
            return target(*arguments)

        return small

    def _path(self, node: Node) -> str:
        return self._names.get(caller_of(node) or 0, "")

    def _name(self, path: str, kind: str) -> str:
        """The name of the norm module that made a call, or else a name of the call's own."""
        name = f"{path}.{kind}".lstrip(".")
        candidates = (f"{name}_{count}" if count else name for count in itertools.count())
        is_module = path in self._norms and kind.endswith("_norm")
        return path if is_module else next(candidate for candidate in candidates if candidate not in self.entries)
