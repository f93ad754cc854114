"""Everything that normfuse uses of PyTorch beyond its documented interface, with the public way where there is one."""

import contextlib
import dataclasses
import functools
import logging
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

missing: list[str] = []
"""The private names that this PyTorch lacks."""
capturing = False
"""Whether the frame that Dynamo traces is one of `fuse`. Dynamo traces one at a time."""


def _find(path: str, fallback: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return fallback


_transforms_active = _find("_C._are_functorch_transforms_active", lambda: False)
_is_batched = _find("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_is_zeros = _find("Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr())
_suggested_format = _find("_prims_common.suggest_memory_format", lambda tensor: torch.contiguous_format)
leaky_relu = _find("_C._nn.leaky_relu", torch.nn.functional.leaky_relu)
_dispatch_depth = _find("_C._len_torch_dispatch_stack", lambda: 0)
_dispatch_mode = _find("_C._get_dispatch_mode", lambda key: None)
_TRACING_MODES = [_find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_fx_tracing = _find("fx._symbolic_trace.is_fx_symbolic_tracing", lambda: False)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards", None)
_compiling_context = _find("_guards.TracingContext.try_get", lambda: None)
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True)
backward_pass = _find("_C._current_graph_task_id", lambda: 0)
_will_execute = _find("_C._will_engine_execute_node", lambda node: True)
_SWITCHES = [
    _find(f"_C._get_{name}", lambda: None)
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "deterministic_algorithms", "sdp_priority_order"),
        *(f"{name}_sdp_enabled" for name in ("flash", "mem_efficient", "math", "cudnn")),
        *(f"cublas_allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    )
]
# The public flags for TF32 raise once their two styles have been mixed.
_precision = _find("_C._get_fp32_precision_getter", lambda *_: None)
_SWITCHES += [functools.partial(_precision, "cuda", kind) for kind in ("matmul", "conv")]
_is_whole_backward = _find("autograd._is_checkpoint_valid", lambda: False)
_storage_at = _find("_C._construct_storage_from_data_pointer", None)
MODE_SWITCHES = [
    _find(name, None)
    for name in ("amp.autocast_mode._enter_autocast", "amp.autocast_mode._exit_autocast", "_C._set_grad_enabled")
]
"""What Dynamo puts in a graph for `with autocast()` and `with no_grad()`."""
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
multiply_each = _find("_foreach_mul", lambda tensors, factor: [tensor * factor for tensor in tensors])
_find("autograd.forward_ad._current_level", None)


def cuda_accessors() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The quickest functions for the current CUDA device, and for a device's current stream handle."""
    return (
        getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream),
    )


def observed() -> bool:
    """Whether a dispatch mode or torch.fx watches the calls. Dynamo cannot run under either."""
    return _dispatch_depth() > 0 or _fx_tracing()


