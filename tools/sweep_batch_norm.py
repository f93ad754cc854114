"""Times batch norm's routes and tiles on a GPU, one line of JSON each. Its `tuning.py` comes from this."""

import itertools
from unittest import mock

import torch
from sweeping import sweep

from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.batch_norm import tuning
from normfuse.ops.routes.batch_norm.layout import as_columns, as_planes
from normfuse.ops.routes.batch_norm.plan import BatchNormPlan
from normfuse.ops.routes.batch_norm.tuning import Pass, Schedule
from normfuse.runtime.backend import kernel_profile

LAYOUTS = [
    *(as_columns(rows, channels, 1) for rows, channels in [(802816, 64), (50176, 256), (12544, 2048), (1568, 512)]),
    *(as_planes(*shape) for shape in [(256, 64, 3136), (256, 256, 196), (256, 512, 49)]),
    as_columns(256, 512, 49),
    *(as_planes(*shape, wanted=8) for shape in [(256, 512, 49), (64, 1024, 169), (128, 64, 1225)]),
]


def schedules(layout, itemsize, cores):
    def tiles(loads, warps, stages, **walk):
        return Pass(loads * 16 // itemsize * 32 * warps, warps, stages, **walk)

    for block in [layout.vector] if layout.by_channel else [128 // itemsize, 256 // itemsize]:
        for shape, per_core in itertools.product([(2, 8, 3), (4, 8, 1)], (1, 2, 3)):
            reduce = tiles(*shape, programs=per_core * cores)
            yield Schedule(2, block, reduce, reduce)
            for apply in (reduce, tiles(2, 8, 1, run=2), tiles(4, 4, 1, run=1)):
                yield Schedule(3, block, reduce, apply)
    if layout.copies == 1:
        for warps in (8, 16):
            whole = tiles(2, warps, 3, programs=1)
            yield Schedule(1, layout.vector, whole, whole)


def steps(layout, x, residual, schedule):
    with mock.patch.multiple(tuning, choose_layout=lambda *_: layout, choose_schedule=lambda *_: schedule):
        weight, bias, mean, variance = torch.ones(4, layout.channels, device=x.device)
        t = Operands(x, None, None, weight, bias, residual, mean, variance, momentum=0.1, eps=1e-5)
        spec = ChainSpec(Norm("batch", True), residual=residual is not None, activation="relu")
        plan = BatchNormPlan(Request(spec, t, kernel_profile(x.device), differentiable=True))
        plan.build()
        ((grad, *_), saved), needs = plan.forward(t), Gradients(x=True, weight=True, bias=True, residual=spec.residual)
        yield "forward", lambda: plan.forward(t)
        yield "backward", lambda: plan.backward(grad, None, t._replace(residual=None), saved, needs)


def variants(part, parts):
    cores = torch.cuda.get_device_properties().multi_processor_count
    for layout, dtype, added in itertools.product(LAYOUTS, (torch.bfloat16, torch.float32), (False, True)):
        x = torch.randn(layout.numel, dtype=dtype, device="cuda").view(-1, layout.channels, layout.positions)
        residual = torch.randn_like(x) if added else None
        for schedule in list(schedules(layout, dtype.itemsize, cores))[part::parts]:
            case = {"shape": x.shape, "layout": layout.kind, "dtype": str(dtype), "residual": added}
            for direction, step in steps(layout, x, residual, schedule):
                yield case | {"direction": direction, "choice": schedule}, step


if __name__ == "__main__":
    sweep(variants)
