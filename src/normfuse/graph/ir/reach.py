"""Which backward passes come by a node. Nodes may share one node of autograd's only if the same passes come by them."""

from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import targets
from normfuse.runtime.compat.fx import example_value

Reach = dict[Node, frozenset[Node]]

_LIKE_ANOTHER = targets("to type_as expand_as view_as reshape_as")


def outputs_reached(graph: Graph) -> Reach:
    """For each node, the graph's outputs that send it a gradient.

    A write such as `y[0] = x` has no user that says which outputs see it, so it counts as an output of its own.
    """
    reach: Reach = {}
    for node in reversed(graph.nodes):
        value = example_value(node)
        values = value if isinstance(value, tuple | list) else [value]
        flows = value is None or any(getattr(one, "requires_grad", False) for one in values)
        users = [user for user in node.users if flows and (user.target not in _LIKE_ANOTHER or user.args[0] is node)]
        reach[node] = frozenset().union(*(frozenset([node]) if user.op == "output" else reach[user] for user in users))
        if not node.users and effects.written(node):
            reach[node] = frozenset([node])
    return reach
