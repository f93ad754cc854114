"""Tells Dynamo how to treat the functions of `tracing.py`. Importing this loads Dynamo."""

import torch

from normfuse.runtime import tracing
from normfuse.runtime.compat import modes

torch.compiler.allow_in_graph(tracing.call)
wants_kernels = torch.compiler.assume_constant_result(tracing.wants_kernels)


@torch.compiler.assume_constant_result
def is_capturing() -> bool:
    return modes.capturing
