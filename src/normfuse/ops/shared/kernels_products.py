"""Device code that the kernels with `tl.dot` share."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import INTERPRETED, narrow
from normfuse.runtime.compat.triton import require_tuples

require_tuples("a convolution's kernel")


@triton.jit
def down(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, SIZE)[:, None]


@triton.jit
def across(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, SIZE)[None, :]


@triton.jit
def operand(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`value` rounded to DTYPE, for `tl.dot`. The interpreter multiplies bfloat16 wrongly, so it gets float32."""
    if value.dtype != DTYPE:
        value = narrow(value.to(tl.float32), DTYPE)
    if INTERPRETED:
        value = value.to(tl.float32)
    return value


@triton.jit
def fetch(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return operand(tl.load(pointer + offsets, mask, other=0), pointer.dtype.element_ty)
