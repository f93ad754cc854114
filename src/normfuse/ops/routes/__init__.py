"""The ways in which kernels run a chain. Each folder has a plan, its tuning rules and its device code."""

from normfuse.ops.chain.plan import Plan
from normfuse.ops.routes.batch_norm.plan import BatchNormPlan
from normfuse.ops.routes.depthwise.plan import DepthwisePlan
from normfuse.ops.routes.global_max_pool.plan import GlobalMaxPoolPlan
from normfuse.ops.routes.group_norm.plan import GroupNormPlan
from normfuse.ops.routes.max_pool.plan import MaxPoolPlan
from normfuse.ops.routes.pointwise.epilogue.plan import EpiloguePlan
from normfuse.ops.routes.pointwise.gram.plan import GramPlan
from normfuse.ops.routes.pointwise.whole.plan import WholePlan

ROUTES: tuple[type[Plan], ...] = (
    WholePlan,
    GramPlan,
    EpiloguePlan,
    DepthwisePlan,
    MaxPoolPlan,
    GlobalMaxPoolPlan,
    GroupNormPlan,
    BatchNormPlan,
)
"""In the order in which the dispatcher tries them."""
