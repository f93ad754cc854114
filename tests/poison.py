"""Fills what the operators allocate with set bits, which are NaN in every float, so that unwritten output shows.

An import hook turns `torch.empty(...)` into `__poisoning__(torch.empty)(...)` in every module under `normfuse.ops`.
PyTorch itself is not patched, so Dynamo still recognizes its functions.
"""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import torch

ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def poisoning(allocate):
    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and _has_memory(tensor):
            tensor.untyped_storage().fill_(255)
        return tensor

    return poisoned


def _has_memory(tensor):
    if type(tensor) is not torch.Tensor or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor) and tensor.numel() > 0


def _wrapped(node):
    return ast.copy_location(ast.Call(ast.Name("__poisoning__", ast.Load()), [node], []), node)


class _Rewriter(ast.NodeTransformer):
    def visit_Attribute(self, node):
        self.generic_visit(node)
        on_torch = isinstance(node.value, ast.Name) and node.value.id == "torch"
        allocates = node.attr in ALLOCATORS and (on_torch or node.attr.startswith("new_"))
        return _wrapped(node) if allocates else node

    def visit_Call(self, node):
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ALLOCATORS:  # After `from torch import empty`.
            node.func = _wrapped(node.func)
        return node


class _Loader(SourceFileLoader):
    def get_code(self, name):
        """Neither reads nor writes cached bytecode, which other processes share."""
        tree = _Rewriter().visit(ast.parse(self.get_source(name)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__poisoning__ = poisoning
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if f"{name}.".startswith("normfuse.ops.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def install():
    assert "normfuse.ops" not in sys.modules, "the poison must be installed before normfuse is imported"
    sys.meta_path.insert(0, _Finder)
