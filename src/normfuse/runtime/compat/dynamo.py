"""Runs a function under TorchDynamo, with settings of our own."""

import contextlib
import dataclasses
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from normfuse.runtime.compat import modes

_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # A hook added later must be noticed.
    "skip_tensor_guards_with_matching_dict_tags": False,  # So must a parameter that is unfrozen or gets new `.data`.
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "recompile_limit": 256,
    "accumulated_recompile_limit": 4096,
    "optimize_ddp": False,  # Splitting helps only graphs whose backward is compiled as one piece.
    "allow_unspec_int_on_nn_module": True,  # A step counter must not recompile every step.
    "suppress_errors": False,
}
Substitute = Callable[[Callable[..., Any], torch.nn.Module], Any]
"""For a method and its module: the function to trace in the method's place, if any."""


@contextlib.contextmanager
def _capturing(substitute: Substitute) -> Iterator[None]:
    """Needs Dynamo's lock."""
    from torch._dynamo.variables import UserFunctionVariable

    inline = UserFunctionVariable.call_function

    def call_function(self: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        given = [*self.self_args(), *args]
        if given and getattr(self.fn, "__module__", None) == torch.nn.BatchNorm2d.__module__:
            module = getattr(given[0].realize(), "value", None)
            if isinstance(module, torch.nn.Module) and (other := substitute(self.fn, module)):
                return inline(UserFunctionVariable(other), translator, given, kwargs)
        return inline(self, translator, args, kwargs)

    before, modes.capturing = modes.capturing, True
    UserFunctionVariable.call_function = call_function  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        modes.capturing = before
        UserFunctionVariable.call_function = inline  # type: ignore[method-assign]


def capture(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    observe: Callable[[Exception | None], bool],
    substitute: Substitute,
) -> Callable[..., Any]:
    """`function` under TorchDynamo, with our settings in force only while it traces.

    `observe` hears of each frame traced, with the error if that failed. Such a frame runs as plain Python, so that
    bad input raises what it would have raised, and nothing runs twice. If `observe` returns True, it always will.
    """
    from torch._dynamo import config, optimize, trace_rules
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.exc import TorchDynamoException
    from torch._dynamo.types import ConvertFrameReturn

    context: Any = optimize(backend, dynamic=None)
    convert = getattr(context, "callback", None)
    if convert is None:  # TORCHDYNAMO_DISABLE
        return function
    settings = {name: value for name, value in _DYNAMO_SETTINGS.items() if hasattr(config, name)}
    skipped: dict[types.CodeType, Any] = {}

    def callback(frame: Any, *args: Any) -> Any:
        code = frame.f_code
        if code in skipped:
            return skipped[code]
        # Bad input is about to raise its own exception, so the trace's log of it is only noise.
        logger, quiet = logging.getLogger("torch._subclasses.fake_tensor"), lambda record: not record.exc_info
        logger.addFilter(quiet)
        try:
            # In torch 2.11 the settings are process-wide.
            with compile_lock, config.patch(settings), _capturing(substitute):
                result = convert(frame, *args)
        except TorchDynamoException as error:
            result = ConvertFrameReturn(apply_to_code=False)
            if observe(getattr(error, "inner_exception", error)):
                skipped[code] = result
            return result
        finally:
            logger.removeFilter(quiet)
        if result.guarded_code is not None or code is function.__code__:
            observe(None)
        if result.guarded_code is None and result.apply_to_code and not trace_rules.check(code):
            # Dynamo would mark the code itself, and so skip it for every other model and for torch.compile.
            result = skipped[code] = dataclasses.replace(result, apply_to_code=False)
        return result

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context(function)
