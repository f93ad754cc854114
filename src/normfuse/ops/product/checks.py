"""What the products ask of their arguments. PyTorch's own checks follow, on the library's route."""

from typing import Any

from normfuse.ops.shared import checks


def check_product(kind: str, input: Any, matrix: Any, offset: Any, groups: Any = 1) -> None:
    """`kind` is "linear" or "conv", as in the arguments' names."""
    checks.floating("input", input)
    checks.floating(f"{kind}_weight", matrix)
    shape = tuple(matrix.shape)
    if matrix.dim() not in ((2,) if kind == "linear" else (3, 4, 5)):
        needs = "2 dimensions" if kind == "linear" else "3, 4 or 5 dimensions"
        raise RuntimeError(f"{kind}_weight has shape {shape}, but needs {needs}")
    if not isinstance(groups, int) or groups < 1:
        raise ValueError(f"groups is {groups!r}, but must be a positive integer")
    if input.dim() != matrix.dim() or input.shape[1] != shape[1] * groups:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but needs {matrix.dim()} dimensions and {shape[1] * groups} "
            f"channels for {kind}_weight of shape {shape}"
        )
    if offset is not None:
        checks.floating(f"{kind}_bias", offset)
        broadcasts = kind == "linear" and offset.dim() <= 2 and offset.shape[-1:] in ((), (1,), shape[:1])
        if offset.shape != shape[:1] and not broadcasts:
            raise RuntimeError(f"{kind}_bias has shape {tuple(offset.shape)}, but needs ({shape[0]},)")
    for name, tensor in ((f"{kind}_weight", matrix), (f"{kind}_bias", offset)):
        if tensor is not None:
            checks.same_device(name, tensor, "input", input)
            if tensor.dtype != input.dtype and not checks.autocasts(input):
                raise RuntimeError(f"{name} has dtype {tensor.dtype}, but needs that of input, {input.dtype}")
