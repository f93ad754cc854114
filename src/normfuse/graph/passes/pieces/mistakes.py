"""What Inductor is known to compile wrongly. `fuse` keeps it out of pieces, and the backend hides it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import Is, targets, those
from normfuse.runtime.compat.fx import example_value, set_example_value

_POOL = ("input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
_INTERPOLATE = ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
_NAMES: dict[Any, tuple[str, ...]] = {F.avg_pool1d: _POOL, F.avg_pool2d: _POOL, F.avg_pool3d: _POOL}
_NAMES[F.interpolate] = _INTERPOLATE
_CASTS = those(Is.CAST) | targets("type")


def _arguments(node: Node) -> dict[str, Any]:
    return dict(zip(_NAMES[node.target], node.args, strict=False)) | dict(node.kwargs)


def overhangs(node: Node) -> bool:
    """Whether it is an average pool whose last window may be cut. Inductor's backward divides that by a whole one."""
    given = _arguments(node) if _NAMES.get(node.target) is _POOL else {}
    return bool(given.get("ceil_mode") and given.get("count_include_pad", True) and not given.get("divisor_override"))


def _resamples_unevenly(node: Node) -> bool:
    """Inductor then rounds the pixels' places otherwise, and may read their neighbours."""
    if node.target is not F.interpolate:
        return False
    given = _arguments(node)
    if (factors := given.get("scale_factor")) is not None:
        return any(
            isinstance(f, float) and f % 1 for f in (factors if isinstance(factors, tuple | list) else [factors])
        )
    sides = zip(example_value(node).shape[2:], example_value(given["input"]).shape[2:], strict=True)
    return "nearest" in given.get("mode", "nearest") and not all(statically_known_true(a % b == 0) for a, b in sides)


def _rounds_on_purpose(node: Node) -> bool:
    """Whether it casts to fewer bits a value that is widened again. Inductor would skip both casts."""
    if node.target not in _CASTS or not effects.is_tensor(node) or not effects.is_tensor(source := node.args[0]):
        return False
    new, old = example_value(node).dtype, example_value(source).dtype  # type: ignore[arg-type]
    narrows = new.is_floating_point and old.is_floating_point and new != old and new.itemsize <= old.itemsize
    return narrows and _is_widened(node, new.itemsize)


def _is_widened(node: Node, itemsize: int) -> bool:
    users = [user for user in node.users if effects.is_tensor(user) and example_value(user).is_floating_point()]
    return any(
        example_value(user).itemsize > itemsize or (not effects.is_fresh(user) and _is_widened(user, itemsize))
        for user in users
    )


def hide_mistakes(graph: Graph) -> None:
    from normfuse.ops.pieces import opaque  # noqa: F401  It registers the operators.

    for node in list(graph.nodes):
        if overhangs(node) or _resamples_unevenly(node):
            _hide(node)
        elif _rounds_on_purpose(node):
            with graph.inserting_after(node):
                stored = graph.call_function(torch.ops.normfuse.stored.default, (node,))
            set_example_value(stored, example_value(node))
            for user in [user for user in node.users if user is not stored]:
                user.replace_input_with(node, stored)


def _hide(node: Node) -> None:
    given = _arguments(node)
    x, size = given.pop("input"), given.pop("size", None)
    size = [] if size is None else size if isinstance(size, tuple | list) else [size] * (example_value(x).dim() - 2)
    varying: list[Node] = []
    torch.fx.map_arg(given, varying.append)
    if not varying:
        plain = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
        call = repr((effects.name(node), plain))
        node.target, node.args, node.kwargs = torch.ops.normfuse.as_in_eager.default, (x, call, list(size)), {}
