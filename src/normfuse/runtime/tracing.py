"""How the operators meet torch.compile.

Dynamo keeps a call of an operator whole. The compiler then runs it on fake tensors, and its plan calls
registered operators where it would launch kernels.
"""

from collections.abc import Callable
from typing import Any

import torch

from normfuse.runtime import backend
from normfuse.runtime.compat import modes
from normfuse.runtime.compat.modes import depends_on_data, is_traced, recording_for_compiler

OPERATORS: dict[str, Callable[..., Any]] = {}
"""What `call` can call. A graph's arguments cannot be functions."""


def call(name: str, *arguments: Any) -> Any:
    """Calls an operator from code that Dynamo traces, as one node. Use it after `keeps_whole` or `prepare`."""
    return OPERATORS[name](*map(specialized, arguments))


def specialized(value: Any) -> Any:
    """A symbolic number's value, on which the compiled code then depends."""
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def prepare() -> None:
    # Dynamo runs imports for real. Marking the functions any earlier would make `import normfuse` load Dynamo.
    from normfuse.runtime import dynamo_marks  # noqa: F401


def keeps_whole(x: Any, *scalars: Any) -> bool:
    """Whether Dynamo traces this call, and should leave it to the kernels instead of tracing the reference."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(x, torch.Tensor) or not are_numbers(scalars):
        return False
    from normfuse.runtime import dynamo_marks

    return dynamo_marks.wants_kernels(x.device)


def records(tensors: tuple[Any, ...], *scalars: Any) -> bool:
    """Whether the compiler runs this call to record its registered operators."""
    if not recording_for_compiler():
        return False
    return are_numbers(scalars) and not any(map(depends_on_data, tensors))


def is_for_compiler() -> bool:
    """Whether this call is traced for anything but `fuse`, whose graph runs as it is."""
    if not torch.compiler.is_dynamo_compiling():
        return is_traced()
    from normfuse.runtime import dynamo_marks

    return not dynamo_marks.is_capturing()


def are_numbers(scalars: tuple[Any, ...]) -> bool:
    return not any(isinstance(value, torch.Tensor) for value in scalars)


def wants_kernels(device: torch.device) -> bool:
    """`fuse` matches the references, and can then extend their chains. An export must run without normfuse."""
    if modes.capturing or torch.compiler.is_exporting():
        return False
    return backend.backend() == "triton" or backend.why_not(device) is None
