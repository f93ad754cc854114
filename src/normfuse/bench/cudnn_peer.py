"""Batch norm + ReLU as cuDNN's own fused graphs. It needs the nvidia-cudnn-frontend package."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfuse.bench.cases import Case

_PER_CHANNEL = ("weight", "bias", "mean", "invstd", "running_mean", "running_var", "dweight", "dbias")


def covers(case: Case) -> bool:
    fits = case.operator == "bn+relu" and case.channels_last and case.dtype.itemsize == 2
    return fits and importlib.util.find_spec("cudnn") is not None


def batch_norm_relu(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Fused.apply(x, mean, variance, weight, bias)


@functools.cache
def _graph(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, backward: bool) -> Callable[..., None]:
    """A function that runs the graph on tensors given by name."""
    import cudnn

    half = cudnn.data_type.HALF if dtype == torch.float16 else cudnn.data_type.BFLOAT16
    full, handle, channels = cudnn.data_type.FLOAT, cudnn.create_handle(), shape[1]
    graph = cudnn.pygraph(io_data_type=half, intermediate_data_type=full, compute_data_type=full, handle=handle)
    t: dict[str, Any] = {}

    def given(name: str) -> Any:
        if name in _PER_CHANNEL:
            t[name] = graph.tensor([1, channels, 1, 1], [channels, 1, channels, channels], full)
        elif name in ("eps", "momentum"):
            t[name] = graph.tensor([1] * 4, [1] * 4, full, is_pass_by_value=True)
        else:
            t[name] = graph.tensor(list(shape), list(strides), half)
        return t[name]

    if backward:
        x, mean, invstd, weight, bias = map(given, ("x", "mean", "invstd", "weight", "bias"))
        dz = graph.relu_backward(given("grad"), graph.batchnorm_inference(x, mean, invstd, weight, bias))
        values = graph.batchnorm_backward(dz.set_data_type(half), x, weight, mean, invstd)
        results = dict(zip(("dx", "dweight", "dbias"), values, strict=True))
    else:
        y, *values = graph.batchnorm(
            *map(given, ("x", "weight", "bias", "running_mean", "running_var", "eps", "momentum"))
        )
        results = dict(zip(("out", "mean", "invstd", "next_mean", "next_var"), (graph.relu(y), *values), strict=True))
    for name, result in results.items():
        t[name] = result.set_output(True).set_data_type(half if name in ("out", "dx") else full)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    scalars = {"eps": torch.full((1,) * 4, 1e-5), "momentum": torch.full((1,) * 4, 0.1)}

    def run(**tensors: Tensor) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")
        graph.execute({t[name]: (scalars | tensors)[name].data_ptr() for name in t}, workspace, handle=handle)

    return run


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out, mean, invstd = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        _graph(x.shape, x.stride(), x.dtype, False)(
            x=x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var,
            out=out, mean=mean, invstd=invstd, next_mean=running_mean, next_var=running_var,
        )  # fmt: skip
        ctx.save_for_backward(x, weight, bias, mean, invstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, invstd = ctx.saved_tensors
        dx, dweight, dbias = map(torch.empty_like, (x, weight, bias))
        _graph(x.shape, x.stride(), x.dtype, True)(
            grad=grad.contiguous(memory_format=torch.channels_last),
            x=x, weight=weight, bias=bias, mean=mean, invstd=invstd, dx=dx, dweight=dweight, dbias=dbias,
        )  # fmt: skip
        return dx, None, None, dweight, dbias
