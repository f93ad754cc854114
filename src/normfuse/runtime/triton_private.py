"""Everything that normfuse uses of Triton beyond its documented interface."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
DIRECT_LAUNCH_VERSIONS = ((3, 6), (3, 7), (3, 8))


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """`run, head` such that `run(*grid, stream, *head, *arguments)` launches `compiled`; None if that is unknown."""
    if VERSION not in DIRECT_LAUNCH_VERSIONS:
        return None
    try:
        # The Nones stand for a profiler's launch metadata and its two hooks.
        run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
        if VERSION == (3, 6) and not (torch.version.hip or run.global_scratch_size or run.profile_scratch_size):
            # The Python around this C function only allocates scratch, yet costs a host-bound ResNet 7% of its step.
            return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
        return run, (compiled.function, *metadata)
    except AttributeError:
        return None


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def prove_working(device: torch.device, interpreted: bool) -> None:
    """Raises whatever stops Triton from building and launching a kernel on `device`."""
    if VERSION < (3, 6):
        raise RuntimeError(f"version {triton.__version__} is older than 3.6")
    # Triton's own functions become interpreted or compiled for good when it is imported.
    if isinstance(tl.sum, triton.JITFunction) == interpreted:
        raise RuntimeError("TRITON_INTERPRET changed after Triton was imported")
    if not interpreted:
        with torch.get_device_module(device).device(device):
            _nothing[(1,)](0)
