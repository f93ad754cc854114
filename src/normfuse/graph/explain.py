"""`explain`: runs a model as `fuse` would, in a sandbox, and reports what became of it."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from normfuse.graph import sandbox
from normfuse.graph.capture import install
from normfuse.graph.capture.region import Region
from normfuse.graph.options import Options
from normfuse.graph.report import INDUCTOR, Entry, Report
from normfuse.runtime import cuda_graphs
from normfuse.runtime.compat.fx import forward_of
from normfuse.runtime.switches import is_skipped

_UNSEEN = "it did not run, or ran outside the captured graphs"
_ON_A_GPU = "No kernel runs on the CPU. This is what fuse would do with the same call on a Hopper GPU."
_REPLAYED = "is replayed while the step is CPU-bound"
_METHODS = {
    "in a chain": "fused with their norm",
    "depthwise": "on the depthwise kernels",
    "grouped": "regrouped for cuDNN",
    "narrow": "on the narrow kernels",
    "upsampled": "with their upsampling folded in",
}


def explain(model: nn.Module | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what `fuse` does with the call `model(*args, **kwargs)`. `model` may be a method, such as a training step.

    The model need not be fused. It runs once, and is left as it was, as are the random number generators.
    """
    from normfuse.graph.notes import NO_KERNEL, Notes, any_kind_of_norm, has_no_gpu, kind_of_norm
    from normfuse.graph.passes.pipeline import rewrite
    from normfuse.graph.replay.eligibility import traits
    from normfuse.graph.replay.policy import why_not_now

    module, replays, imagined = sandbox.module_of(model), list[str](), list[bool]()

    def new_region(chosen: Options) -> Region:
        def compiler(graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
            imagined.append(bool(tensors) and all(map(has_no_gpu, tensors)))
            graphs = rewrite(graph, chosen._replace(make=notes.new_op, imagines_gpu=imagined[-1]))
            if imagined[-1] or any(cuda_graphs.recorder(tensor.device) for tensor in tensors):
                reason = why_not_now(chosen.replay) or traits(graph.graph).obstacle
                verdict = f"is not replayed: {reason}" if reason else "is replayed" if chosen.replay else _REPLAYED
                replays.append(f"graph {len(replays) + 1} {verdict}")
            for one in graphs:
                notes.instrument(one)
            return forward_of(graph)

        return Region(chosen, compiler)

    with sandbox.sandbox(module, (args, kwargs)):
        notes = Notes(module)
        install.cover_anew(module, new_region)
        given, named = sandbox.map_tensors((args, kwargs), lambda tensor, _: sandbox.like_argument(tensor))
        model(*given, **named)
        regions = install.regions(module)
    for name, part in module.named_modules():
        if name not in notes.entries and (kind := any_kind_of_norm(part)):
            reason = "it is skipped" if is_skipped(part) else _why_unseen(name, regions)
            reason = reason if kind_of_norm(part) or is_skipped(part) else NO_KERNEL
            notes.entries[name] = Entry(name, (kind,), None, reason, reason)
    entries = tuple(notes.entries.values())
    breaks = tuple(dict.fromkeys(one for r in regions.values() if r.runner for one in r.runner.policy.breaks))
    summary = _summary(entries, notes.counts, replays, len(imagined), breaks)
    return Report(entries, tuple(replays), _ON_A_GPU * any(imagined), summary, breaks)


def _why_unseen(name: str, regions: dict[str, Region]) -> str:
    """From the innermost region around the norm that was called."""
    for _ in range(name.count(".") + 2):
        if (region := regions.get(name)) and region.calls:
            if region.runner is None:
                return region.latest.partition(": ")[2]
            return next(iter(region.runner.policy.closed.values()), _UNSEEN)
        name = name.rpartition(".")[0]
    return _UNSEEN


def _summary(
    entries: tuple[Entry, ...], counts: collections.Counter[str], replays: list[str], graphs: int, breaks: tuple
) -> tuple[tuple[str, str], ...]:
    """A line for each source of gain."""
    compiled, fused = sum(entry.route == INDUCTOR for entry in entries), sum(bool(entry.route) for entry in entries)
    chains = [f"{fused - compiled} of {len(entries) - compiled} chains fused"] * (len(entries) > compiled)
    chains += [f"Inductor compiles {compiled} layer or RMS norms"] * bool(compiled)
    total, ours = counts["convolutions"], {text: counts[name] for name, text in _METHODS.items() if counts[name]}
    kinds = [
        f"{count} {text}" for text, count in {**ours, "left to cuDNN": total - sum(ours.values())}.items() if count
    ]
    verdicts = collections.Counter(line.split(" ", 2)[2] for line in replays)
    replayed = [f"{count} of {graphs} graphs: {verdict.removeprefix('is ')}" for verdict, count in verdicts.items()]
    lines = {
        "Norms": "; ".join(chains) or "none",
        "Layouts": f"{counts['channels-last']} of {total} convolutions run channels-last" if total else "",
        "Convolutions": ", ".join(kinds),
        "Pieces": f"Inductor compiles {counts['pieces']}" if counts["pieces"] else "none for Inductor",
        "Replay": "\n".join(replayed) if graphs > 1 else "".join(f"the graph {verdict}" for verdict in verdicts),
        "Graph breaks": "\n".join(breaks) or "none",
    }
    return tuple((label, text) for label, text in lines.items() if text)
