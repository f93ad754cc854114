"""Runs a function under TorchDynamo, with settings of our own. Importing this loads Dynamo."""

import contextlib
import dataclasses
import functools
import logging
import operator
import os
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
import torch.nn.functional as F
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, set_eval_frame
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import config, disable, eval_frame, exc, optimize, trace_rules, utils
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import UserFunctionVariable
from torch._subclasses import meta_utils
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from normfuse.runtime import progress, tracing
from normfuse.runtime.compat import generators, modes
from normfuse.runtime.compat.watch import Watch
from normfuse.runtime.python import first_line

_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # A hook added later must be noticed.
    "skip_tensor_guards_with_matching_dict_tags": False,  # So must a parameter that is unfrozen or gets new `.data`.
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "recompile_limit": 256,
    "accumulated_recompile_limit": 4096,
    "optimize_ddp": False,  # Splitting helps only graphs whose backward is compiled as one piece.
    "allow_unspec_int_on_nn_module": True,  # A step counter must not recompile every step.
    "record_runtime_overhead": False,  # A range for the profiler, which costs each call 10 µs.
    "suppress_errors": False,
    "rewrite_assert_with_torch_assert": False,  # That would end the CUDA context, where eager raises AssertionError.
    "invalidate_compile_context_weakrefs": True,  # A parameter with a weak reference cannot be swapped.
}
_ANY_NUMBER = {F.batch_norm, F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, "bernoulli_", tracing.call}
"""Operators that would make a graph depend on a float's value, though their results' shapes and strides do not."""
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_UPSAMPLING = {F.interpolate, F.upsample, F.upsample_nearest, F.upsample_bilinear}

Substitute = Callable[[Callable[..., Any], torch.nn.Module], Any]
"""For a method and its module: the function to trace in the method's place, if any."""


class Trace(NamedTuple):
    region: Any
    """The module whose call is traced."""
    in_pieces: bool
    """Whether graph breaks are allowed."""
    dynamic: tuple[str, ...] = ()
    """Dynamo's names for the tensors all of whose sizes may vary."""
    carried: frozenset[str] | None = None
    """If a tensor stands in for one of a subclass: the attributes in which they differ."""


Place = tuple[str, str]
"""A function's file and name."""

# Neither marks the code itself, which would skip it for every other model and for torch.compile.
PLAIN = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
"""A frame and all that it calls run as plain Python."""
PASS = ConvertFrameReturn(apply_to_code=False)
"""A frame runs as plain Python, and the frames that it calls are asked about."""


class Policy(Protocol):
    def how_to_trace(self, place: Place, variables: Mapping[str, Any], is_first: bool) -> Any:
        """For a frame that has no graph for its arguments: a `Trace`, `PLAIN` or `PASS`."""

    def was_traced(self, place: Place, failure: Exception | None, is_first: bool) -> Any:
        """`PLAIN` or `PASS`, or None to run what was traced."""

    def note_break(self, description: str) -> None:
        """Of a frame that is captured between its graph breaks."""


def places(error: Exception) -> set[Place]:
    """The functions that the model was in when its trace failed."""
    return {(frame.filename, frame.name) for frame in getattr(error, "real_stack", None) or ()}


def is_graph_break(error: Exception, *others: type[Exception]) -> bool:
    """Whether the model does something that Dynamo is known not to trace."""
    return isinstance(error, (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, *others))


def sets_up(error: Exception) -> bool:
    """Whether the graph broke in a branch that stores something, and that later calls may therefore skip."""
    return getattr(error, "sets_up", False)


def summary(error: Exception) -> str:
    return f"it does not trace in one piece ({cause(error)})"


def cause(error: Exception) -> str:
    return located(first_line(error), getattr(error, "real_stack", None))


def located(message: str, stack: Any) -> str:
    """With the innermost place that is not PyTorch's own, if there is one."""
    frames = [frame for frame in stack or () if not frame.filename.startswith(_LIBRARIES)] or stack
    if not frames:
        return message
    return f"{message}, at {frames[-1].filename.rpartition(f'site-packages{os.sep}')[2]}:{frames[-1].lineno}"


