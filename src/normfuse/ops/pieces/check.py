"""Holds a compiled piece to the accuracy contract, against its own operators in eager, before it is first used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.contract import Differs, Precise, compare, gradients, informative, random_gradient

Run = Callable[[Sequence[Any]], Sequence[Tensor]]


def check(compiled: Run, body: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> None:
    """Raises `Differs`. Each side's results are freed once compared, so this holds little more than eager does."""
    given = [_leaf(value, seed) if isinstance(value, Tensor) else value for seed, value in enumerate(arguments)]
    eager, ours = body(*given), compiled(given)
    precise = Precise(body, given)
    for index in range(len(eager)):
        compare(f"result {index}", ours[index], eager[index], lambda index=index: precise.outputs()[index], False)  # type: ignore[misc]
    roots = [index for index, out in enumerate(eager) if out.requires_grad]
    if not roots:
        return
    edges = [[torch.autograd.graph.get_gradient_edge(side[index]) for index in roots] for side in (eager, ours)]
    keep_alive = [side[index].grad_fn for side in (eager, ours) for index in roots]
    del ours
    grads = [random_gradient(eager[index].detach(), index) for index in roots]
    del eager
    expected, found = (gradients(ends, given, grads) for ends in edges)
    del edges, keep_alive
    for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        if (got is None) != (wanted is None):
            raise Differs(f"argument {index} has a gradient on one side only")
        if got is not None and wanted is not None:
            exact = lambda index=index: precise.gradients(roots, grads)[index]  # noqa: E731
            compare(f"the gradient of argument {index}", got, wanted, exact, True)


def _leaf(tensor: Tensor, seed: int) -> Tensor:
    values = informative(tensor.detach(), seed)
    return (values.clone() if values.is_inference() else values).requires_grad_(tensor.requires_grad)
