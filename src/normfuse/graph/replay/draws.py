"""Keeps random numbers out of CUDA graphs. Each replay draws them by ordinary calls, and so gets eager's numbers."""

from typing import Any

import torch
from torch import Tensor

from normfuse.runtime import cuda_graphs
from normfuse.runtime.compat.modes import TorchDispatchMode, is_mutating
from normfuse.runtime.compat.tensors import borrow, tree_leaves, tree_map_only


class DrawsOutsideGraphs(TorchDispatchMode):
    """Under this, a capture allocates the results of a random operator and leaves the call to each replay."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Attention has the tag even with no dropout, which is the only way in which it is replayed.
        if torch.Tag.nondeterministic_seeded not in operator.tags or "attention" in operator.name():
            return operator(*args, **kwargs)
        given, named = tree_map_only(Tensor, borrow, (args, kwargs))
        if is_mutating(operator):
            cuda_graphs.outside_graphs(lambda: operator(*given, **named))
            return kwargs.get("out", args[0])
        device = kwargs.get("device") or next(t.device for t in tree_leaves(args) if isinstance(t, Tensor))
        shapes, options = tree_map_only(Tensor, lambda t: _like(t, "meta"), (args, kwargs))
        options |= {"device": torch.device("meta")} if "device" in options else {}
        results = tree_map_only(Tensor, lambda t: _like(t, device), operator(*shapes, **options))
        targets = list(map(borrow, tree_leaves(results)))

        def draw() -> None:
            for target, drawn in zip(targets, tree_leaves(operator(*given, **named)), strict=True):
                target.copy_(drawn)

        cuda_graphs.outside_graphs(draw)
        return results


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
