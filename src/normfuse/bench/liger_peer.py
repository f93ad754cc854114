"""Layer norm and RMS norm as Liger's kernels. It needs the liger-kernel package."""

import importlib
import importlib.util
from collections.abc import Callable

from torch import Tensor

from normfuse.bench.cases import Case


def covers(case: Case) -> bool:
    return case.operator in ("layer_norm", "rms_norm") and importlib.util.find_spec("liger_kernel") is not None


def function(case: Case) -> Callable[..., Tensor]:
    module = importlib.import_module(f"liger_kernel.ops.{case.operator}")
    if case.operator == "layer_norm":
        return lambda x, weight, bias: module.LigerLayerNormFunction.apply(x, weight, bias, 1e-5)
    # As PyTorch does, it rounds once ("gemma") and leaves the incoming gradient as it is.
    return lambda x, weight: module.LigerRMSNormFunction.apply(x, weight, 1e-5, 0.0, "gemma", False, None)
