"""Device code of the activations. At kinks and for NaN, each does what PyTorch's CUDA kernel does."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import INTERPRETED

# On a GPU, PyTorch's hardswish uses the float32 constant in float64 too.
_SIXTH = tl.constexpr(1 / 6 if INTERPRETED else 0.1666666716337204)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-z))


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _clamp6(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0, tl.where(z > 6, 6, z))


@triton.jit
def activate(z: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0, z)
    elif ACTIVATION == "relu6":
        z = _clamp6(z)
    elif ACTIVATION == "leaky_relu":
        z = tl.where(z > 0, z, z * slope)
    elif ACTIVATION == "silu":
        z = z * _sigmoid(z)
    elif ACTIVATION == "gelu":
        z = z * _normal_cdf(z)
    elif ACTIVATION == "hardswish":
        z = z * _clamp6(z + 3) * _SIXTH
    else:
        tl.static_assert(ACTIVATION is None, "this activation has no device code")
    return z


@triton.jit
def passes_gradient(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Where a masked activation passes its gradient unchanged."""
    if ACTIVATION == "relu":
        return ~(z <= 0)
    elif ACTIVATION == "relu6":
        return ~((z <= 0) | (z >= 6))
    else:
        tl.static_assert(ACTIVATION == "leaky_relu", "this activation has no device code for its gradient")
        return z > 0


@triton.jit
def masked_gradient(grad: tl.tensor, passing: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "leaky_relu":
        return tl.where(passing, grad, grad * slope)
    else:
        return tl.where(passing, grad, 0)


@triton.jit
def gradient(grad: tl.tensor, z: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of the activation's input `z`, from that of its output."""
    if ACTIVATION == "silu":
        sigmoid = _sigmoid(z)
        grad = grad * sigmoid * (1 + z * (1 - sigmoid))
    elif ACTIVATION == "gelu":
        grad = grad * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif ACTIVATION == "hardswish":
        grad = tl.where(z <= -3, 0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    elif ACTIVATION is not None:
        grad = masked_gradient(grad, passes_gradient(z, ACTIVATION), slope, ACTIVATION)
    return grad
