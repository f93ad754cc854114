"""The routes."""

from normfuse.ops.chain.plan import Plan
from normfuse.ops.routes.batch_norm.plan import BatchNormPlan
from normfuse.ops.routes.conv1x1.epilogue.plan import EpiloguePlan
from normfuse.ops.routes.conv1x1.gram.plan import GramPlan
from normfuse.ops.routes.conv1x1.small_batch.plan import SmallBatchPlan
from normfuse.ops.routes.depthwise.plan import DepthwisePlan
from normfuse.ops.routes.global_max_pool.plan import GlobalMaxPoolPlan
from normfuse.ops.routes.group_norm.plan import GroupNormPlan
from normfuse.ops.routes.inference.cudnn import CudnnPlan
from normfuse.ops.routes.inference.filters import DepthwiseInferencePlan, NarrowInferencePlan
from normfuse.ops.routes.inference.product import ProductPlan
from normfuse.ops.routes.max_pool.plan import MaxPoolPlan
from normfuse.ops.routes.narrow.plan import NarrowPlan
from normfuse.ops.routes.rows.plan import RowsPlan

ROUTES: tuple[type[Plan], ...] = (
    DepthwiseInferencePlan,
    NarrowInferencePlan,
    CudnnPlan,
    ProductPlan,
    SmallBatchPlan,
    GramPlan,
    EpiloguePlan,
    DepthwisePlan,
    NarrowPlan,
    MaxPoolPlan,
    GlobalMaxPoolPlan,
    GroupNormPlan,
    BatchNormPlan,
    RowsPlan,
)
"""In the order in which the dispatcher tries them."""
