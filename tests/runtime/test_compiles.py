"""With no GPU, the kernels compile for each target and fit its shared memory.

For sm_90 they also spill nothing and load 16 bytes at a time.
"""

import re
import sys

import batch_norm_support
import pytest
import torch
from support import run_python

import normfuse
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.narrow import narrow
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.layout.parts.parts import take_apart
from normfuse.ops.layout.weights import weights
from normfuse.ops.small.broadcast import broadcast
from normfuse.ops.small.max_pool import max_pool
from normfuse.ops.small.upsample.upsample import upsample


def empty(*shape, dtype=torch.bfloat16, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=layout).requires_grad_()


def batch_norm(x, activation="relu", residual=False, training=True):
    state = [torch.ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(4)]
    state[2].requires_grad_(), state[3].requires_grad_()
    return normfuse.batch_norm(x, *state, training, residual=x if residual else None, activation=activation)


def forked(*shape):
    """Its backward pipelines four inputs. Where the channels fill the cores, it has the largest tiles too."""
    x, residual = empty(*shape), empty(*shape)
    outputs = batch_norm_support.forked(x, None, None, None, None, True, 0.1, 1e-5, "silu", residual)
    return outputs[0] + outputs[1]


def narrow_layer(channels, *sides):
    x, weight = (empty(*shape, channels).detach() for shape in ((2, *sides), (channels, *[3] * len(sides))))
    return narrow.convolve(Conv("conv", 1, 1), *(one.movedim(-1, 1).requires_grad_() for one in (x, weight)), None)


def dense_layer(channels, wider):
    """It reads a slice, knows most of its moments, and adds a slice to its input's gradient."""
    x = empty(64, wider, 28, 28, channels_last=True).detach()[:, :channels].requires_grad_()
    spec = ChainSpec(Norm("batch", True), activation="relu", passes_input=True)
    out, alias, _ = dispatch.run(spec, Operands(x, eps=1e-5, moments=torch.empty(4, channels - 32)))
    torch.autograd.backward([out, alias], [torch.empty_like(out), x.detach()])
    return out.detach()


def chain(spec, *shape, channels_last=True, **others):
    """For what only `fuse` asks for."""
    x, vector = empty(*shape, channels_last=channels_last), empty(shape[1], dtype=torch.float32)
    named = {"weight": vector, "bias": vector, "input_bias": vector if spec.input_bias else None}
    if not spec.norm.training:
        named = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), vector.detach())
    named |= {"slopes": vector} if spec.activation == "prelu" else {}
    named |= {"residual": x.float() if spec.norm.float32_out else x} if spec.residual else {}
    out = dispatch.run(spec._replace(keeps_order=True), Operands(x, **named, **others, eps=1e-5))
    return out[0] + out[1] if isinstance(out, tuple) else out


GROUP, BATCH, FROZEN = (
    Norm("group", True, groups=32),
    Norm("batch", True),
    Norm("frozen_batch", False, float32_out=True),
)


def linear(rows, k, n, activation="relu", dtype=torch.bfloat16):
    x, matrix, residual = (empty(*shape, dtype=dtype) for shape in ((rows, k), (n, k), (rows, n)))
    return normfuse.linear_batch_norm(
        x, matrix, None, None, None, training=True, residual=residual, activation=activation
    )


def depthwise(size, stride):
    x, weight = empty(8, 96, 28, 28, channels_last=True), empty(96, 1, size, size)
    affine = [empty(96, dtype=torch.float32) for _ in range(2)]
    return normfuse.conv_batch_norm(x, weight, None, None, None, *affine, True, stride=stride, padding=1, groups=96)


