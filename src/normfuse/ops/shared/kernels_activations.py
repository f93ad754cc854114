"""Device code of the activations. At kinks and for NaN, each does what PyTorch's CUDA kernel does."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import INTERPRETED

# On a GPU, PyTorch's hardswish uses the float32 constant in float64 too.
_SIXTH = tl.constexpr(1 / 6 if INTERPRETED else 0.1666666716337204)


@triton.jit
def _odds(z: tl.tensor) -> "tl.tuple":
    """The sigmoid, and `exp(-z)`."""
    if z.dtype == tl.float64:
        odds = tl.exp(-z)
        return 1 / (1 + odds), odds
    else:
        # Five instructions. With `tl.exp` and a division there are twelve, and SiLU's backward is bound by them.
        odds = tl.exp2(z * -1.4426950408889634)
        root = tl.rsqrt(1 + odds)
        return root * root, odds


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    sigmoid, _ = _odds(z)
    return sigmoid


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _coarse_normal(z: tl.tensor) -> "tl.tuple":
    """The CDF to within 3e-7, by Abramowitz and Stegun's 7.1.26, and `exp(-z² / 2)`. For half precision.

    With `tl.erf`, a kernel that only applies GELU would be bound by arithmetic.
    """
    bell = tl.exp2(z * z * -0.7213475204444817)
    root = tl.rsqrt(1 + 0.2316418882663604 * tl.abs(z))
    t = root * root
    tail = (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145)))) * t * bell
    return tl.where(z < 0, tail, 1 - tail), bell


@triton.jit
def _expm1(z: tl.tensor) -> tl.tensor:
    """Near zero, `exp(z) - 1` would cancel."""
    TERMS: tl.constexpr = 13 if z.dtype == tl.float64 else 7
    series = 1 + z * (1 / TERMS)
    for term in tl.static_range(TERMS - 1, 1, -1):
        series = 1 + z * series * (1 / term)
    return tl.where(tl.abs(z) < 0.3, z * series, tl.exp(z) - 1)


@triton.jit
def _tanh(z: tl.tensor) -> tl.tensor:
    shrunk = _expm1(-2 * tl.abs(z))
    return tl.where(z < 0, shrunk, -shrunk) / (shrunk + 2)


@triton.jit
def _sigmoid_slope(z: tl.tensor) -> tl.tensor:
    """It is even, and on the negative side nothing cancels."""
    small = _sigmoid(-tl.abs(z))
    return small * (1 - small)


@triton.jit
def _gelu_logit(z: tl.tensor) -> tl.tensor:
    """Its sigmoid is the tanh form of the normal distribution's CDF."""
    return z * (1.5957691216057308 + 0.07135481627260025 * z * z)


@triton.jit
def _tanh_softplus(z: tl.tensor) -> "tl.tuple":
    """With `z` times its derivative. Beyond 21 they are one and zero in every dtype."""
    z = tl.where(z > 21, 21, z)
    grown = tl.exp(z)
    square = grown * (grown + 2)
    inverse = 1 / (square + 2)
    return square * inverse, 4 * z * (grown * inverse) * ((grown + 1) * inverse)


@triton.jit
def _relu(z: tl.tensor) -> tl.tensor:
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _clamp6(z: tl.tensor) -> tl.tensor:
    return tl.minimum(_relu(z), 6.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def activate(z: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = _relu(z)
    elif ACTIVATION == "relu6":
        z = _clamp6(z)
    elif ACTIVATION == "leaky_relu" or ACTIVATION == "prelu":
        z = tl.where(z > 0, z, z * slope)
    elif ACTIVATION == "silu":
        z = z * _sigmoid(z)
    elif ACTIVATION == "gelu":
        z = z * _normal_cdf(z)
    elif ACTIVATION == "coarse_gelu":
        cdf, _ = _coarse_normal(z)
        z = z * cdf
    elif ACTIVATION == "hardswish":
        z = z * _clamp6(z + 3) * _SIXTH
    elif ACTIVATION == "gelu_tanh":
        z = z * _sigmoid(_gelu_logit(z))
    elif ACTIVATION == "mish":
        gate, _ = _tanh_softplus(z)
        z = z * gate
    elif ACTIVATION == "elu":
        z = tl.where(z > 0, z, _expm1(z))
    elif ACTIVATION == "tanh":
        z = _tanh(z)
    elif ACTIVATION == "sigmoid":
        z = _sigmoid(z)
    else:
        tl.static_assert(ACTIVATION is None, "this activation has no device code")
    return z


@triton.jit
def passes_gradient(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Where a masked activation passes its gradient unchanged."""
    if ACTIVATION == "relu":
        return ~(z <= 0)
    elif ACTIVATION == "relu6":
        return ~(z * (6 - z) <= 0)  # A GPU multiplies twice as fast as it compares.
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
        sigmoid, odds = _odds(z)  # `1 - sigmoid` would cancel. The bound keeps infinity from meeting zero.
        grad = grad * sigmoid * (1 + z * (tl.minimum(odds, 1e38) * sigmoid))
    elif ACTIVATION == "gelu":
        grad = grad * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif ACTIVATION == "coarse_gelu":
        cdf, bell = _coarse_normal(z)
        grad = grad * (cdf + z * bell * 0.3989422804014327)
    elif ACTIVATION == "hardswish":
        grad = tl.where(z <= -3, 0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    elif ACTIVATION == "gelu_tanh":
        logit = _gelu_logit(z)
        grad = grad * (_sigmoid(logit) + _sigmoid_slope(logit) * z * (1.5957691216057308 + 0.21406444881780073 * z * z))
    elif ACTIVATION == "mish":
        gate, rest = _tanh_softplus(z)
        grad = grad * (gate + rest)
    elif ACTIVATION == "elu":
        grad = tl.where(z <= 0, grad * tl.exp(z), grad)
    elif ACTIVATION == "tanh":
        grad = grad * 4 * _sigmoid_slope(2 * z)
    elif ACTIVATION == "sigmoid":
        grad = grad * _sigmoid_slope(z)
    elif ACTIVATION == "prelu":
        grad = tl.where(z > 0, grad, grad * slope)
    elif ACTIVATION is not None:
        grad = masked_gradient(grad, passes_gradient(z, ACTIVATION), slope, ACTIVATION)
    return grad
