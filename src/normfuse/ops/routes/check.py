"""Compares a convolution's kernels with PyTorch before their first use, on a GPU that they have never run on."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.layout import wrappers
from normfuse.ops.shared import contract
from normfuse.ops.shared.contract import Differs
from normfuse.ops.shared.distance import pixels
from normfuse.runtime import cuda_graphs, launch, progress
from normfuse.runtime.compat.modes import without_autocast, without_dispatch_modes, without_overrides
from normfuse.runtime.compat.names import versions
from normfuse.runtime.profiles import Profile
from normfuse.runtime.python import first_line

UNCHECKED = "the convolution's kernels have not been checked on this GPU, and cannot be while a call is recorded"
NO_MEMORY = "memory ran out while the convolution's kernels were checked"
_LARGEST = 2.0**30
"""Beyond this and its inverse, sums of squares could leave float32's range."""

Needs = tuple[bool, bool, bool]
Prologue = Callable[[Tensor, Tensor], tuple[Any, Callable[[torch.dtype], Tensor]]]
"""For a backward kernel that first takes its gradient through later stages. Given the output and that gradient, which
it may change, it returns `backward`'s last argument, and a function that gives the output's own gradient in a dtype."""
Epilogue = Callable[[Tensor, Tensor, Tensor | None, Tensor], tuple[Tensor, Callable[[Tensor], Tensor]]]
"""For a forward kernel with later stages. Given `x`, the weight, the bias and the plain output, it returns that
kernel's result, and those stages as a function of the plain output."""


