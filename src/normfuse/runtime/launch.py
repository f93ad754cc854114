"""A planned kernel launch, at about a third of the host time of `kernel[grid](...)`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from math import gcd
from typing import Any

import torch

from normfuse.runtime.compat.cuda import cuda_accessors
from normfuse.runtime.profiles import Profile, Unsupported

ONE_WAVE_BYTES = 12 << 20
"""With this much data, a launch that is one wave of programs should wait for the kernel before it. Starting early, it
would crowd the cores that come free first."""

_current_device, _current_stream = cuda_accessors()
_compiling: ContextVar[Callable[..., None] | None] = ContextVar("compiling", default=None)
listener: ContextVar[Callable[..., Any] | None] = ContextVar("listener", default=None)
"""While a launch list is traced, `listener(function, *args, **kwargs)` makes each call that ATen does not see."""
_address: Any = torch.Tensor.data_ptr
_TENSORS = (torch.Tensor, tuple, type(None))
count = [0]
"""Of launches so far, by which a caller can tell that a kernel ran."""
_launched: set[Any] = set()
"""Triton unloads a kernel when it is freed, and its cache drops one of two that threads compiled at once. Direct
launches and CUDA graphs hold only a kernel's address, so every kernel that has run stays here."""


def is_compiled(tensor: Any) -> bool:
    """Whether Triton would compile a kernel for this tensor, and not interpret it."""
    return isinstance(tensor, torch.Tensor) and tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1"


@contextlib.contextmanager
def only_compiling() -> Iterator[None]:
    """Inside, a launch that would have to compile its kernel does that in the background, and does not run."""
    try:
        from normfuse.runtime.compat import triton as triton_compat
    except ImportError:
        yield
        return
    with triton_compat.compiling_in_parallel() as submit:
        token = _compiling.set(submit)
        try:
            yield
        finally:
            _compiling.reset(token)


def is_only_compiling() -> bool:
    return _compiling.get() is not None


@contextlib.contextmanager
def heard_by(call: Callable[..., Any] | None) -> Iterator[None]:
    token = listener.set(call)
    try:
        yield
    finally:
        listener.reset(token)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) is tuple else [value]) if item is not None]