def transformed() -> bool:
    """Whether PyTorch must see every operator: under torch.func, forward AD, or any kind of tracing."""
    return (
        _transforms_active()
        or getattr(forward_ad, "_current_level", -1) >= 0
        or _jit_tracing()
        or (_dispatch_depth() > 0 and any(_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def must_use_twin() -> bool:
    return torch.compiler.is_compiling() or transformed()


def recording_for_compiler() -> bool:
    """Whether torch.compile runs this call on stand-ins for its tensors, with no transform that needs more."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and not capturing
        and _compiling_context() is not None
        and _dispatch_depth() > 0
        and any(_dispatch_mode(key) is not None for key in _TRACING_MODES)
        and not (
            torch.compiler.is_exporting() or _transforms_active() or getattr(forward_ad, "_current_level", -1) >= 0
        )
    )


def is_stand_in(tensor: torch.Tensor) -> bool:
    """Whether this is what a tracer puts in the place of a tensor of no subclass."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def depends_on_data(tensor: Any) -> bool:
    """Whether a stand-in has a size that is known only when the graph runs."""
    return isinstance(tensor, torch.Tensor) and any(
        isinstance(size, torch.SymInt) and size.node.hint is None for size in tensor.shape
    )


def size_hint(size: Any) -> int:
    """The value that a symbolic size had when it was traced, or 0 if it depends on data. This adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def has_saved_tensor_hooks() -> bool:
    return _saved_tensor_hooks(True) is not None


def in_backward() -> bool:
    return backward_pass() != -1


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been written to in place."""
    return tensor._version


def is_partial_backward() -> bool:
    """Whether the backward pass under way was asked for the gradients of certain tensors only."""
    return not _is_whole_backward()


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The dict in which `register_hook` will put this tensor's hooks."""
    tensor.register_hook(id).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep it allocated, and has a version counter of its own."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    storage = _storage_at(tensor.data_ptr(), tensor.device, reach * tensor.element_size() if tensor.numel() else 0)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def begin_pool(device: torch.device, pool: Any) -> None:
    """Until `end_pool`, the current stream allocates from `pool`. That lives until as many calls of `release_pool`."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)


def end_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # After a capture that failed, PyTorch may have done this already.
        torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_releasePool(device.index, pool)


@contextlib.contextmanager
def holding_device_synchronization() -> Iterator[None]:
    """CUDA refuses to synchronize a device during a capture. Inside, other threads that try wait until the end."""
    done, owner = threading.Event(), threading.get_ident()

    def later(synchronize: Callable[..., None], *arguments: Any) -> None:
        if threading.get_ident() != owner and not in_backward():  # The capture needs autograd's thread.
            done.wait()
        synchronize(*arguments)

    originals = {name: getattr(torch._C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")}
    vars(torch._C).update({name: functools.partial(later, original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(torch._C).update(originals)
        done.set()


def backward_of(node: Any) -> Callable[..., Any] | None:
    """The `backward` of this one node of an autograd graph, if it is an `autograd.Function`'s."""
    return node.apply if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def library_settings() -> tuple[Any, ...]:
    """The switches by which cuDNN, cuBLAS and attention choose their kernels."""
    values = (get() for get in _SWITCHES)
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)


def will_run(node: Any) -> bool:
    """Whether the backward pass under way needs the gradient that goes to this autograd node."""
    try:
        return node is not None and _will_execute(node)
    except RuntimeError:  # It is a leaf that `autograd.grad` asked for.
        return True


def named_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def traceable_gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    collectives = torch.ops._c10d_functional
    # gloo's version of this collective takes any pointer for the host's.
    sent = tensor.cpu() if torch.distributed.get_backend(group) == "gloo" else tensor
    gathered = collectives.all_gather_into_tensor(sent, group.size(), group.group_name)
    return collectives.wait_tensor(gathered).to(tensor.device)


def traceable_sum(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """One C++ call that says whether other tensors have these types, dtypes, devices, shapes, strides and flags."""
    plain = all(
        type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in tensors
    )
    if _TensorGuards is None or not plain or len(set(map(id, tensors))) < len(tensors):  # It refuses repeats.
        return None
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_view(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


def needs_twin_backward(plan: Any, *grads: torch.Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated, batched or traced, or has a gradient with no memory."""
    if hasattr(plan, "registered"):  # Such a plan exists to be traced.
        return False
    for grad in grads:
        if grad is not None and (type(grad) is not torch.Tensor or _is_batched(grad) or _is_zeros(grad)):
            return True
    return torch.is_grad_enabled() or transformed()


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    """Whether a convolution takes `tensor` for channels-last. Dimensions of size 1 have a say in that."""
    return _suggested_format(tensor) != torch.contiguous_format


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which serves torch.func alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# What follows serves `fuse`.

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that `Module.__call__` calls if it is set. Copies and pickles leave it out."""
REPLICATE = "_replicate_for_data_parallel"
"""The method by which DataParallel makes a shallow copy of a module."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [_find(f"nn.modules.module._global{name}", True) for name in _HOOKS]
_find(f"nn.Module.{CALL_OVERRIDE}", None)
_find(f"nn.Module.{REPLICATE}", None)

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


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or any(_GLOBAL_HOOKS)


def call_unfused(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks around its `forward`, as calling a stock module does."""
    return module._call_impl(*args, **kwargs)


def is_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or type(module).__name__ == "OptimizedModule"


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def check_dimensions(batch_norm: Any, input: torch.Tensor) -> None:
    batch_norm._check_input_dim(input)


def buffer_slots(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own buffers."""
    return module._buffers


def example_value(node: torch.fx.Node) -> Any:
    """The fake tensor, or other value, that Dynamo saw at this node."""
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def is_plain(example: torch.Tensor) -> bool:
    """Whether an example value stands for a dense tensor of no subclass."""
    return type(example) is torch._subclasses.FakeTensor and example.layout == torch.strided


def module_path(node: torch.fx.Node) -> str:
    """The dotted name of the submodule whose `forward` made this node, from a source like `L['model'].layer[0]`."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    words = re.findall(r"\w+", stack[-1][0].partition("]")[2]) if stack else []
    return ".".join(word for word in words if word != "_modules")


def is_buffer(placeholder: torch.fx.Node) -> bool:
    """Whether a graph input is a module's buffer. Dynamo names inputs after the path that it read them from."""
    return "_buffers_" in str(placeholder.target)


def is_wrapped_number(node: torch.fx.Node) -> bool:
    """Whether a graph input is a Python float that has changed between calls, which Dynamo passes in a CPU tensor."""
    argument = node.meta.get("grapharg")
    return getattr(argument, "pass_arg_as_tensor", False) and not argument.is_tensor


def is_usage_log(target: Any) -> bool:
    """torchvision's operators report their first use, which tracing has done already."""
    return target is torch._C._log_api_usage_once


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def has_checkpoint_context(body: torch.fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in body.meta


Substitute = Callable[[Callable[..., Any], torch.nn.Module], Any]
"""For a method and its module: the function to trace in the method's place, if any."""


@contextlib.contextmanager
def _capturing(substitute: Substitute) -> Iterator[None]:
    """Needs Dynamo's lock."""
    from torch._dynamo.variables import UserFunctionVariable

    global capturing
    inline = UserFunctionVariable.call_function

    def call_function(self: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        given = [*self.self_args(), *args]
        if given and getattr(self.fn, "__module__", None) == torch.nn.BatchNorm2d.__module__:
            module = getattr(given[0].realize(), "value", None)
            if isinstance(module, torch.nn.Module) and (other := substitute(self.fn, module)):
                return inline(UserFunctionVariable(other), translator, given, kwargs)
        return inline(self, translator, args, kwargs)

    before, capturing = capturing, True
    UserFunctionVariable.call_function = call_function  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        capturing = before
        UserFunctionVariable.call_function = inline  # type: ignore[method-assign]


@functools.cache
def shorten_inductors_messages() -> None:
    """For a log line, Inductor 2.11 prints all that precedes an operator which is new to it, along every path.

    Its own kernels end that recursion, but with registered operators from end to end it takes hours. 2.14 is mended.
    """
    if torch.__version__ < "2.14":
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, args, kwargs: f"  target: {target}")  # type: ignore[method-assign]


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

    return _inductor.compile(graph, inputs, settings)


def keeping_saved_tensors() -> contextlib.AbstractContextManager:
    """A backward pass compiled inside may not overwrite its saved tensors, and so can run with `retain_graph`."""
    from unittest import mock

    return mock.patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", lambda *_: [])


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
