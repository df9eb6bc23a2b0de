"""Functions of one tensor, element by element."""

import math

from torch._ops import OpOverload
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.pointwise import GELU
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS, clamp_bounds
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


@lowers(aten.sqrt.default, aten.rsqrt.default)
@lowers(aten.exp.default, aten.log10.default, aten.sin.default, aten.cos.default, aten.tanh.default)
@lowers(aten.sigmoid.default, aten.hardsigmoid.default, aten.hardswish.default, aten.leaky_relu.default)
def with_own_shader(graph: Builder, x: Operand, *settings: object, op: OpOverload) -> Operand:
    return unary(graph, str(op), x, *settings)


@lowers(*CLAMPS, given=[_FIXED_BOUNDS])
def clamp(graph: Builder, x: Operand, *_: object, node: Node) -> Operand:
    if (bounds := clamp_bounds(node)) is None:
        raise Refusal(_FIXED_BOUNDS.reason)
    return unary(graph, "aten.clamp.default", x, *bounds)


@lowers(aten.silu.default)
def silu(graph: Builder, x: Operand) -> Operand:
    return multiply(graph, x, unary(graph, "aten.sigmoid.default", x))


@lowers(aten.elu.default)
def elu(graph: Builder, x: Operand, alpha: float, scale: float, input_scale: float) -> Operand:
    below, above = (
        unary(graph, "aten.clamp.default", x, *side) for side in ((-math.inf, 0.0), (0.0, math.inf))
    )
    powers = unary(graph, "aten.exp.default", multiply(graph, below, input_scale))
    result = add(graph, above, subtract(graph, powers, 1), alpha=alpha)
    return result if scale == 1 else multiply(graph, result, scale)


@lowers(aten.gelu.default)
def gelu(graph: Builder, x: Operand, approximate: str) -> Operand:
    if approximate == "none":
        if graph.options.exact_gelu:
            return multiply(graph, x, _normal_cdf(graph, x))
        graph.approximate("the tanh form of GELU, off by up to 5e-4 (exact_gelu=True avoids it)")
    return unary(graph, GELU, x, "tanh")


def _normal_cdf(graph: Builder, x: Operand) -> Operand:
    """Φ(x), since the runtime has no `erf`."""
    near = unary(graph, "aten.clamp.default", x, -_NORMAL_LIMIT, _NORMAL_LIMIT)
    square = multiply(graph, near, near)
    *lower, next_highest, highest = _NORMAL_LOGIT
    polynomial = add(graph, next_highest, square, alpha=highest)
    for coefficient in reversed(lower):
        polynomial = add(graph, multiply(graph, polynomial, square), coefficient)
    return unary(graph, "aten.sigmoid.default", multiply(graph, polynomial, near))