def served(k, n, size=1, groups=1):
    x, weight = empty(8, k, 56, 56, channels_last=True), empty(n, k // groups, size, size)
    with torch.no_grad():
        state = empty(4, n)
        return normfuse.conv_batch_norm(x, weight, None, *state, padding=size // 2, groups=groups, activation="silu")


def blend(*shape, gate=None):
    return normfuse.gate_blend_normalize(empty(*shape), empty(*shape), empty(*(gate or shape)))


def prepared(count):
    given = [empty(8, 4, 3, 3, dtype=torch.float32) for _ in range(count)]
    return sum(weights.attach(weights.prepare((((torch.bfloat16, True),) * count,), *given), 0, *given))


def block(width, kind="layer", stream=torch.float32):
    """What stands between two of a transformer's products."""
    vector, x = empty(width, dtype=torch.float32), empty(8, 200, width)
    spec = ChainSpec(Norm(kind, True), stream="left", returns_sum=True, held_bias=True, dtype="bfloat16")
    t = Operands(x, stream=empty(*x.shape, dtype=stream), weight=vector, bias=vector, held_bias=vector, eps=1e-5)
    out, total = dispatch.run(spec, t)
    return out + total


VECTORIZED = [
    lambda: batch_norm(empty(64, 256, 28, 28, channels_last=True), residual=True),
    lambda: batch_norm(empty(64, 64, 56, 56), "silu", residual=True),
    lambda: batch_norm(empty(256, 512, 3, 3), "relu6"),
    lambda: batch_norm(empty(64, 512, 13, 13), residual=True),
    lambda: batch_norm(empty(2**20, 3, dtype=torch.float32), "leaky_relu"),
    lambda: batch_norm(empty(4096, 1000, dtype=torch.float16), "gelu"),
    lambda: batch_norm(empty(256, 128), "hardswish", training=False),
    lambda: blend(4096, 1001),
    lambda: blend(4096, 768, gate=(768,)),
    lambda: blend(16, 131072),
    lambda: normfuse.normalize(empty(8, 64, 28, 28)),
    lambda: normfuse.leaky_relu(empty(2**20 + 1)),
    lambda: normfuse.soft_margin_loss(empty(2**20 + 1), empty(2**20 + 1).detach()),
    lambda: normfuse.batch_norm_max_pool(
        empty(8, 64, 56, 56, channels_last=True), None, None, training=True, kernel_size=3, stride=2, activation="relu"
    ),
    lambda: broadcast.scale(empty(8, 96, 28, 28, channels_last=True), empty(8, 96, 1, 1), False),
    lambda: convert(empty(8, 64, 56, 56, dtype=torch.float32), True, torch.bfloat16),
    lambda: dense_layer(96, 256),
    lambda: dense_layer(128, 160),
    lambda: chain(ChainSpec(GROUP, activation="silu", input_bias=True, passes_input=True), 4, 128, 128, 128),
    lambda: chain(ChainSpec(GROUP, residual=True, activation="relu"), 16, 256, 16, 16),
    lambda: chain(ChainSpec(GROUP, activation="prelu"), 2, 64, 256, 256, channels_last=False),
    lambda: chain(ChainSpec(FROZEN, None, True, "relu", fork=True, fork_dtype="bfloat16"), 8, 256, 100, 100),
    lambda: chain(ChainSpec(BATCH, activation="relu", pool=GLOBAL_POOL), 64, 1024, 32, 32),
    lambda: chain(
        ChainSpec(BATCH, None, True, "mish", pre_activation=("relu", 0.0), input_bias=True, drop_path=True),
        *(64, 256, 14, 14),
        drop_scale=empty(64).detach(),
    ),
    lambda: block(96),
    lambda: block(768, "rms", torch.bfloat16),
    lambda: normfuse.layer_norm(empty(512, 8192), 8192, empty(8192), empty(8192)),
    lambda: upsample(empty(8, 256, 16, 16, channels_last=True), None, 4, False, torch.bfloat16),
    lambda: max_pool(empty(8, 64, 56, 56, channels_last=True), 3, 1, 1),
    lambda: max_pool(empty(8, 64, 56, 56, channels_last=True).detach(), 2),
    lambda: broadcast.mean(empty(8, 96, 28, 28, channels_last=True).detach(), "pool"),
]
PRODUCTS = [
    lambda: linear(2**16, 256, 1024, "silu"),
    lambda: linear(2**18, 64, 256, dtype=torch.float16),
    lambda: linear(16, 1024, 2048, dtype=torch.float32),
    lambda: linear(2**19, 256, 64),
]
DEPTHWISE = [lambda: depthwise(3, 1), lambda: depthwise(3, 2)]
NARROW = [lambda: narrow_layer(32, 128, 128), lambda: narrow_layer(32, 16, 64, 64)]
SERVED = [lambda: served(512, 256), lambda: served(64, 256), lambda: served(96, 96, 3, 96)]
OTHERS = [
    lambda: prepared(5),
    lambda: max_pool(empty(2, 3, 5, 5, dtype=torch.float64, channels_last=True).detach(), 2),
    lambda: torch.stack(take_apart(empty(512, 2304), empty(2304, dtype=torch.float32), 1, 3, False)),
    lambda: grouped.convolve(
        Conv("conv", 2, 1, 1, 2), empty(8, 96, 28, 28, channels_last=True), empty(96, 48, 3, 3), None
    ),
    lambda: batch_norm(empty(9, 5, 3, dtype=torch.float64), "gelu"),
    lambda: normfuse.soft_margin_loss(empty(9, 5, dtype=torch.float32), empty(5), reduction="none"),
    lambda: (
        normfuse.batch_norm_finalize(torch.ones(3), torch.ones(3), 2, torch.ones(3), torch.ones(3), training=True).mean
    ),
]


def compile_all(target):
    import offline

    profile = offline.TARGETS[target][1]
    calls = [lambda: forked(32, {"sm_80": 200, "sm_120": 320, "gfx942": 300}.get(target, 240), 56, 56)]
    if target == "sm_90":
        calls += VECTORIZED + PRODUCTS + SERVED + OTHERS
        keep_their_layout()
    elif target in ("sm_89", "gfx942"):
        calls += [VECTORIZED[0], VECTORIZED[6], *VECTORIZED[10:19], *(OTHERS if target == "gfx942" else ())]
        calls += [lambda: block(8192)]
    elif target == "sm_120":
        calls += [VECTORIZED[8]]
    if target == "sm_89":  # The largest tiles that other cards get.
        calls += [lambda: linear(2**17, 96, 576), PRODUCTS[3], SERVED[1]]
    calls += DEPTHWISE + NARROW[: 1 + (target == "sm_90")] if profile.convolutions else []
    for number, call in enumerate(calls):
        with offline.compiling(target) as kernels:
            out = call()
            if out.requires_grad:
                out.backward(torch.empty_like(out))
        assert kernels and max(kernel.metadata.shared for kernel in kernels) <= profile.shared_memory, f"call {number}"
        if number == 0 and target in ("sm_80", "sm_90"):  # Where three stages fit, the plan keeps them.
            assert kernels[-1].metadata.shared >= 131072
        if call in DEPTHWISE:
            walks = [kernel for kernel in kernels if kernel.metadata.maxnreg]
            assert len(walks) == 2 and all(runs_in_one_wave(kernel, profile) for kernel in walks), f"call {number}"
            # For sm_80, Triton 3.9 spills two of forward's registers.
            assert sum(offline.resources(kernel)[1] for kernel in walks) <= 8 * (target == "sm_80"), f"call {number}"
        if call in NARROW:
            assert len(kernels) == 4 and not any(offline.resources(kernel)[1] for kernel in kernels), f"call {number}"
            # ptxas waits after every instruction if it cannot tell that a product has ended.
            code = offline.cuobjdump(kernels[0], "--dump-sass")
            assert 2 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA"), f"call {number}"
        if target == "sm_90" and call in VECTORIZED + SERVED[:2]:
            assert not any(offline.resources(kernel)[1] for kernel in kernels), f"call {number} spills"
            assert offline.loads_16_bytes(kernels[0]) and any(map(offline.loads_16_bytes, kernels[-2:])), (
                f"call {number}"
            )


def runs_in_one_wave(kernel, profile):
    """Its limit on registers says how many programs share a core, and each takes 1 KB for the system."""
    programs = 2048 // (kernel.metadata.num_warps * kernel.metadata.maxnreg)
    return programs * (kernel.metadata.shared + 1024) <= profile.shared_memory + 1024


def keep_their_layout():
    """Triton can give a tile the layout of a small operand, and is then many times as slow."""
    import offline

    for width in (96, 32768):
        with offline.compiling("sm_90") as kernels:
            out = normfuse.layer_norm(empty(256, width), width, empty(width), empty(width))
            out.backward(torch.empty_like(out))
        for kernel in kernels:
            assert not re.search(r"convert_layout .*tensor<(1x4096|(8|16)x128)x", kernel.asm["ttgir"]), kernel.name
    with offline.compiling("sm_90") as kernels:
        prepared(5)
    assert re.search(r"sizePerThread = \[1, 1\]", code := kernels[0].asm["ttgir"]) and "convert_layout" not in code


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the other tests compile and run the kernels")
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_the_kernels_compile(target):
    # In a process of its own, because this one has imported Triton as an interpreter.
    result = run_python(__file__, target, NORMFUSE_BACKEND="triton")
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    compile_all(sys.argv[1])
