"""Chooses between the kernels and PyTorch."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from normfuse.runtime import profiles
from normfuse.runtime.compat.modes import is_fake, recording_for_compiler, transformed
from normfuse.runtime.compat.names import versions
from normfuse.runtime.profiles import Profile, Unsupported
from normfuse.runtime.python import first_line
from normfuse.runtime.switches import is_disabled

BACKENDS = ("auto", "triton", "torch")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

DISABLED = "it was called inside normfuse.disabled()"
TRACED = "PyTorch is tracing or transforming this call"

P = TypeVar("P")


# Every call reads three variables, and `os.environ.get` takes a microsecond to find one unset. Its dict does not.
_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_BACKEND_KEY, _PROFILE_KEY, _STAND_IN_KEY = map(
    getattr(os.environ, "encodekey", str), ("NORMFUSE_BACKEND", "NORMFUSE_PROFILE", "NORMFUSE_STAND_IN")
)


def settings() -> tuple[object, ...]:
    """The user's say in a plan, as part of a cache key."""
    return (
        _ENVIRONMENT.get(_BACKEND_KEY),
        _ENVIRONMENT.get(_PROFILE_KEY),
        _ENVIRONMENT.get(_STAND_IN_KEY),
        is_disabled(),
    )


def is_default() -> bool:
    return _BACKEND_KEY not in _ENVIRONMENT and _PROFILE_KEY not in _ENVIRONMENT


def backend() -> str:
    """The value of NORMFUSE_BACKEND."""
    name = os.environ.get("NORMFUSE_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"NORMFUSE_BACKEND is {name!r}, but must be one of {', '.join(BACKENDS)}")
    return name


def is_deterministic() -> bool:
    """Whether the user wants the same bits in every run, so that no timing may decide anything."""
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def replays() -> bool:
    return _is_on("NORMFUSE_REPLAY")


def lists() -> bool:
    return _is_on("NORMFUSE_LAUNCH_LISTS")


def _is_on(variable: str) -> bool:
    setting = os.environ.get(variable) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{variable} is {setting!r}, but must be 0 or 1")
    return setting == "1"


def skipped_passes(names: list[str]) -> list[str]:
    """The value of NORMFUSE_SKIP_PASSES, which may have any of `names`."""
    skipped = os.environ.get("NORMFUSE_SKIP_PASSES", "").replace(",", " ").split()
    if unknown := [name for name in skipped if name not in names]:
        raise ValueError(f"NORMFUSE_SKIP_PASSES has {unknown[0]!r}, but may have only {', '.join(names)}")
    return skipped


def kernel_profile(device: torch.device, wait: bool = True) -> Profile:
    """The profile under which the kernels run on `device`. Raises `Unsupported` where they do not run.

    Without `wait`, an installed Triton only starts to get ready, while the caller does other work.
    """
    chosen, requested = backend(), profiles.requested_profile()
    if chosen == "torch":
        raise Unsupported("NORMFUSE_BACKEND is torch")
    native = profiles.native_profile(device.type)
    if os.environ.get("TRITON_INTERPRET") == "1" and (native or device.type == "cpu"):
        if chosen != "triton":
            raise Unsupported("Triton's interpreter is used only with NORMFUSE_BACKEND=triton")
        _require_triton(device, interpreted=True)
        return profiles.with_stand_in(profiles.interpreter_profile(requested))
    if native is None:
        hint = " without TRITON_INTERPRET=1 and NORMFUSE_BACKEND=triton" if device.type == "cpu" else ""
        raise Unsupported(f"the kernels do not run on {device.type} tensors{hint}")
    try:
        if chosen == "auto" and not requested and not profiles.PROFILES[native].tested:
            raise Unsupported(f"the kernels are untested on {native} devices; NORMFUSE_PROFILE={native} opts in")
        profile = profiles.device_profile(device, requested or native)
        if wait or not _start_triton():
            _require_triton(device, interpreted=False)
    except Unsupported as reason:
        if chosen == "auto":
            _warn_once(f"normfuse uses PyTorch's operators on this GPU: {reason}")
        raise
    return profiles.with_stand_in(profile)


def why_not(device: torch.device, wait: bool = True) -> str | None:
    """Why no kernel runs on `device`, or None if they do."""
    try:
        kernel_profile(device, wait)
    except Unsupported as reason:
        return str(reason)
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS or (is_fake(tensor) and transformed())


def plan_or_reason(make: Callable[[Profile], P], *tensors: torch.Tensor | None, optional: bool = False) -> P | str:
    """A plan for these tensors, or the reason to use PyTorch. Under `triton` that is an error, unless `optional`."""
    given = [tensor for tensor in tensors if tensor is not None]
    forced = backend() == "triton" and not optional
    if any(tensor.numel() == 0 or tensor.is_meta for tensor in given):
        return "the tensor has no data"
    if is_disabled():
        return DISABLED
    try:
        profile = kernel_profile(given[0].device)
        for tensor in given:
            if not is_plain(tensor):
                raise Unsupported(f"the kernels take plain tensors, not {type(tensor).__name__}")
            if tensor.dtype == torch.float64 and not profile.float64:
                raise Unsupported(f"the {profile.name} profile has no float64")
        return make(profile)
    except Unsupported as reason:
        if forced:
            raise Unsupported(f"NORMFUSE_BACKEND is triton, but {reason}") from None
        return str(reason)


def _require_triton(device: torch.device, interpreted: bool) -> None:
    # Cambricon's builds of Triton are older than the others.
    cambricon = device.type == "mlu" or (device.type == "cpu" and profiles.requested_profile() == "mlu")
    if problem := _triton_problem(device, interpreted, (3, 2) if cambricon else (3, 6)):
        raise Unsupported(problem)
    if cambricon and recording_for_compiler():
        from normfuse.runtime.compat import triton as triton_compat

        # A compiled graph loads its kernels as it runs, too late to use PyTorch instead.
        triton_compat.require_tuples("normfuse under torch.compile")


@functools.cache
def _start_triton() -> bool:
    try:
        from normfuse.runtime.compat import triton as triton_compat

        triton_compat.get_ready()
    except Exception:  # `_triton_problem` will say what is wrong.
        return False
    return True


@functools.cache
def _triton_problem(device: torch.device, interpreted: bool, oldest: tuple[int, int]) -> str | None:
    try:
        from normfuse.runtime.compat import triton as triton_compat

        triton_compat.prove_working(device, interpreted, oldest)
    except Exception as error:  # A missing package, C compiler, header or driver each raises its own type.
        return f"Triton does not work here ({type(error).__name__}: {first_line(error)}); {versions()}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def expected_profile(device: torch.device) -> Profile:
    """For a graph's example values. A graph on the CPU is `explain`'s, which stands for a Hopper GPU."""
    return profiles.PROFILES["nvidia"] if why_not(device) else kernel_profile(device)
