"""Runs one call of a model again and again, forward and backward, each time from the same state."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.graph import sandbox
from normfuse.graph.holdings import Holdings
from normfuse.runtime.compat.autograd import next_nodes
from normfuse.runtime.python import closure
from normfuse.verification.comparison import Key


class Change(NamedTuple):
    """Multiplies each of the weights' and inputs' elements by a random factor within `spread` of 1, or below it."""

    seed: int
    spread: float
    only_shrinks: bool = False


class Call:
    def __init__(self, target: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self.target, self.model, self.arguments = target, sandbox.module_of(target), _Arguments(args, kwargs)
        tensors = [*self.model.parameters(), *self.model.buffers(), *tensors_in(self.arguments, "").values()]
        devices = sorted({tensor.device for tensor in tensors}, key=lambda device: (device.type == "cpu", str(device)))
        self.device = devices[0] if devices else torch.device("cpu")
        self.gradient_scale = 1.0
        self.backward: str | None = None
        """How to go backward, once the first run has shown it: "ours", "whole", or "none" if the call does."""
        if any(tensor.is_meta for tensor in tensors):
            raise ValueError("the model or an argument is on the meta device, but verify needs values")

    @contextlib.contextmanager
    def steps(self, prepare: Callable[[nn.Module], None], dtype: torch.dtype | None = None) -> Iterator["Steps"]:
        """`prepare` gets the model in its sandbox."""
        with sandbox.sandbox(self.model, self.arguments, dtype) as copies:
            prepare(self.model)
            yield Steps(self, copies, dtype)


class _Arguments:
    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs


class Steps:
    def __init__(self, call: Call, copies: list[tuple[Tensor, Tensor]], dtype: torch.dtype | None) -> None:
        self._call, self._copies, self._dtype = call, copies, dtype
        self._holdings = Holdings(*sandbox.roots(call.model, call.arguments))
        self.generators = self._holdings.generators
        self._grads: dict[str, Tensor] = {}
        self._inputs: dict[int, tuple[str, Tensor]] = {}

    def run(self, changes: Sequence[Change]) -> dict[Key, Tensor]:
        """The outputs, the gradients, and what the call added to the buffers."""
        self._reset(changes)
        model, self._grads = self._call.model, {}
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        found = {Key("outputs", name): out.detach() for name, out in self.step().items()}
        for name, leaf in (*self._inputs.values(), *model.named_parameters()):
            if leaf.requires_grad and leaf.is_leaf and leaf.grad is not None:
                found[Key("gradients", name)] = leaf.grad
        for name, buffer in model.named_buffers():
            old = before.get(name)
            moves = old is not None and old.shape == buffer.shape and buffer.is_floating_point()
            found[Key("buffers", name)] = buffer.detach().double() - old if moves else buffer.detach().clone()  # type: ignore[operator]
        return {key: _comparable(tensor) for key, tensor in found.items()}

    def step(self) -> dict[str, Tensor]:
        """The call alone, from whatever state the model is in."""
        leaves = [tensor for tensor, _ in self._copies] + [tensor for _, tensor in self._inputs.values()]
        for leaf in leaves:
            leaf.grad = None
        torch.clear_autocast_cache()  # It would keep the weights' casts for as long as the caller's autocast lasts.
        given = sandbox.map_tensors(self._call.arguments, functools.partial(self._argument, {}))
        outputs = tensors_in(self._call.target(*given.args, **given.kwargs), "output")
        roots = {name: out for name, out in outputs.items() if out.requires_grad and torch.is_grad_enabled()}
        try:
            if roots and self._call.backward != "none":
                with torch.autocast(self._call.device.type, enabled=False):
                    self._backward(roots, leaves)
        except RuntimeError as error:
            other = "none" if "a second time" in str(error) else "whole" if "use_reentrant" in str(error) else None
            if self._call.backward or not other:
                raise
            self._call.backward = other
        self._call.backward = self._call.backward or "ours"
        return outputs

    def _backward(self, roots: dict[str, Tensor], leaves: list[Tensor]) -> None:
        if [grad.shape for grad in self._grads.values()] != [out.shape for out in roots.values()]:
            scale = self._call.gradient_scale
            self._grads = {name: _gradient(out, seed, scale) for seed, (name, out) in enumerate(roots.items())}
            own = set(map(id, leaves))
            self._others = [leaf for leaf in _leaves_of(roots.values()) if id(leaf) not in own]
        # What the call uses of another model gets no gradient. Its hooks run only past a reentrant checkpoint.
        is_whole = not self._others or self._call.backward == "whole"
        inputs = None if is_whole else [leaf for leaf in leaves if leaf.requires_grad]
        with sandbox.without_gradients(self._others):
            if inputs != []:
                torch.autograd.backward(list(roots.values()), list(self._grads.values()), inputs=inputs)

    def _argument(self, copies: dict[int, Tensor], tensor: Tensor, _: str) -> Tensor:
        own = self._inputs[id(tensor)][1]
        # The model may write to it, and a timing repeats the step.
        return own if own.requires_grad and tensor.is_leaf else copies.setdefault(id(tensor), own.clone())

    def _reset(self, changes: Sequence[Change]) -> None:
        self._holdings.restore()
        tensors = {id(t): (name.replace(".", "", 1), t) for name, t in tensors_in(self._call.arguments, "").items()}
        self._inputs = {key: (name, sandbox.copy_of(t, self._dtype)) for key, (name, t) in tensors.items()}
        with torch.no_grad():
            for copy, original in self._copies:
                if copy.shape != original.shape:  # The model has resized it.
                    copy.data = torch.empty_like(original, dtype=copy.dtype)
                copy.copy_(original)
            weights = [pair for pair in self._copies if isinstance(pair[0], nn.Parameter)]
            perturb(changes, [pair for pair in weights if _is_changeable(pair[1])])
            for own, given in ((self._inputs[key][1], t) for key, (_, t) in tensors.items() if _is_changeable(t)):
                _shrink_input(changes, own, given, is_image=given.dim() > 2 or not weights)


def _shrink_input(changes: Sequence[Change], own: Tensor, given: Tensor, is_image: bool) -> None:
    """Probabilities stay in their range, boxes' corners in their order, and whole numbers, such as labels, whole."""
    if is_image:
        perturb([change._replace(seed=change.seed + 1000, only_shrinks=True) for change in changes], [(own, given)])
    for change in changes if given.dim() == 2 and not is_image else ():
        own.copy_((own * (1 - change.spread * change.only_shrinks)).to(given.dtype))
    if torch.equal(given, given.round()):
        own.copy_(given)


