"""Functions of one tensor, element by element."""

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
# A GPU's `tanh` and `exp(x) - 1` are off by about 1e-7, however small the result. Within this of zero a
# short series takes their place. On either side of it, the relative error is at most about 3e-6.
_NEAR_ZERO = 0.04


@lowers(aten.sqrt.default, aten.rsqrt.default)
@lowers(aten.exp.default, aten.log10.default, aten.sin.default, aten.cos.default)
@lowers(aten.sigmoid.default, aten.hardsigmoid.default, aten.hardswish.default, aten.leaky_relu.default)
def with_own_shader(graph: Builder, x: Operand, *settings: object, op: OpOverload) -> Operand:
    return unary(graph, str(op), x, *settings)


@lowers(*CLAMPS, given=[_FIXED_BOUNDS])
def clamp(graph: Builder, x: Operand, *_: object, node: Node, dtype: torch.dtype) -> Operand:
    if (bounds := clamp_bounds(node)) is None:
        raise Refusal(_FIXED_BOUNDS.reason)
    if dtype == torch.int32:
        low, high = (None if math.isinf(each) else int(each) for each in bounds)
        return clamp_between(graph, x, low, high, dtype=dtype)
    return unary(graph, "aten.clamp.default", x, *bounds)


@lowers(aten.clamp.Tensor, aten.clamp_min.Tensor)
def clamp_between(
    graph: Builder, x: Operand, low: Term | None, high: Term | None = None, *, dtype: torch.dtype
) -> Operand:
    x = graph.cast(x, dtype)
    x = x if low is None else maximum(graph, x, low)
    return x if high is None else minimum(graph, x, high)


@lowers(aten.silu.default)
def silu(graph: Builder, x: Operand) -> Operand:
    return multiply(graph, x, unary(graph, "aten.sigmoid.default", x))


@lowers(aten.tanh.default)
def tanh(graph: Builder, operand: Operand, *, node: Node) -> Operand:
    x = Formula.of(graph, operand)
    # In either case the shader's error is no more than the rounding that a tiny result has had.
    if graph.target.prefers_float16 or follows_a_bias(node):
        return x.tanh().value
    square = x * x
    return (square < _NEAR_ZERO**2).choose(square.polynomial(1.0, -1 / 3) * x, x.tanh()).value


@lowers(aten.elu.default)
def elu(
    graph: Builder, operand: Operand, alpha: float, scale: float, input_scale: float, *, node: Node
) -> Operand:
    x = Formula.of(graph, operand)
    below = x.clamp(high=0.0) if input_scale == 1 else x.clamp(high=0.0) * input_scale
    curve = below.exp() - 1.0
    if not follows_a_bias(node):
        is_near_zero = below > -_NEAR_ZERO if input_scale > 0 else below < _NEAR_ZERO
        curve = is_near_zero.choose(below.polynomial(1.0, 1 / 2, 1 / 6) * below, curve)
    result = add(graph, x.clamp(low=0.0).value, curve.value, alpha=alpha)
    return result if scale == 1 else multiply(graph, result, scale)


@lowers(aten.gelu.default)
def gelu(graph: Builder, x: Operand, approximate: str) -> Operand:
    if approximate == "none" and graph.options.exact_gelu:
        logit = _normal_logit(Formula.of(graph, x))
        return multiply(graph, x, unary(graph, "aten.sigmoid.default", logit.value))
    if approximate == "none":
        graph.notes.append(
            "it is exact on ExecuTorch 1.6.0. An older runtime computes the tanh form, "
            "which is off by up to 5e-4 (exact_gelu=True is exact on both)"
        )
    return unary(graph, GELU, x, approximate)


def _normal_logit(x: Formula) -> Formula:
    """The runtime has no `erf`."""
    near = x.clamp(-_NORMAL_LIMIT, _NORMAL_LIMIT)
    return (near * near).polynomial(*_NORMAL_LOGIT) * near


@lowers(aten.erf.default)
def erf(graph: Builder, x: Operand, *, node: Node) -> Operand:
    return tanh(graph, (_normal_logit(Formula.of(graph, x) * math.sqrt(2)) * 0.5).value, node=node)


@lowers(aten.softplus.default)
def softplus(graph: Builder, x: Operand, beta: float, threshold: float) -> Operand:
    scaled = Formula.of(graph, x) * beta if beta != 1 else Formula.of(graph, x)
    smooth = scaled.clamp(low=0.0) + Formula(graph, log1p(graph, (abs(scaled) * -1.0).exp().value))
    return (scaled > threshold).choose(x, smooth / beta if beta != 1 else smooth).value


@lowers(aten.mish.default)
def mish(graph: Builder, x: Operand) -> Operand:
    """tanh(log(1 + e)) is n / (n + 2), where n is e * (e + 2)."""
    power = Formula.of(graph, x).clamp(high=20.0).exp()
    n = power * (power + 2.0)
    return (n / (n + 2.0) * x).value
