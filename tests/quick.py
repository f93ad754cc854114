"""Makes Triton's interpreter about four times as fast, with the same results."""

import functools
import gc

import torch


@functools.cache
def interpreter():
    gc.set_threshold(200_000)  # The interpreter makes so many objects that collecting dominates a large heap.
    if torch.cuda.is_available():
        return
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    # It patches `tl` anew for every call of a device function.
    patch, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        module = function.__module__ if function.__module__.startswith("triton") else ""
        return None if module in patched else patched.add(module) or patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **named: patched.clear() or execute(*args, **named)
    # It checks every integer operation for overflow, and discards the answer.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
    # It builds a table of dtypes for each look-up.
    known, find = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (
        known.get(kind.scalar.name) or known.setdefault(kind.scalar.name, find(kind))
    )
