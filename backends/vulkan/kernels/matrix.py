from ptekit.backends.vulkan.graph import Constant, Layout, Operand, Tensor, stored_elements
from ptekit.backends.vulkan.kernels.kernel import Kind, Padding, buffer_for_sums, kernel, require_no_fault
from ptekit.exir_ext.graph.sizes import Shape
from ptekit.exir_ext.verdict import require


def _rows(x: Operand, *_: object) -> tuple[Layout, ...]:
    return (Layout.WIDTH, *buffer_for_sums(x))


LINEAR = "aten.linear.default"


def linear_takes(x: Operand) -> bool:
    """The shader covers three axes. A fourth goes unnoticed if it is 1, until a resize drops it."""
    return x.rank in (2, 3) or (x.rank == 4 and x.shape[0] == 1 and x.is_static)


@kernel(
    LINEAR,
    *(Kind.TENSOR, Kind.WEIGHT, Kind.OPTIONAL_WEIGHT),
    layouts=_rows,
    padding=Padding.FINITE,
    reads_padding=True,
)
def linear(x: Operand, weight: Constant, bias: Constant | None) -> Shape:
    require_no_fault(linear_takes(x), f"linear gives wrong numbers on shape {x.bounds}")
    require(weight.rank == 2 and weight.shape[1] == x.bounds[-1], "the weight does not match the input")
    require(bias is None or bias.shape == weight.shape[:1], "the bias does not match the weight")
    return (*x.shape[:-1], weight.shape[0])


@kernel(
    ["aten.mm.default", "aten.bmm.default"],
    *(Kind.TENSOR, Kind.TENSOR),
    layouts=_rows,
    padding=Padding.AS_FINITE_AS_INPUTS,
    reads_padding=True,
)
def matmul(left: Operand, right: Operand) -> Shape:
    require(
        left.rank == right.rank and left.rank in (2, 3),
        "a product takes two matrices, or two batches of them",
    )
    require((*left.bounds[:-2], left.bounds[-1]) == right.bounds[:-1], "the matrices do not match")
    return (*left.shape[:-1], right.shape[-1])


ATTENTION = "et_vk.sdpa.default"


def attention_scratch(query: Tensor, key: Tensor, *_: object) -> int:
    """In bytes. The kernel allocates its scores, in float32, and their softmax."""
    scores = Tensor((*query.shape[:-1], key.size(-2)))
    return stored_elements(scores, Layout.WIDTH) * (4 + query.dtype.itemsize)


def attention_takes(query: Operand, key: Operand, value: Operand) -> bool:
    """The shaders read whole texels of each head, and give the result the query's shape."""
    head = query.size(-1)
    return (
        query.rank == 4
        and key.shape == value.shape == (*query.shape[:2], key.size(-2), head)
        and isinstance(head, int)
        and head % 4 == 0
    )


@kernel(
    ATTENTION,
    *[Kind.TENSOR] * 3,
    Kind.OPTIONAL_TENSOR,
    Kind.NUMBER,
    layouts=[Layout.WIDTH],
    padding=Padding.FINITE,
)
def attention(query: Operand, key: Operand, value: Operand, bias: Operand | None, _: float) -> Shape:
    require(
        bias is None or (bias.rank == 4 and bias.bounds[-1] == key.bounds[-2]),
        "the mask must have four axes, and a column for each key",
    )
    require(
        key.bounds == value.bounds and query.rank == 4 and query.bounds[-1] % 4 == 0,
        "the heads do not suit the shader",
    )
    return query.shape
