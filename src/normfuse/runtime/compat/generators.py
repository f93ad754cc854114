"""Keeps the compilers from rewinding the global random generators. Importing this loads Dynamo.

They save those generators' states, and restore them seconds later. All that other threads drew meanwhile would be drawn
again. What normfuse has them compile draws nothing, so there is nothing to take back.
"""

import contextlib
import functools
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import convert_frame, utils
from torch._dynamo.types import ConvertFrameReturn

_lock = threading.RLock()


class _Setter:
    """Takes the place of a function that sets a generator's state, while any thread's next call is to be ignored."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._threads: set[int] = set()

    def ignore_next(self) -> None:
        with _lock:
            self._threads.add(threading.get_ident())
            if (function := getattr(self._owner, self._name)) is not self:
                self._function = function
                setattr(self._owner, self._name, self)

    def heed(self) -> bool:
        """Returns whether this thread's next call was to be ignored."""
        with _lock:
            was_ignored = threading.get_ident() in self._threads
            self._threads.discard(threading.get_ident())
            if not self._threads and getattr(self._owner, self._name) is self:
                setattr(self._owner, self._name, self._function)
        return was_ignored

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if not self.heed():
            self._function(*args, **kwargs)


_PYTHONS = _Setter(random, "setstate")
_SETTERS = (_PYTHONS, _Setter(torch.random, "set_rng_state"), _Setter(torch.cuda, "set_rng_state"))


def dynamo_leaves_them() -> Any:
    """A context for a thread that holds Dynamo's lock. The setters are replaced only after the trace has seen them."""
    trace = convert_frame.trace_frame._torchdynamo_orig_backend  # type: ignore[attr-defined]

    @convert_frame.preserve_global_state
    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            return trace(*args, **kwargs)
        finally:
            for setter in _SETTERS:
                setter.ignore_next()

    @functools.wraps(convert_frame.trace_frame)
    def trace_frame(*args: Any, **kwargs: Any) -> Any:
        try:
            return traced(*args, **kwargs)
        finally:
            for setter in _SETTERS:
                setter.heed()

    return mock.patch.object(convert_frame, "trace_frame", trace_frame)


def intercepted(context: Any, callback: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in Dynamo's context. Newer versions restore Python's generator after every callback, from C++."""

    def leaving(*args: Any) -> Any:
        try:
            return callback(*args)
        finally:
            _PYTHONS.ignore_next()

    chosen: Any = leaving if _restores_after_callbacks() else callback
    chosen._torchdynamo_orig_backend, context.callback = context.callback, chosen
    captured = context(function)

    def call(*args: Any) -> Any:
        try:
            return captured(*args)
        except BaseException:  # Ctrl-C may have come between the callback and the restoring.
            _PYTHONS.heed()
            raise

    return call


@functools.cache
def _restores_after_callbacks() -> bool:
    def callback(*_: Any) -> Any:
        _PYTHONS.ignore_next()
        return ConvertFrameReturn(apply_to_code=False)

    before = set_eval_frame(callback)  # type: ignore[arg-type]
    try:
        (lambda: None)()
    finally:
        set_eval_frame(before)
    return not _PYTHONS.heed()


@contextlib.contextmanager
def inductor_leaves_them() -> Iterator[None]:
    """For one thread at a time. Where an option has Inductor time kernels on noise, it still takes that back."""
    preserve, thread = utils.preserve_rng_state, threading.get_ident()

    def preserving() -> Any:
        return contextlib.nullcontext() if threading.get_ident() == thread else preserve()

    # A patch of `utils` itself would stay in any module that imports from it meanwhile.
    own_utils = types.SimpleNamespace(**vars(utils) | {"preserve_rng_state": preserving})
    with (
        mock.patch("torch._functorch.aot_autograd.preserve_rng_state", preserving),
        mock.patch("torch._inductor.compile_fx.dynamo_utils", own_utils),
    ):
        yield
