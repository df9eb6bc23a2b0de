from ptekit.backends.vulkan.graph import Operand
from ptekit.backends.vulkan.kernels.kernel import Kind, Padding, kernel
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import require

_TAME = Padding.AS_FINITE_AS_INPUTS


def _names(*functions: str, overload: str = "default") -> list[str]:
    return [f"aten.{function}.{overload}" for function in functions]


@kernel(
    _names("abs", "neg", "sin", "cos", "tanh", "sigmoid", "hardsigmoid", "hardswish"),
    Kind.TENSOR,
    padding=_TAME,
)
@kernel(_names("exp", "sqrt", "rsqrt", "log10"), Kind.TENSOR)
# The shader is the tanh form, whatever the text says.
@kernel("aten.gelu.default", Kind.TENSOR, Kind.TEXT, padding=_TAME)
@kernel("aten.leaky_relu.default", Kind.TENSOR, Kind.NUMBER, padding=_TAME)
def unary(x: Operand, *_: object) -> Shape:
    require(x.rank <= 4, "a function of one tensor aborts above rank 4")
    return x.shape


@kernel("aten.clamp.default", Kind.TENSOR, Kind.NUMBER, Kind.NUMBER, padding=_TAME)
def clamp(x: Operand, low: float, high: float) -> Shape:
    require(low <= high, "GLSL leaves a clamp with crossed bounds undefined")
    return unary(x)


@kernel(_names("add", "sub", overload="Tensor"), Kind.TENSOR, Kind.TENSOR, Kind.NUMBER, padding=_TAME)
@kernel(["aten.mul.Tensor", "aten.minimum.default"], Kind.TENSOR, Kind.TENSOR, padding=_TAME)
@kernel("aten.div.Tensor", Kind.TENSOR, Kind.TENSOR, padding=Padding.FINITE)
def binary(left: Operand, right: Operand, *_: object) -> Shape:
    require(left.rank or right.rank, "the runtime cannot broadcast two tensors of rank 0")
    pairs = [(left.size(axis), right.size(axis)) for axis in range(-max(left.rank, right.rank), 0)]
    require(
        all(1 in (one, other) or bound(one) == bound(other) for one, other in pairs),
        f"shapes {left.bounds} and {right.bounds} do not broadcast",
    )
    return tuple(other if one == 1 else one for one, other in pairs)
