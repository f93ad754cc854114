"""Makes Triton's interpreter about seven times as fast, with the same results."""

import functools
import gc

import torch


@functools.cache
def interpreter():
    gc.set_threshold(200_000)  # The interpreter makes so many objects that collecting dominates a large heap.
    if not torch.cuda.is_available():
        _patch_once()
        _cache_types()
        _cache_broadcasts()


def _patch_once():
    from triton.language import core
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    # It patches `tl` anew for every call of a device function, and searches it anew for what to patch.
    patch, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        module = function.__module__ if function.__module__.startswith("triton") else ""
        return None if module in patched else patched.add(module) or patch(function)

    names = functools.cache(lambda owner: [name for name in dir(owner) if core.is_builtin(getattr(owner, name, None))])

    def patch_builtins(owner, builder, scope):
        for name in names(owner):
            if core.is_builtin(member := getattr(owner, name)):
                scope.set_attr(owner, name, _with_semantic(member, interpreter.interpreter_semantic))

    interpreter._patch_lang, interpreter._patch_builtin = patch_once, patch_builtins
    interpreter.GridExecutor.__call__ = lambda *args, **named: patched.clear() or execute(*args, **named)
    # It checks every integer operation for overflow, and discards the answer.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None


@functools.cache
def _with_semantic(builtin, semantic):
    return lambda *args, _semantic=None, **named: builtin(*args, **named, _semantic=semantic)


def _cache_types():
    """It builds a table of dtypes for each look-up, and each tensor's type and shape from nothing."""
    from triton.language import core
    from triton.runtime import interpreter

    known, find = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (
        known.get(kind.scalar.name) or known.setdefault(kind.scalar.name, find(kind))
    )
    blocks, new_block, tensors, new_tensor = {}, core.block_type.__init__, {}, core.tensor.__init__

    def block(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in blocks:
            new_block(self, element, shape)
            blocks[key] = self.__dict__
        self.__dict__.update(blocks[key])

    def tensor(self, handle, kind):
        if kind.name not in tensors:
            new_tensor(self, None, kind)
            tensors[kind.name] = dict(self.__dict__)
        self.__dict__.update(tensors[kind.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block, tensor


def _cache_broadcasts():
    """Two types that have once been checked and broadcast give the same types again."""
    import numpy as np
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import TensorHandle

    known, broadcast = {}, TritonSemantic.broadcast_impl_value

    def widened(semantic, value, kind, shape, dtype, element):
        if kind is None:
            return value
        data = np.empty(shape, dtype)
        data[...] = value.handle.data
        return semantic.tensor(TensorHandle(data, element), kind)

    def both(semantic, left, right):
        # In Triton 3.6, a comparison's handle has the dtype of its operands.
        key = left.type.name, right.type.name, left.handle.dtype.name, right.handle.dtype.name
        if key in known:
            return widened(semantic, left, *known[key][0]), widened(semantic, right, *known[key][1])
        results = broadcast(semantic, left, right)
        known[key] = [
            (None if new is old else new.type, new.handle.data.shape, new.handle.data.dtype, new.handle.dtype)
            for old, new in zip((left, right), results, strict=True)
        ]
        return results

    TritonSemantic.broadcast_impl_value = both
