"""What a user has switched off: a part of a model, or all of normfuse in one thread."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from normfuse.runtime.compat.autograd import backward_pass, current_checkpoint, has_saved_tensor_hooks

SKIPPED = "_skipped_by_fuse"
"""An attribute of a module that stays in eager. It is plain data, so a pickle with it loads without normfuse."""
APART = "_has_options_of_its_own"
"""Likewise, of a part that is a region of its own, since the model around it has other options."""
skip_changes = [0]
"""Counts the changes of those attributes, of which a graph that holds the module would not know."""


class _Thread(threading.local):
    disabled_in: tuple[int, Any] | None = None
    """The backward pass and the checkpoint in which `disabled` was entered."""
    is_eager = False
    """Whether a region further out runs in eager, and so all that it holds."""


_thread = _Thread()
_checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that computed while disabled. They must recompute so, whenever and in whichever thread that is."""
_was_used = False


def is_skipped(module: Any) -> bool:
    return SKIPPED in vars(module)


def is_apart(module: Any) -> bool:
    """Whether a region around it must leave it out."""
    return SKIPPED in vars(module) or APART in vars(module)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Inside, this thread's calls of fused models and of normfuse's operators run in eager PyTorch."""
    global _was_used
    before, _was_used = _thread.disabled_in, True
    _thread.disabled_in = before if before and before[0] == backward_pass() else (backward_pass(), current_checkpoint())
    try:
        yield
    finally:
        _thread.disabled_in = before


def is_disabled() -> bool:
    if not _was_used:
        return False
    checkpoint, entered = current_checkpoint(), _thread.disabled_in
    if entered is None or entered[0] != backward_pass():
        return checkpoint is not None and checkpoint in _checkpoints
    if checkpoint is not None and checkpoint is not entered[1]:
        _checkpoints.add(checkpoint)
    return True


class whole_in_eager:
    """Inside, the regions that this thread calls run in eager."""

    def __enter__(self) -> None:
        self._before, _thread.is_eager = _thread.is_eager, True

    def __exit__(self, *_: Any) -> None:
        _thread.is_eager = self._before


def is_inside_eager() -> bool:
    """A checkpoint recomputes a part on its own, and must then find it taking the same way. So its parts decide."""
    return _thread.is_eager and not has_saved_tensor_hooks()
