"""Tells Dynamo how to treat the functions of `compiler.py`. Importing this loads Dynamo."""

import torch

from normfuse.runtime import compiler, torch_private

torch.compiler.allow_in_graph(compiler.call)
wants_kernels = torch.compiler.assume_constant_result(compiler.wants_kernels)


@torch.compiler.assume_constant_result
def is_capturing() -> bool:
    return torch_private.capturing
