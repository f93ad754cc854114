"""The tensors that a recorded forward pass saves.

Its autograd graph is kept for good, to serve any backward pass that the recorded one cannot. Yet the saved tensors must
go back to the memory pool as the recorded backward pass uses them. So the graph keeps only their addresses.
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
    """The parameter or buffer in whose memory it lies."""
    is_view: bool
    overwritten: bool = False
    """Whether the recorded backward pass reuses its memory."""


class SavedTensors:
    def __init__(self, state: Mapping[int, Tensor]) -> None:
        """`state` has the parameters and buffers by their position, each with a storage object of its own."""
        self.arguments: set[int] = set()
        """The parameters and buffers that backward reads."""
        self.read: Callable[[Saved], Tensor] = _release
        """How the backward pass under way gets a saved tensor."""
        self._state = {id(tensor.untyped_storage()): (index, tensor) for index, tensor in state.items()}
        self._intermediates: list[weakref.ref[Saved]] = []

    def disown(self) -> None:
        """Of those that the recorded backward pass has not used."""
        while self._intermediates:
            if (saved := self._intermediates.pop()()) is not None and not saved.overwritten:
                saved.tensor = unowned(saved.tensor)

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: self.read(saved))

    def _pack(self, tensor: Tensor) -> Saved:
        index, whole = self._state.get(id(tensor.untyped_storage()), (None, None))
        saved = Saved(tensor.detach(), index, tensor is not whole)
        self._intermediates.append(weakref.ref(saved)) if index is None else self.arguments.add(index)
        return saved

    _pack.only_keeps = True  # type: ignore[attr-defined]


def _release(saved: Saved) -> Tensor:
    tensor = saved.tensor
    if saved.argument is None:
        if saved.overwritten:
            raise RuntimeError("an operator reads a saved tensor twice, and its memory may be gone by then")
        saved.tensor, saved.overwritten = unowned(tensor), True
    return tensor
