"""Times group norm's schedules on a GPU, one line of JSON each. Its `tuning.py` comes from this."""

import itertools
from unittest import mock

import torch
from sweeping import sweep

from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.group_norm import tuning
from normfuse.ops.routes.group_norm.plan import GroupNormPlan
from normfuse.ops.routes.group_norm.tuning import Schedule
from normfuse.ops.shared.samples import Samples, Walk
from normfuse.runtime.backend import kernel_profile

SHAPES = [
    (16, 128, 16384), (1, 128, 262144), (16, 384, 4096), (16, 128, 4096), (16, 256, 1024), (16, 512, 256),
    (4, 512, 4096), (4, 512, 1024), (2, 32, 2097152), (2, 128, 32768), (2, 256, 4096), (2, 320, 512),
    (16, 320, 4096), (16, 640, 1024), (16, 1280, 256), (16, 1280, 64), (16, 960, 1024),
]  # fmt: skip
"""Channels-last samples, channels and positions. With two samples it is instance norm, and else there are 32 groups."""


def schedules(samples, group_width, cores):
    if samples.positions <= 4096:
        widths = {tuning.whole_width(samples, group_width, nbytes) for nbytes in (16, 32, 64, 176)}
        for width, warps, each in itertools.product(sorted(widths), (4, 8, 16), (256, 512)):
            if width <= tuning.WIDEST_WHOLE:
                yield Schedule(None, Walk(width, each * warps, warps, 3))
    for width in {tuning.split_width(samples, nbytes) for nbytes in (128, 256)}:
        usual = Walk(width, 4096, 8, 3, 2 * cores)
        small = Walk(width, 2048, 4, 3, 4 * cores)
        for reduce in (
            usual,
            usual._replace(programs=cores),
            small,
            small._replace(tile=1024, stages=4, programs=8 * cores),
        ):
            yield Schedule(reduce, usual)
        for apply in (
            small,
            small._replace(programs=8 * cores),
            Walk(width, 4096, 4, 1, 1 << 30),
            Walk(width, 2048, 4, 1, 64 * cores),
        ):
            yield Schedule(usual, apply)


def steps(x, groups, schedule):
    with mock.patch.object(tuning, "choose_schedule", lambda *_: schedule):
        weight, bias = torch.ones(2, x.shape[1], device=x.device)
        t, activation = Operands(x, weight=weight, bias=bias, eps=1e-5), "leaky_relu" if len(x) == 2 else "silu"
        spec = ChainSpec(Norm("group", True, groups=groups), activation=activation, keeps_order=True)
        plan = GroupNormPlan(Request(spec, t, kernel_profile(x.device), differentiable=True))
        plan.build()
        ((grad, *_), saved), needs = plan.forward(t), Gradients(x=True, weight=True, bias=True)
        yield "forward", lambda: plan.forward(t)
        yield "backward", lambda: plan.backward(grad, None, t, saved, needs)


def variants(part, parts):
    cores = torch.cuda.get_device_properties().multi_processor_count
    for count, channels, positions in SHAPES:
        x = torch.randn(count, positions, channels, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        groups = channels if count == 2 else 32
        for schedule in list(schedules(Samples(*x.shape, True, 2), channels // groups, cores))[part::parts]:
            for direction, step in steps(x, groups, schedule):
                yield {"shape": x.shape, "direction": direction, "choice": schedule}, step


if __name__ == "__main__":
    sweep(variants)