def is_replaced() -> bool:
    """Whether `torch.compiler.set_stance` would put a callback of its own in the place of ours."""
    stance = eval_frame._stance
    return stance.backend is not None or stance.stance.endswith("then_compile")


@functools.cache
def keep_cache_order() -> None:
    """Dynamo tries its latest graph first, so a checkpoint could recompute with another graph than forward ran.

    And a thread that looks for its graph while another reorders them could miss it, and trace it again.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _tracing(how: Trace, substitute: Substitute, watch: Watch) -> Iterator[None]:
    """All of this is process-wide, so it needs Dynamo's lock."""
    inline, run_node = UserFunctionVariable.call_function, utils.run_node
    symbolize = ShapeEnv._create_symbolic_sizes_strides_storage_offset
    safe_grad, thread = meta_utils.safe_grad, threading.get_ident()

    def call_function(self: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        given = [*self.self_args(), *args]
        if given and getattr(self.fn, "__module__", None) == torch.nn.BatchNorm2d.__module__:
            module = getattr(given[0].realize(), "value", None)
            if isinstance(module, torch.nn.Module) and (other := substitute(self.fn, module)):
                return inline(UserFunctionVariable(other), translator, given, kwargs)
        return inline(self, translator, args, kwargs)

    def run_on_examples(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        if node.target is F.dropout and args and _drops_nothing(*args, **kwargs):
            return args[0]  # As the real one, and `is` can tell. Dynamo 2.11 would make a copy.
        if node.target in _ANY_NUMBER:
            args = map_aggregate(args, _example)
            kwargs = {name: _example(value) for name, value in kwargs.items()}
        result = run_node(tracer, node, args, kwargs, module)
        if getattr(node.target, "__name__", None) == "_native_multi_head_attention" and result[1].dim() == 1:
            return result[0], None  # As the real one, where it gives no weights.
        return result.to(interpolated_dtype(*args, **kwargs)) if node.target in _UPSAMPLING else result

    def with_fixed_offset(shapes: Any, sizes: Any, strides: Any, offset: Any, *args: Any, **kwargs: Any) -> Any:
        """As in a graph for fixed shapes. A symbol would be guarded against 0, and be an input that varies."""
        return *symbolize(shapes, sizes, strides, offset, *args, **kwargs)[:2], modes.size_hint(offset)

    def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
        return None if threading.get_ident() == thread else safe_grad(tensor)

    sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, *how.dynamic)))
    with (
        config.patch({name: value for name, value in _DYNAMO_SETTINGS.items() if hasattr(config, name)}),
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        mock.patch.object(UserFunctionVariable, "call_function", call_function),
        mock.patch.multiple(utils, run_node=run_on_examples, _error_on_graph_break=not how.in_pieces),
        mock.patch.object(ShapeEnv, "_create_symbolic_sizes_strides_storage_offset", with_fixed_offset),
        modes.capture(watch.admits_compiler),
        # Before torch 2.14, a pool's output size makes the graph depend on whether its input's is even.
        mock.patch("torch._meta_registrations.div_rtn", operator.floordiv),
        # For a log line it would flush the CPU's caches and time the guards, in 40 ms a frame.
        mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, create=True),
        # To read a `.grad` that another thread's `zero_grad` is freeing crashes. No graph of ours depends on one.
        mock.patch("torch._dynamo.variables.builder.safe_has_grad", lambda _: False),
        mock.patch.object(meta_utils, "safe_grad", grad_of),
        generators.dynamo_leaves_them(),
        watch.installed(),
        modes.restored_on_error(),
    ):
        yield


