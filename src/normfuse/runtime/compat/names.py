"""PyTorch's private names may be gone from any release. Without one of them, fused models run in eager."""

import functools
import importlib.metadata
import pkgutil
import sys
import warnings
from typing import Any

import torch

missing: list[str] = []
"""Those that `find` has not found."""

USED_LATER = {
    "torch._C": "_log_api_usage_once _dynamo.eval_frame._set_lru_cache _dynamo.eval_frame.set_eval_frame",
    "torch._C._dynamo.eval_frame": "_debug_get_cache_entry_list",
    "torch._C._dynamo.guards": (
        "DictGuardManager.get_key_value_managers GuardAccessor.repr GuardManager.get_accessors "
        "GuardManager.get_child_managers GuardManager.get_leaf_guards GuardManager.get_source "
        "RootGuardManager.clone_manager dict_version"
    ),
    "torch._dispatch.python": "no_python_dispatcher",
    "torch._dynamo": "config disable eval_frame._stance optimize trace_rules.check",
    "torch._dynamo.codegen": "PyCodegen",
    "torch._dynamo.convert_frame": "compile_lock preserve_global_state trace_frame._torchdynamo_orig_backend",
    "torch._dynamo.exc": (
        "ObservedGeneratorExit ObservedIndexError ObservedKeyError "
        "ObservedUserStopIteration TorchDynamoException UncapturedHigherOrderOpError Unsupported UserError "
        "unimplemented"
    ),
    "torch._dynamo.guards": (
        "GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT GuardBuilder.add_python_lambda_leaf_guard_to_root _get_closure_vars "
        "install_guard GuardBuilder.TENSOR_MATCH GuardBuilder.get_guard_manager"
    ),
    "torch._dynamo.output_graph": "OutputGraph.current_tx OutputGraph.install_global_by_id",
    "torch._dynamo.polyfills": "mapping_get",
    "torch._dynamo.side_effects": "SideEffects.check_allowed_side_effect",
    "torch._dynamo.source": "GlobalSource GlobalStateSource",
    "torch._dynamo.symbolic_convert": (
        "InstructionTranslatorBase.call_function InstructionTranslatorBase.exception_handler "
        "InstructionTranslatorBase.step is_stdlib"
    ),
    "torch._dynamo.types": "ConvertFrameReturn FrameAction FrameExecStrategy",
    "torch._dynamo.utils": "_error_on_graph_break run_node",
    "torch._dynamo.variables": (
        "ConstantVariable SymNodeVariable TorchInGraphFunctionVariable UserFunctionVariable VariableTracker"
    ),
    "torch._dynamo.variables.base": "AttributeMutationExisting ValueMutationExisting",
    "torch._dynamo.variables.builder": "VariableBuilder._wrap safe_has_grad",
    "torch._dynamo.variables.functions": "WrapperUserFunctionVariable",
    "torch._meta_registrations": "div_rtn",
    "torch._ops": "HigherOrderOperator",
    "torch._subclasses.meta_utils": "safe_grad",
    "torch._subclasses": "FakeTensor FakeTensorMode",
    "torch.compiler.config": "dynamic_sources",
    "torch.fx.experimental._config": "use_duck_shape",
    "torch.fx.experimental.proxy_tensor": "make_fx",
    "torch.fx.experimental.symbolic_shapes": (
        "ShapeEnv._create_symbolic_sizes_strides_storage_offset statically_known_true"
    ),
}
"""By their modules, most of which `import normfuse` must not load. A piece reports Inductor's own."""
_USED_WITH_CUDA = {
    "torch._C": (
        "_accelerator_synchronizeDevice _cuda_beginAllocateCurrentStreamToPool _cuda_endAllocateToPool "
        "_cuda_releasePool _cuda_synchronize"
    )
}


def find(path: str, fallback: Any) -> Any:
    """A name under `torch`. The fallback keeps `import normfuse` and the operators working."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(f"torch.{path}")
        return fallback


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def why_unsupported() -> str | None:
    """Why no graph can be captured on this PyTorch. It warns once. This loads Dynamo."""
    tables = (USED_LATER, _USED_WITH_CUDA if torch.cuda.is_initialized() else {})
    names = [f"{module}:{name}" for table in tables for module, names in table.items() for name in names.split()]
    gone = missing + [name.replace(":", ".") for name in names if not _exists(name)]
    return _warned(f"{versions()}, which has no {gone[0]}") if gone else None


def versions() -> str:
    triton = "".join(f"Triton {one.version} and " for one in list(importlib.metadata.distributions(name="triton"))[:1])
    return f"normfuse {sys.modules['normfuse'].__version__} runs with {triton}torch {torch.__version__}"


@functools.cache
def _warned(reason: str) -> str:
    warnings.warn(f"normfuse leaves fused models to eager: {reason}", RuntimeWarning, stacklevel=2)
    return reason
