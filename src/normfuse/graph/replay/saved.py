"""The tensors that a template's forward pass saves.

Its autograd graph is kept for good. Yet the saved tensors must be freed as its own backward pass uses them. So the
graph keeps only their places.
"""

import dataclasses
import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from normfuse.graph.replay.operators import unowned


@dataclasses.dataclass
class Saved:
    tensor: Tensor
    argument: int | None
    """The argument in whose memory it lies."""
    is_view: bool
    overwritten: bool = False
    """Whether the template's backward pass frees its memory."""


class SavedTensors:
    def __init__(self, state: Mapping[int, Tensor]) -> None:
        """`state` has the arguments that are used in place, by position. Each has a storage object of its own."""
        self.arguments: set[int] = set()
        """The arguments that backward reads."""
        self.read: Callable[[Saved], Tensor] | None = None
        """How the backward pass under way gets a saved tensor, unless it is the template's own."""
        self._state = {id(tensor.untyped_storage()): (index, tensor) for index, tensor in state.items()}
        self._intermediates: list[weakref.ref[Saved]] = []

    def disown(self) -> None:
        """Of those that the recorded backward pass has not used."""
        while self._intermediates:
            if (saved := self._intermediates.pop()()) is not None and not saved.overwritten:
                saved.tensor = self.let_go(saved.tensor)

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: (self.read or self._release)(saved))

    def _pack(self, tensor: Tensor) -> Saved:
        index, whole = self._state.get(id(tensor.untyped_storage()), (None, None))
        saved = self._new(tensor, index, tensor is not whole)
        self._intermediates.append(weakref.ref(saved)) if index is None else self.arguments.add(index)
        return saved

    _pack.only_keeps = True  # type: ignore[attr-defined]

    def _new(self, tensor: Tensor, argument: int | None, is_view: bool) -> Saved:
        return Saved(tensor.detach(), argument, is_view)

    def let_go(self, tensor: Tensor) -> Tensor:
        """What stays of a tensor whose memory is freed."""
        return unowned(tensor)

    def _release(self, saved: Saved) -> Tensor:
        tensor = saved.tensor
        if saved.argument is None:
            if saved.overwritten:
                raise RuntimeError("an operator reads a saved tensor twice, and its memory may be gone by then")
            saved.tensor, saved.overwritten = self.let_go(tensor), True
        return tensor
