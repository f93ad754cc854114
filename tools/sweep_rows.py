"""Times the tiles of the chains along rows on a GPU, one line of JSON each. Their `tuning.py` comes from this."""

import itertools
from unittest import mock

import torch
from sweeping import sweep

from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.rows import tuning
from normfuse.ops.routes.rows.plan import RowsPlan
from normfuse.ops.shared.memory import ceil_power_of_2
from normfuse.runtime.backend import kernel_profile

BLOCK = {"stream": "left", "returns_sum": True, "held_bias": True, "dtype": "bfloat16"}
CASES = {
    "plain": (ChainSpec(Norm("layer", True)), 1 << 25, (32, 128, 768, 2048, 8192), (4, 6)),
    "block": (ChainSpec(Norm("layer", True), **BLOCK), 14 << 20, (96, 768), (12, 16)),
    "gelu": (ChainSpec(Norm("no", True), activation="gelu", held_bias=True), 56 << 20, (3072,), (4, 6)),
}
"""The chain, its elements, its widths, and the bytes for each element in forward and in backward."""


def tilings(block, backward):
    """Each with the programs for each core to try, which need no kernel of their own."""
    for each, warps, stages in itertools.product((8, 16) if backward else (8, 16, 32), (2, 4, 8, 16, 32), (1, 3)):
        tile = each * 32 * warps
        if block <= tile <= max(4 * block, 4096) and tile <= 8192 and (warps > 2 or block <= 1024):
            resident = {max(count // warps, 1) for count in ((8, 16, 24, 32) if backward else (16, 32, 128))}
            for programs in sorted(resident) + [1 << 16] * (stages == 1 and not backward):
                yield (each, warps, stages), tuning.Tiles(tile // block, block, warps, programs, stages)


def step(spec, x, tiles, backward):
    vector = torch.ones(x.shape[1], device=x.device)
    named = dict.fromkeys(("weight", "bias") * (spec.norm.kind != "no") + ("held_bias",) * spec.held_bias, vector)
    t = Operands(x, **named, stream=x.float() if spec.stream else None, eps=1e-5)
    needs = Gradients(*[value is not None for value in t.inputs])
    plan = RowsPlan(Request(spec, t, kernel_profile(x.device), differentiable=True))
    usual = tuning.choose_tiles
    with mock.patch.object(tuning, "choose_tiles", lambda *a: tiles if a[2] == backward else usual(*a)):
        plan.build()
        result, saved = plan.forward(t)
        if not backward:
            return lambda: plan.forward(t)
        given = (result.out, t.stream, t._replace(sum=result.sum), saved, needs)
        plan.backward(*given)
        return lambda: plan.backward(*given)


def variants(part, parts):
    kernels = {}
    for name, (spec, elements, widths, traffic) in CASES.items():
        for width, backward in itertools.product(widths, (False, True)):
            x = torch.randn(elements // width, width, dtype=torch.bfloat16, device="cuda")
            for kernel, tiles in tilings(512 if name == "gelu" else ceil_power_of_2(width), backward):
                if kernels.setdefault((name, width, backward, kernel), len(kernels)) % parts == part:
                    case = {"case": name, "width": width, "backward": backward, "bytes": traffic[backward] * x.numel()}
                    yield case | {"choice": tiles}, step(spec, x, tiles, backward)


if __name__ == "__main__":
    sweep(variants)
