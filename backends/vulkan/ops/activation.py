"""Activations and other elementwise functions of one tensor."""

import math

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.pointwise import GELU
from ptekit.backends.vulkan.ops.arithmetic import Term, add, maximum, minimum, multiply, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.powers import log1p
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS, clamp_bounds
from ptekit.exir_ext.transforms.sensitive_calls import follows_a_bias
from ptekit.exir_ext.verdict import Condition, Refusal

_FIXED_BOUNDS = Condition("its bounds must be fixed numbers")

# logit(Φ(x)) / x as a polynomial in x², lowest power first: a minimax fit of the error in x·Φ(x) on [0, 6].
# With x clamped to ±6 inside Φ, that error is below 7e-8 everywhere, before rounding.
_NORMAL_LOGIT = (
    1.59576899,
    7.26678227e-2,
    -6.59095657e-5,
    -1.10555869e-4,
    7.94622445e-6,
    -2.67293616e-7,
    3.61872388e-9,
)
_NORMAL_LIMIT = 6.0
# A GPU's `tanh` and `exp(x) - 1` are off by about 1e-7, however small the result. Within this distance of
# zero a short series takes their place. On either side of it, the relative error is at most about 3e-6.
_NEAR_ZERO = 0.04


@lowers(aten.sqrt.default, aten.rsqrt.default)
@lowers(aten.exp.default, aten.log10.default, aten.sin.default, aten.cos.default)
@lowers(aten.sigmoid.default, aten.hardsigmoid.default, aten.hardswish.default, aten.leaky_relu.default)
def native_activation(builder: Builder, x: Operand, *settings: object, op: OpOverload) -> Operand:
    return unary(builder, str(op), x, *settings)


@lowers(*CLAMPS, given=[_FIXED_BOUNDS])
def clamp(builder: Builder, x: Operand, *_: object, node: Node, dtype: torch.dtype) -> Operand:
    if (bounds := clamp_bounds(node)) is None:
        raise Refusal(_FIXED_BOUNDS.reason)
    if dtype == torch.int32:
        low, high = (None if math.isinf(limit) else int(limit) for limit in bounds)
        return clamp_between(builder, x, low, high, dtype=dtype)
    return unary(builder, "aten.clamp.default", x, *bounds)


@lowers(aten.clamp.Tensor, aten.clamp_min.Tensor)
def clamp_between(
    builder: Builder, x: Operand, low: Term | None, high: Term | None = None, *, dtype: torch.dtype
) -> Operand:
    x = builder.cast(x, dtype)
    if low is not None:
        x = maximum(builder, x, low)
    if high is not None:
        x = minimum(builder, x, high)
    return x


@lowers(aten.silu.default)
def silu(builder: Builder, x: Operand) -> Operand:
    return multiply(builder, x, unary(builder, "aten.sigmoid.default", x))


@lowers(aten.tanh.default)
def tanh(builder: Builder, operand: Operand, *, node: Node) -> Operand:
    x = Formula.of(builder, operand)
    # In fp16, or after a bias, a tiny result has already been rounded by more than the shader's error.
    if builder.target.prefers_float16 or follows_a_bias(node):
        return x.tanh().value
    square = x * x
    return (square < _NEAR_ZERO**2).choose(square.polynomial(1.0, -1 / 3) * x, x.tanh()).value


@lowers(aten.elu.default)
def elu(
    builder: Builder, operand: Operand, alpha: float, scale: float, input_scale: float, *, node: Node
) -> Operand:
    x = Formula.of(builder, operand)
    below = x.clamp(high=0.0)
    if input_scale != 1:
        below = below * input_scale
    curve = below.exp() - 1.0
    if not follows_a_bias(node):
        is_near_zero = below > -_NEAR_ZERO if input_scale > 0 else below < _NEAR_ZERO
        curve = is_near_zero.choose(below.polynomial(1.0, 1 / 2, 1 / 6) * below, curve)
    result = add(builder, x.clamp(low=0.0).value, curve.value, alpha=alpha)
    return result if scale == 1 else multiply(builder, result, scale)


@lowers(aten.gelu.default)
def gelu(builder: Builder, x: Operand, approximate: str) -> Operand:
    if approximate == "none" and builder.options.exact_gelu:
        logit = _normal_logit(Formula.of(builder, x))
        return multiply(builder, x, unary(builder, "aten.sigmoid.default", logit.value))
    if approximate == "none":
        builder.notes.append(
            "it is exact on ExecuTorch 1.6.0. An older runtime computes the tanh form, "
            "which is off by up to 5e-4 (exact_gelu=True is exact on both)"
        )
    return unary(builder, GELU, x, approximate)


def _normal_logit(x: Formula) -> Formula:
    """Returns logit(Φ(x)), from which GELU and `erf` follow. The runtime has no `erf`."""
    clamped = x.clamp(-_NORMAL_LIMIT, _NORMAL_LIMIT)
    return (clamped * clamped).polynomial(*_NORMAL_LOGIT) * clamped


@lowers(aten.erf.default)
def erf(builder: Builder, x: Operand, *, node: Node) -> Operand:
    """Computes erf(x) as 2Φ(√2·x) - 1, which is the tanh of half of that Φ's logit."""
    logit = _normal_logit(Formula.of(builder, x) * math.sqrt(2))
    return tanh(builder, (logit * 0.5).value, node=node)


@lowers(aten.softplus.default)
def softplus(builder: Builder, x: Operand, beta: float, threshold: float) -> Operand:
    scaled = Formula.of(builder, x)
    if beta != 1:
        scaled = scaled * beta
    smooth = scaled.clamp(low=0.0) + Formula(builder, log1p(builder, (abs(scaled) * -1.0).exp().value))
    is_linear = scaled > threshold
    if beta != 1:
        smooth = smooth / beta
    return is_linear.choose(x, smooth).value


@lowers(aten.mish.default)
def mish(builder: Builder, x: Operand) -> Operand:
    """Computes tanh(log(1 + e)) as n / (n + 2), where e is exp(x) and n is e * (e + 2)."""
    power = Formula.of(builder, x).clamp(high=20.0).exp()
    n = power * (power + 2.0)
    return (n / (n + 2.0) * x).value