def interpolated_dtype(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> torch.dtype:
    """Of `F.interpolate` in eager. Dynamo's examples come from decompositions, which autocast leaves in half."""
    with no_python_dispatcher():
        return F.interpolate(input.new_empty((1,) * input.dim()), 1, mode=mode).dtype


def _drops_nothing(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    return type(p) in (int, float) and 0 <= p <= 1 and (training is False or p == 0)


def _example(value: Any) -> Any:
    hint: Any = value.node.hint if isinstance(value, torch.SymFloat) else None
    return value if hint is None else float(hint)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A graph break is no fault here, and bad input is about to raise its own exception. TORCH_LOGS still works."""
    thread, names = (
        threading.get_ident(),
        [name for name in logging.root.manager.loggerDict if name.startswith("torch")],
    )
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\._dynamo")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)


class Captured:
    """A function under TorchDynamo, and the graph that Dynamo would try first for it."""

    def __init__(self, function: Any) -> None:
        self.call: Callable[..., Any] = function
        self.whole: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
        """What Dynamo made of it with no graph break."""
        self._code, self._globals = function.__code__, function.__globals__

    def first_guards(self) -> Any:
        """Dynamo replaces them when an object dies whose id they check. None under a stance of the user's."""
        entries = _debug_get_cache_entry_list(self._code)
        is_default = eval_frame._stance.stance == "default" and eval_frame._stance.backend is None
        return entries[0].guard_manager if entries and is_default else None

    def first_whole(self) -> tuple[Any, Callable[..., Any]] | None:
        """The guards, and the function for `run_untraced` if they hold."""
        for guards, code in [(one.guard_manager, one.code) for one in _debug_get_cache_entry_list(self._code)[:1]]:
            if code in self.whole:
                return guards, types.FunctionType(
                    code, {name: _bare(one) for name, one in self._globals.copy().items()}
                )
        return None


_DISABLING = disable(lambda: None).__code__


def _bare(value: Any) -> Any:
    """Dynamo wraps a graph so that it does not trace that too. `run_untraced` sees to the same."""
    is_wrapper = type(value) is types.FunctionType and value.__code__ is _DISABLING
    return value.__wrapped__ if is_wrapper else value


def run_untraced(function: Callable[..., Any], *args: Any) -> Any:
    before = set_eval_frame(None)
    try:
        return function(*args)
    finally:
        set_eval_frame(before)


def capture(function: Any, backend: Callable[..., Any], policy: Policy, substitute: Substitute) -> Captured:
    """`function` under TorchDynamo, with our settings in force only while it traces."""
    context: Any = optimize(backend, dynamic=None)
    convert, captured = getattr(context, "callback", None), Captured(function)
    whole = captured.whole
    if convert is None:  # TORCHDYNAMO_DISABLE
        return captured
    empty: set[types.CodeType] = set()
    is_skipped = functools.lru_cache(1024)(trace_rules.check)

    written_for_compiler: set[types.CodeType] = set()

    def trace(how: Trace, frame: Any, *args: Any) -> Any:
        """A model that asks whether it is compiled hears eager's answer, unless it traces only with the other."""
        watch = Watch(how.region, how.carried, admits_compiler=frame.f_code in written_for_compiler)
        try:
            with compile_lock, progress.timed(), _tracing(how, substitute, watch), _quietly():
                result = convert(frame, *args)
            if how.in_pieces and watch.latest_break:
                policy.note_break(located(*watch.latest_break))
            elif result.guarded_code is not None:
                whole.add(result.guarded_code.code)
            return result
        except exc.TorchDynamoException:
            if not watch.was_asked:
                raise
        written_for_compiler.add(frame.f_code)
        return trace(how, frame, *args)

    def callback(frame: Any, *args: Any) -> Any:
        code, is_first = frame.f_code, frame.f_code is function.__code__
        if code in empty:
            return PASS
        if not is_first and is_skipped(code):
            return convert(frame, *args)
        place = code.co_filename, code.co_name
        if not isinstance(how := policy.how_to_trace(place, frame.f_locals, is_first), Trace):
            return how
        try:
            result = trace(how, frame, *args)
        except exc.TorchDynamoException as error:
            return policy.was_traced(place, getattr(error, "inner_exception", error), is_first)
        if result.guarded_code is None:
            result = dataclasses.replace(result, apply_to_code=False)
            empty.update([] if is_first else [code])
        return policy.was_traced(place, None, is_first) or result

    captured.call = generators.intercepted(context, callback, function)
    return captured
