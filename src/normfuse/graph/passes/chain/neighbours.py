"""Rewrites what stands next to a chain and that PyTorch runs slowly: a stem, a sum of gradients, a broadcast."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import is_channels_last
from normfuse.graph.ir.fusion import fusion_at, fusions, unpacked
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import ARITHMETIC, PRODUCTS, targets
from normfuse.graph.ir.reach import outputs_reached
from normfuse.graph.passes.layout.concat import joins_channels
from normfuse.ops.chain.dispatch import why_conv_is_left_out
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.small.broadcast import broadcast
from normfuse.ops.small.max_pool import max_pool
from normfuse.runtime.compat.fx import example_value, set_example_value

_MEAN, _MUL = targets("mean"), targets("mul")
_DENSE_GRADIENTS = {*PRODUCTS, *ARITHMETIC, convert, max_pool}


def fork_results(graph: Graph) -> None:
    """Gives a result's last user a second alias, so that backward adds the two gradients inside the kernel.

    No user may write to the result, keep it or hook it, since each alias gets only part of the gradient. And each
    must send back a gradient that the kernel can read as it is, or the copies would cost more than the add.
    """
    for fusion in fusions(graph):
        node, users = fusion.node, sorted(fusion.node.users)
        if (
            len(users) > 1
            and example_value(node).requires_grad
            and all(map(_suits_alias, users))
            and not fusion.why_not(fork=True)
        ):
            fusion.update(fusion.spec._replace(fork=True))
            first, second = unpacked(node, node, node)
            for user in users:
                user.replace_input_with(node, second if user is users[-1] else first)


def _suits_alias(user: Node) -> bool:
    dense = user.target in _DENSE_GRADIENTS or fusion_at(user) is not None or joins_channels(user)
    return dense and effects.is_fresh(user)


def relay_inputs(graph: Graph) -> None:
    """A block that begins with a group norm adds its input again. The norm's backward adds that gradient to its own."""
    reach = outputs_reached(graph)
    for fusion in fusions(graph):
        node, x, spec = fusion.node, fusion.operands.x, fusion.spec
        if not (spec.norm.by_sample and example_value(x).requires_grad) or fusion.why_not(passes_input=True):
            continue
        later = [user for user in x.users if user > node and _suits_alias(user) and reach[user] <= reach[node]]
        if later and effects.is_fresh(x) and all(map(effects.is_fresh, x.users)):
            users = list(node.users)
            fusion.update(spec._replace(passes_input=True))
            out, alias, _ = unpacked(node, node, x, x)
            for user in users:
                user.replace_input_with(node, out)
            for user in later:
                user.replace_input_with(x, alias)


def absorb_gates(graph: Graph) -> None:
    """In inference, a 1x1 convolution multiplies its input by the factors of squeeze-and-excitation as it reads it."""
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        product, t = fusion.operands.x, fusion.operands
        if (
            not fusion.spec.conv
            or fusion.spec.shortcut
            or not (fusion.reads_once(product) and effects.is_fresh(product))
        ):
            continue
        pairs = [(one, _match_factor(product, one)) for one in product.all_input_nodes if is_channels_last(one)]
        images, factor = next(((one, other) for one, other in pairs if other), (None, None))
        if images is None or factor is None or not hazards.can_wait(product, fusion.node, [images, factor]):
            continue
        spec, (x, weight, y) = (
            fusion.spec._replace(gated=True),
            map(example_value, (images, t.conv_weight, fusion.node)),
        )
        fits = effects.may_be_equal(example_value(factor).shape[:2], x.shape[:2]) and x.dtype == y.dtype
        if fits and not why_conv_is_left_out(spec, x, weight, y, y.requires_grad):
            with graph.inserting_before(fusion.node):
                flat = graph.call_method("flatten", (factor, 1))
            set_example_value(flat, example_value(factor).flatten(1))
            fusion.update(spec, x=images, branch_scale=flat)
            graph.erase_node(product)


def replace_broadcasts(graph: Graph) -> None:
    """As with a fork, the readers of an alias must not write to it or keep it."""
    hazards = Hazards(graph)
    for images in [fusion.node for fusion in fusions(graph) if is_channels_last(fusion.node)]:
        users = sorted(images.users)
        pool = next((user for user in users if _match_average(user, images)), None)
        only_read = all(map(effects.is_fresh, users))
        if pool and not example_value(images).requires_grad:
            pool.args, pool.kwargs = (images, _match_average(pool, images)), {}
            pool.op, pool.target = "call_function", broadcast.mean
        elif pool and only_read and not hazards.has_barrier(users[0], pool):
            with graph.inserting_before(users[0]):
                both = graph.call_function(broadcast.average, (images, _match_average(pool, images)))
            set_example_value(both, example_value(pool))
            alias, mean = unpacked(both, images, pool)
            pool.replace_all_uses_with(mean)
            graph.erase_node(pool)
            for user in (user for user in users if user is not pool):
                user.replace_input_with(images, alias)
            images = alias
        for user in list(images.users):
            if factor := _match_factor(user, images):
                user.op, user.target = "call_function", broadcast.scale
                user.args = (images, factor, user.args.index(factor) == 0)


def _match_average(node: Node, images: Node) -> str | None:
    """The `kind` of `broadcast.average`, if `node` takes the mean of `images` over their pixels."""

    def pool(input: Any, output_size: Any) -> str | None:
        return "pool" if output_size in (1, (1, 1), [1, 1]) else None

    def mean(input: Any, dim: Any = None, keepdim: Any = False, **others: Any) -> str | None:
        over_pixels = isinstance(dim, tuple | list) and sorted(one % 4 for one in dim) == [2, 3]
        return None if others or not over_pixels else "keepdim" if keepdim else "flat"

    if node.all_input_nodes != [images] or not effects.is_call(node):
        return None
    read: Any = pool if node.target is F.adaptive_avg_pool2d else mean if node.target in _MEAN else None
    return read and read(*node.args, **node.kwargs)


def _match_factor(node: Node, images: Node) -> Node | None:
    """What `node` multiplies `images` by, if that is the same for all of an image's pixels."""
    if not effects.is_call(node) or node.target not in _MUL or len(node.args) != 2 or node.kwargs:
        return None
    left, right = node.args
    factor: Any = right if left is images else left
    if not effects.is_tensor(factor) or not is_channels_last(node) or not effects.same_shape(node, images):
        return None
    value = example_value(factor)
    flat = value.dim() == 4 and all(statically_known_true(size == 1) for size in value.shape[2:])
    return factor if flat and factor is not images and value.dtype == example_value(images).dtype else None
