"""Tells Dynamo how to treat the functions of `compiler.py`. Importing this loads Dynamo."""

import torch

from normfuse.runtime import compiler

torch.compiler.allow_in_graph(compiler.call)
wants_kernels = torch.compiler.assume_constant_result(compiler.wants_kernels)
