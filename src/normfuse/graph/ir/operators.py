"""What is known of each operator. One that is not here may alias and write all it gets, and sees strides."""

import enum
import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F

from normfuse.ops.activations import SPELLINGS
from normfuse.ops.conv.convolve import convolve
from normfuse.ops.layout import concat, wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.layout.heads import dense, scores
from normfuse.ops.layout.parts.parts import take_apart
from normfuse.ops.layout.weights import weights
from normfuse.ops.small import affine
from normfuse.ops.small.broadcast import broadcast
from normfuse.ops.small.linear import linear
from normfuse.ops.small.max_pool import max_pool
from normfuse.ops.small.upsample.upsample import upsample
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.fx import MODE_SWITCHES


class Is(enum.Flag):
    """All in the table are safe in a CUDA graph: they neither wait for the device nor read the host's memory."""

    FRESH = enum.auto()
    """It returns new memory."""
    IN_PLACE = enum.auto()
    """It overwrites and returns its first argument."""
    ALIASING = enum.auto()
    """It writes nothing, and may return its argument's memory."""
    RANDOM = enum.auto()
    ELEMENTWISE = enum.auto()
    """Its result takes its operands' layout."""
    BLIND = enum.auto()
    """Its result is the same for any layout."""
    COMPILED = enum.auto()
    """It may be in a piece."""
    PRODUCT, ARITHMETIC, CAT, POOL, UPSAMPLING, CAST, VIEW, PART = (1 << bit for bit in range(8, 16))


def targets(names: str, *functions: Any) -> frozenset[Any]:
    """Each name as a method, and as a function of `torch`, `torch.nn.functional` and `operator`."""
    found = {getattr(space, name, name) for name in names.split() for space in (torch, F, operator)}
    return frozenset({*found, *names.split(), *functions})


_WRITING = {target for target in SPELLINGS if getattr(target, "__name__", target).endswith("_")}
_PIECE = Is.FRESH | Is.COMPILED
_TABLE = (
    (Is.FRESH | Is.PRODUCT, targets(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm addmm", convolve,
        linear)),
    (_PIECE | Is.ELEMENTWISE | Is.ARITHMETIC, targets("add sub mul")),
    (_PIECE | Is.ELEMENTWISE, targets(
        "div truediv neg abs exp pow square sqrt rsqrt sigmoid tanh hardsigmoid elu celu selu mish softplus clamp clip",
        *SPELLINGS - _WRITING)),
    (_PIECE | Is.CAT, targets("cat concat concatenate")),
    (_PIECE | Is.POOL, targets(
        "max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_max_pool1d adaptive_max_pool2d",
        wrappers.global_max_pool, wrappers.max_pool_by_axis)),
    (_PIECE | Is.UPSAMPLING, targets("interpolate", wrappers.repeat_pixels)),
    (_PIECE | Is.BLIND, targets("sum mean")),
    (_PIECE, targets(
        "log log1p prelu lerp stack clone softmax layer_norm pad pixel_shuffle flip roll logsigmoid rms_norm cos sin "
        "erf log_softmax binary_cross_entropy_with_logits cross_entropy", wrappers.add_bias,
        wrappers.shuffle_pixels)),
    (Is.FRESH, targets(
        "arange full new_full eq ne lt le gt ge and_ or_ invert cumsum diff tril triu where masked_fill embedding "
        "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __invert__ logical_and logical_or logical_not")),
    (Is.FRESH | Is.BLIND, targets("new_empty new_zeros new_ones amax amin", wrappers.global_max)),
    (Is.FRESH | Is.RANDOM, targets("rand rand_like randn_like")),
    (Is.FRESH, targets(
        "batch_norm group_norm normalize max_pool3d avg_pool3d adaptive_max_pool3d adaptive_avg_pool1d std var bmm "
        "adaptive_avg_pool2d adaptive_avg_pool3d empty zeros ones zeros_like ones_like scaled_dot_product_attention",
        tensors.pad, convert, concat.allocate, concat.join, affine.fold, affine.offset, broadcast.average,
        broadcast.mean, broadcast.scale, max_pool, upsample, scores)),
    (Is.IN_PLACE | Is.ELEMENTWISE, targets(
        "iadd isub imul itruediv add_ sub_ mul_ div_ sigmoid_ tanh_ clamp_", *_WRITING)),
    (Is.IN_PLACE | Is.RANDOM, targets("bernoulli_")),
    (Is.IN_PLACE, targets("copy_")),
    (Is.ALIASING | Is.CAST, targets("to float half bfloat16 type_as")),
    (Is.ALIASING | Is.VIEW | Is.PART, targets("chunk split narrow")),
    (Is.ALIASING | Is.VIEW, targets(
        "view reshape flatten unflatten permute transpose movedim squeeze unsqueeze expand")),
    (Is.ALIASING | Is.BLIND, targets("size dim numel")),
    (Is.ALIASING | Is.RANDOM, targets("dropout dropout1d dropout2d dropout3d")),
    (Is.ALIASING, targets(
        "getitem t contiguous detach expand_as unbind", getattr, take_apart, weights.prepare, weights.attach,
        concat.place, dense)),
    (Is.RANDOM, targets("alpha_dropout bernoulli normal_ uniform_ randn")),
    (Is(0), targets(
        "argmax argmin baddbmm broadcast_to channel_shuffle clamp_max clamp_min double einsum floor floor_ floordiv "
        "full_like gather glu index_add index_add_ index_select linspace logsumexp max maximum meshgrid min minimum "
        "mod norm pixel_unshuffle reciprocal repeat reshape_as scatter_add scatter_add_ sign unfold view_as "
        "binary_cross_entropy cosine_similarity huber_loss kl_div l1_loss mse_loss nll_loss smooth_l1_loss",
        *MODE_SWITCHES)),
)  # fmt: skip
LISTED = frozenset().union(*(row for _, row in _TABLE))


@functools.cache
def those(*traits: Is) -> frozenset[Any]:
    """The targets that have any of these traits."""
    return frozenset().union(*(row for known, row in _TABLE if any(known & trait for trait in traits)))


PRODUCTS, ARITHMETIC, CATS = those(Is.PRODUCT), those(Is.ARITHMETIC), those(Is.CAT)
ADD, SUB, MUL, DIV, SQRT, RSQRT = map(targets, ("add", "sub", "mul", "truediv div", "sqrt", "rsqrt"))
"""None of them works in place."""