class Convolution(Protocol):
    """Its output is dense and channels-last."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def profile(self) -> Profile: ...

    @property
    def forward(self) -> Callable[..., Tensor]:
        """Takes `x`, the weight and the bias, and with moments the tensor for `store_moments`."""

    @property
    def backward(self) -> Callable[..., Sequence[Tensor | None]]:
        """Takes the gradient, `x`, the weight and the needs. Returns the gradients of `x`, the weight and the bias."""


_verdicts: weakref.WeakKeyDictionary[Any, dict[tuple, str | None]] = weakref.WeakKeyDictionary()
failures: list[str] = []
"""Why each plan was declined."""


class _ProvesNothing(Exception):
    """Some values are not finite, or are too large or small to compare."""


def why_untrusted(
    convolution: Convolution, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None,
    needs: Needs | None = None, *, splits: int = 0, prologue: Prologue | None = None, epilogue: Epilogue | None = None,
) -> str | None:  # fmt: skip
    """Why PyTorch must run this call, or None. Ask at every call, since the answer for a recorded one is not final.

    A launch is reused unchecked, so the weight and the bias must have the dtypes in which the kernels will get them.

    Args:
        needs: as `backward` will get them. By default, the gradients that autograd will ask for.
        splits: how many partial moments forward stores for each channel, if it will be asked to.
    """
    if not convolution.profile.checks_convolutions:
        return None
    if needs is None:
        needs = _is_tracked(x), _is_tracked(weight), _is_tracked(bias)
    trial = _Trial(convolution, conv, needs, splits, prologue, epilogue)
    variant = needs, splits, prologue is None, epilogue is None
    return verdict_once(convolution, variant, x.device, functools.partial(trial.run, x, weight, bias))


def verdict_once(owner: Any, variant: tuple, device: torch.device, trial: Callable[[], None]) -> str | None:
    """Why the kernels of `owner` failed `trial`, which raises `Differs`, and runs at the first call that it can."""
    verdicts = _verdicts.setdefault(owner, {})
    if variant in verdicts:
        return verdicts[variant]
    if launch.is_only_compiling():  # Its tensors are blank, and its results are dropped.
        return None
    if _is_recorded(device):
        return UNCHECKED
    # Any other first call ends with a verdict, because a checkpoint must recompute in the way that it computed.
    if reason := verdicts.setdefault(variant, _verdict(trial)):
        _report(reason)
    return reason


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _is_recorded(device: torch.device) -> bool:
    if launch.listener.get() or cuda_graphs.current_capture():
        return True
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _verdict(trial: Callable[[], None]) -> str | None:
    from triton.errors import TritonError

    try:
        with progress.timed(), _unobserved():
            trial()
    except Differs as difference:
        return f"the convolution's kernels differ from PyTorch on this GPU: {difference} ({versions()})"
    except torch.OutOfMemoryError:
        return NO_MEMORY
    except (TritonError, RuntimeError) as error:
        return f"the convolution's kernels fail with {type(error).__name__}: {first_line(error)} ({versions()})"
    return None


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The caller's modes and hooks, a checkpoint's above all, must not see this work."""
    with (
        without_dispatch_modes(),
        without_overrides(),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _report(reason: str) -> None:
    progress.log.info("PyTorch runs a convolution: %s", reason)
    if reason != NO_MEMORY:
        failures.append(reason)
        if len(failures) == 1:
            warnings.warn(f"normfuse: a convolution is left to PyTorch, because {reason}", RuntimeWarning, 2)


class _Trial:
    """Runs both sides on one call's inputs, or on noise if those prove nothing. It frees each result once compared."""

    def __init__(
        self, convolution: Convolution, conv: Conv, needs: Needs, splits: int, prologue: Prologue | None,
        epilogue: Epilogue | None,
    ) -> None:  # fmt: skip
        self._convolution, self._conv, self._needs = convolution, conv, needs
        self._splits, self._prologue, self._epilogue, self._on_noise = splits, prologue, epilogue, False

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Raises `Differs`."""
        given = [x.detach().to(self._convolution.dtype), weight.detach()]
        given += [] if bias is None else [bias.detach().contiguous()]
        with contextlib.suppress(_ProvesNothing):
            return self._compare([contract.informative(one.resolve_neg(), seed) for seed, one in enumerate(given)])
        self._on_noise = True
        return self._compare([contract.noise(one, seed) for seed, one in enumerate(given)])

    def _eager(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        return [wrappers.convolve(self._conv, x, weight, bias)]

    def _compare(self, given: list[Tensor]) -> None:
        # PyTorch gets the parameters rounded as autocast would.
        leaves = [one.to(self._convolution.dtype) for one in given]
        self._require_range(*leaves)
        if any(self._needs):
            leaves = [one.clone() if one.is_inference() else one.detach() for one in leaves]
            leaves = [one.requires_grad_(need) for one, need in zip(leaves, self._needs, strict=False)]
        precise = contract.Precise(self._eager, leaves)
        with torch.enable_grad():
            [eager] = self._eager(*leaves)
        self._require_range(eager.detach())
        x, weight, bias, *_ = *given, None
        partials = [x.new_empty(3 * self._splits + 1, eager.shape[1], dtype=torch.float32)] if self._splits else []
        y = self._convolution.forward(x, weight, bias, *partials)
        contract.compare("the output", y, eager, lambda: precise.outputs()[0], False)
        edge = torch.autograd.graph.get_gradient_edge(eager) if eager.requires_grad else None
        del eager
        if partials:
            _compare_moments(partials[0], y)
        if self._epilogue:
            ended, stages = self._epilogue(x, weight, bias, y)
            contract.compare(
                "the output after its epilogue", ended, stages(y), lambda: stages(precise.outputs()[0]), False
            )
            del ended, stages
        if edge is None:
            return
        grad = contract.random_gradient(y, 0)
        *extra, own_gradient = self._prologue(y, grad) if self._prologue else (grad.to,)
        del y
        expected = contract.gradients([edge], leaves, [own_gradient(grad.dtype)])
        self._require_range(*[one for one in expected if one is not None])
        found = self._convolution.backward(grad, x, weight, self._needs, *extra)

        @functools.cache
        def exact() -> list[Tensor]:
            dy = own_gradient(torch.float32 if grad.itemsize == 2 else torch.float64)
            with torch.enable_grad():
                return precise.gradients([0], [dy])

        for index, (name, ours, theirs) in enumerate(zip(("input", "weight", "bias"), found, expected, strict=False)):
            if (ours is None) != (theirs is None):
                raise Differs(f"the {name} has a gradient on one side only")
            if ours is not None and theirs is not None:
                wide = lambda index=index: exact()[index]  # noqa: E731
                contract.compare(f"the {name}'s gradient", ours.to(theirs.dtype), theirs, wide, True)

    def _require_range(self, *tensors: Tensor) -> None:
        for tensor in () if self._on_noise else tensors:
            largest, limits = torch.maximum(tensor.amax(), -tensor.amin()).item(), torch.finfo(tensor.dtype)
            if not max(limits.tiny, 1 / _LARGEST) < largest < min(limits.max / 2, _LARGEST):
                raise _ProvesNothing


def moments(y: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, in float64."""
    count = y.numel() // y.shape[1]
    mean = torch.stack([rows.sum(0, dtype=torch.float64) for [rows] in pixels(y)]).sum(0) / count
    return mean, torch.stack([(rows - mean).square_().sum(0) for [rows] in pixels(y)]).sum(0) / count


def _compare_moments(partials: Tensor, y: Tensor) -> None:
    """With those of the kernel's own output. `partials` has a row of pivots, and then counts, means and squares."""
    counts, means, squares = partials[1:].double().unflatten(0, (-1, 3)).unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    variance = (squares + counts * (means - mean).square()).sum(0) / count
    if not torch.allclose(count, torch.full_like(count, y.numel() // y.shape[1]), rtol=2**-22, atol=0):
        raise Differs("the statistics count other elements than the output has")
    true_mean, true_variance = moments(y)
    ours, exact = torch.stack((partials[0] + mean, variance.sqrt())), torch.stack((true_mean, true_variance.sqrt()))
    contract.compare("the table of statistics", ours.float(), exact.float(), lambda: exact, False)