class Launch:
    """One kernel with its grid and its fixed arguments.

    A kernel's parameters are its tensors, then its floats, then those fixed here. A call names the first two kinds, and
    a tensor that it leaves out is None. Each call must give the same tensors in the same dtypes, because the compiled
    kernel is reused unchecked.
    A kernel that needs more shared memory than the device has is compiled again with fewer pipeline STAGES.
    """

    def __init__(
        self,
        kernel: Any,
        profile: Profile,
        device: torch.device,
        *,
        programs: int,
        warps: int,
        tile: int,
        double: bool,
        starts_early: Any = True,
        **fixed: Any,
    ) -> None:
        if programs > profile.max_grid or tile > profile.max_tile:
            raise Unsupported(f"{programs} programs with tiles of {tile} elements exceed the {profile.name} profile")
        self.kernel = kernel
        self.programs = programs
        self.tile = tile
        self.options: dict[str, Any] = {"num_warps": profile.fit_warps(warps)}
        if profile.name in ("nvidia", "amd"):  # From Triton 3.10 on, a kernel must ask for fused multiply-add.
            self.options["enable_fp_fusion"] = True
        if profile.inline_ptx:  # These checks run only in debug mode, but would take a sixth of Triton's Python time.
            self.options["sanitize_overflow"] = False
        if starts_early and fixed.get("DEPENDENT"):
            self.options["launch_pdl"] = True
        self.fixed = tuple(fixed[name] for name in kernel.arg_names[len(kernel.arg_names) - len(fixed) :])
        self._varying = kernel.arg_names[: len(kernel.arg_names) - len(fixed)]
        self._device = device
        self._index = device.index
        self._double = double
        self._stand_in_limit = profile.shared_memory if profile.is_stand_in else None
        self._tensors: list[str] = []
        self._floats: list[str] = []
        self._in_tuples = False
        self._direct: Callable[..., None] | None = None

    def __call__(self, **given: Any) -> None:
        if heard := listener.get():
            return heard(self, **given)
        count[0] += 1
        if self._direct:
            tensors = map(given.get, self._tensors)
            pointers = [*map(_address, _flat(tensors) if self._in_tuples else tensors)]
            # The cached kernel assumes 16-byte alignment; Triton compiles another for the rare call without it.
            if gcd(16, *pointers) == 16:
                if _current_device() == self._index:
                    return self._direct(_current_stream(self._index), *pointers, *map(given.get, self._floats))
                with torch.cuda.device(self._device):
                    return self._direct(_current_stream(self._index), *pointers, *map(given.get, self._floats))
        compiled = self._launch_ordinarily(arguments := self.arguments(given))
        if compiled is None or self._double or self._device.type != "cuda":
            return
        if all(item.data_ptr() % 16 == 0 for item in _flat(arguments) if isinstance(item, torch.Tensor)):
            from normfuse.runtime.compat import triton as triton_compat

            self._floats = [name for name in self._varying if type(given.get(name)) is float]
            self._tensors = [name for name in self._varying if name not in self._floats and given.get(name) is not None]
            self._in_tuples = tuple in map(type, arguments)
            self._direct = triton_compat.direct_launcher(compiled, self._device, self.programs, self.fixed)

    def direct(self) -> tuple[Callable[..., None], list[str], list[str]] | None:
        """Once it has run: a call that takes a stream, aligned addresses and floats, and the names of those two."""
        return (self._direct, self._tensors, self._floats) if self._direct else None

    def argument(self, name: str) -> Any:
        """One of the fixed ones."""
        return self.fixed[self.kernel.arg_names.index(name) - len(self._varying)]

    def arguments(self, given: dict[str, Any]) -> tuple[Any, ...]:
        """A call's, in order. Triton would round a float to float32, so a float64 kernel gets those in memory."""
        for name, value in given.items():
            if name not in self._varying or not (type(value) is float or isinstance(value, _TENSORS)):
                raise TypeError(f"{self.kernel.__name__} takes no {type(value).__name__} as {name} at a call")
        return tuple(
            torch.full((1,), v, dtype=torch.float64, device=self._device) if self._double and type(v) is float else v
            for v in map(given.get, self._varying)
        )

    def _launch_ordinarily(self, arguments: tuple[Any, ...]) -> Any:
        device = self._device
        with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
            if submit := _compiling.get():
                return submit(device, self.kernel, (*arguments, *self.fixed), self.options)
            return self._launch_what_fits(arguments)

    def _launch_what_fits(self, arguments: tuple[Any, ...]) -> Any:
        from triton import OutOfResources

        from normfuse.runtime.compat import triton as triton_compat

        fixed = self.fixed
        while True:
            try:
                if self._stand_in_limit is not None:
                    triton_compat.require_fit(self.kernel, (*arguments, *fixed), self.options, self._stand_in_limit)
                compiled = triton_compat.launch(
                    self.kernel, self._device, self.programs, (*arguments, *fixed), self.options
                )
            except OutOfResources as error:  # Triton raises it as it loads the kernel, so nothing has run.
                named = dict(zip(self.kernel.arg_names[len(arguments) :], fixed, strict=True))
                if named.get("STAGES", 1) <= 1:
                    raise Unsupported(
                        f"{self.kernel.__name__} does not fit {self._device} ({error.name}: it needs {error.required},"
                        f" and the limit is {error.limit}); NORMFUSE_BACKEND=torch uses PyTorch's operators"
                    ) from error
                named["STAGES"] -= 1
                fixed = tuple(named.values())
            else:
                self.fixed = fixed
                _launched.add(compiled)
                return compiled
