"""Inductor's settings, and its entry point."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

_kernels: weakref.WeakKeyDictionary[Any, Future] = weakref.WeakKeyDictionary()
"""Graphs share equal kernels, and one that may be running must not be compiled again."""


@functools.cache
def shorten_inductors_messages() -> None:
    """For a log line, Inductor 2.11 prints all that precedes an operator which is new to it, along every path.

    Its own kernels end that recursion, but with registered operators from end to end it takes hours. 2.14 is mended.
    """
    if torch.__version__ < "2.14":
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, args, kwargs: f"  target: {target}")  # type: ignore[method-assign]


def load_inductor() -> None:
    with contextlib.suppress(ImportError):  # A piece will report it.
        import torch._inductor.compile_fx  # noqa: F401


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What torch.compile's `mode` and `options` ask of Inductor."""
    from torch import _inductor

    settings = dict(_inductor.list_mode_options(mode)) if mode else {}
    if mode and mode.endswith("no-cudagraphs"):
        settings["triton.cudagraphs"] = False
    return settings | {name.replace("-", "_"): value for name, value in (options or {}).items()}


def has_say_on_cuda_graphs(settings: dict[str, Any]) -> bool:
    """Whether the user has asked for Inductor's CUDA graphs, or for none."""
    from torch._inductor import config

    return "triton.cudagraphs" in settings or config.triton.cudagraphs


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    from torch import _inductor

    with warnings.catch_warnings():
        # Triton 3.9 warns as Inductor computes a cache key. The kernels themselves do ask for fused multiply-add.
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        return _inductor.compile(graph, inputs, settings)


@contextlib.contextmanager
def _kernels_in_threads() -> Iterator[list[Future]]:
    """Inside, Inductor leaves this thread's Triton kernels compiling. Its own workers would first load PyTorch."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    precompile, thread, pool = CachingAutotuner.precompile, threading.get_ident(), ThreadPoolExecutor(4, "normfuse")
    futures: list[Future] = []

    def later(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            return precompile(kernel, *args, **kwargs)
        if kernel not in _kernels:
            _kernels[kernel] = pool.submit(precompile, kernel)
        futures.append(_kernels[kernel])

    try:
        with mock.patch.object(CachingAutotuner, "precompile", later):
            yield futures
    finally:
        pool.shutdown(wait=False)


def compile_without_gradients(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], rounds: bool
) -> tuple[Callable[..., Any], list[Future]]:
    """For a graph with no matrix product. It can run once the futures are done.

    With `rounds`, each operator's result is rounded to its dtype, as in eager.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from normfuse.runtime.compat.generators import inductor_leaves_them

    # Without a `ShapeEnv`, Inductor would not use its cache on disk.
    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in inputs]
    settings = {
        "compile_threads": 1,
        "triton.autotune_pointwise": False,
        "triton.cudagraphs": False,
        "comprehensive_padding": False,
        "emulate_precision_casts": rounds,
        "bundle_triton_into_fx_graph_cache": False,  # They are not ready by then, and Triton has a cache of its own.
    }
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        # It would spend a second or more on patterns of attention and matrix products.
        mock.patch("torch._inductor.fx_passes.joint_graph.lazy_init", lambda *_: None),
        # With `rounds` it would switch the process to another libdevice, and so miss all that is cached on disk.
        mock.patch("torch._inductor.async_compile._set_triton_libdevice_path", lambda: None, create=True),
        inductor_leaves_them(),
        _kernels_in_threads() as futures,
    ):
        return compile_with_inductor(graph, fakes, settings), futures


def compile_keeping_saved_tensors(graph: torch.fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    """Its backward pass may not overwrite its saved tensors, and so can run with `retain_graph`."""
    # Inductor's cache does not tell such a pass from one that does. It does tell settings apart, and this one is inert.
    settings = settings | {"aot_inductor.metadata": {"normfuse": "keeps saved tensors"}}
    with mock.patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", lambda *_: []):
        return compile_with_inductor(graph, inputs, settings)


def frozen_weights() -> Any:
    """A context in which torch.compile takes the weights for constants, and folds what it can into them."""
    from torch._inductor import config

    return config.patch(freezing=True)


def skipped_cuda_graphs() -> int:
    """How often Inductor has compiled a graph without the CUDA graphs that its mode asks for."""
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
