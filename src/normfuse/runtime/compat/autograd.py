"""The backward pass under way, and autograd's nodes and hooks."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from normfuse.runtime.compat.modes import transformed
from normfuse.runtime.compat.names import find

_is_batched = find("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_is_zeros = find("Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr())
_saved_tensor_hooks = find("_C._autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True)
backward_pass = find("_C._current_graph_task_id", lambda: 0)
_will_execute = find("_C._will_engine_execute_node", lambda node: True)
_is_whole_backward = find("autograd._is_checkpoint_valid", lambda: False)
keeps_graph = find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)


def has_saved_tensor_hooks() -> bool:
    return _saved_tensor_hooks(True) is not None


def current_checkpoint() -> Any:
    """One object for a call of `checkpoint` that is not reentrant, while it computes and while it recomputes."""
    if not isinstance(hooks := _saved_tensor_hooks(True), tuple):
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    held = (cell.cell_contents for cell in pack.__closure__ or ())
    values = (value() if type(value) is weakref.ref else value for value in held)
    return next((value for value in values if type(value).__name__ == "_CheckpointFrame"), None)


def may_be_interrupted() -> bool:
    """Whether saving a tensor may end this forward pass, as in a checkpoint. Hooks marked `only_keeps` do not."""
    hooks: Any = _saved_tensor_hooks(True)
    return hooks is not None and not (isinstance(hooks, tuple) and hasattr(hooks[0], "only_keeps"))


def in_backward() -> bool:
    return backward_pass() != -1


def is_partial_backward() -> bool:
    """Whether the backward pass under way was asked for the gradients of certain tensors only."""
    return not _is_whole_backward()


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    """Hooks that are marked `only_counts` do not count."""
    after = tensor._post_accumulate_grad_hooks or {}
    return bool(tensor._backward_hooks) or not all(hasattr(hook, "only_counts") for hook in after.values())


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The dict in which `register_hook` will put this tensor's hooks."""
    tensor.register_hook(id).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def backward_of(node: Any) -> Callable[..., Any] | None:
    """The `backward` of this one node of an autograd graph, if it is an `autograd.Function`'s."""
    return node.apply if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def next_nodes(node: Any) -> list[Any]:
    """The autograd nodes to which this one sends gradients."""
    return [other for other, _ in node.next_functions if other is not None]


def saves_tensors(node: Any) -> bool:
    """This unpacks none of them."""
    return any(getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))


def will_run(node: Any) -> bool:
    """Whether the backward pass under way needs the gradient that goes to this autograd node."""
    try:
        return node is not None and _will_execute(node)
    except RuntimeError:  # It is a leaf that `autograd.grad` asked for.
        return True


def adds_to_unneeded(node: Any) -> bool:
    """Whether this is the node of a sum, whose first term's gradient the backward pass under way does not need."""
    return node.name() == "AddBackward0" and not will_run(node.next_functions[0][0])


def is_about_a_write(error: RuntimeError) -> bool:
    return "has been modified by an inplace operation" in str(error)


def saved_except(ctx: Any, places: set[int], error: RuntimeError) -> list[Any]:
    """`ctx.saved_tensors`, which raised `error`, with None at these places. A write to any other still raises."""
    saved = {place: one for place, one in enumerate(ctx._raw_saved_tensors) if one.data is not None}
    if all(one.unpack_hook for one in saved.values()):  # As in a replay. The results have no history.
        if torch.is_grad_enabled():
            raise error
        found = {place: one.unpack_hook(one.data).detach() for place, one in saved.items() if place not in places}
        found = {place: tensor.requires_grad_(tensor.is_floating_point()) for place, tensor in found.items()}
        return list(map(found.get, range(len(ctx._raw_saved_tensors))))
    # Autograd unpacks all or none, and does not check a tensor that has hooks. So each that it names gets some.
    spared = vars(ctx).setdefault("spared", set())
    spared.update(places)
    try:
        while True:
            try:
                return [None if place in places else tensor for place, tensor in enumerate(ctx.saved_tensors)]
            except RuntimeError as latest:
                named = [place for place in places & saved.keys() if _is_named(saved[place], str(latest))]
                if not named:
                    raise (latest if is_about_a_write(latest) else error) from None
                place = min(named)
                saved[place].register_hooks(torch.Tensor.detach, functools.partial(_spare, place, spared, str(latest)))
    finally:
        spared.clear()


def _is_named(saved: Any, message: str) -> bool:
    tensor = saved.data
    return not saved.unpack_hook and f"{list(tensor.shape)}]" in message and f"at version {tensor._version};" in message


def _spare(place: int, spared: set[int], message: str, tensor: torch.Tensor) -> torch.Tensor:
    """Hooks stay, so this one raises as autograd would, for any later pass that needs the tensor."""
    if place not in spared:
        raise RuntimeError(message)
    return tensor


def needs_reference_backward(plan: Any, *grads: torch.Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated, batched or traced, or has a gradient with no memory."""
    if hasattr(plan, "registered"):  # Such a plan exists to be traced.
        return False
    for grad in grads:
        if grad is not None and (type(grad) is not torch.Tensor or _is_batched(grad) or _is_zeros(grad)):
            return True
    return torch.is_grad_enabled() or transformed()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which serves torch.func alone.

    Like PyTorch's operators, it records nothing under `inference_mode`, even inside `enable_grad`.
    """
    apply = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    unrecorded = torch.no_grad()(apply)
    return lambda *arguments: (unrecorded if torch.is_inference_mode_enabled() else apply)(*arguments)