def _is_changeable(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point() and tensor.itemsize > 1 and tensor.layout == torch.strided and not tensor.is_nested
    )


def perturb(changes: Sequence[Change], pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Each value stays one that its original's dtype has, so that a run in higher precision gets the same."""
    for seed, spread, only_shrinks in changes:
        generator = functools.cache(lambda device, seed=seed: torch.Generator(device).manual_seed(seed))
        for copy, original in pairs:
            wide = torch.promote_types(original.dtype, torch.float32)
            noise = torch.empty(copy.shape, dtype=wide, device=copy.device)
            noise.uniform_(-spread, 0 if only_shrinks else spread, generator=generator(copy.device))
            values = copy.to(wide)
            copy.copy_(torch.where(values.isfinite(), values.addcmul(values, noise), values).to(original.dtype))


def _gradient(out: Tensor, seed: int, scale: float) -> Tensor:
    """One for a loss. Otherwise it has a mean and follows the output, as a real loss's does."""
    if out.numel() < 2:
        return torch.full_like(out, scale)
    generator = torch.Generator(out.device).manual_seed(seed)
    grad = torch.empty(out.shape, dtype=torch.float32, device=out.device).normal_(0.25, 1, generator=generator)
    grad.add_(out.detach().real.tanh().nan_to_num_(), alpha=0.25)
    return grad.mul_(scale * min(max(2**14 / out.numel(), 2**-8), 1)).to(out.dtype)


def _leaves_of(roots: Any) -> list[Tensor]:
    nodes = closure((torch.autograd.graph.get_gradient_edge(root).node for root in roots), next_nodes)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _comparable(tensor: Tensor) -> Tensor:
    tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    sandbox.map_tensors(value, lambda tensor, path: found.setdefault(path, tensor), name)
    return found
