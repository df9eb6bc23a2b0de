"""Kernels that slide a window over an image: convolutions and pools."""

from collections.abc import Sequence

from ptekit.backends.vulkan.graph import Constant, Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import Kind, Padding, kernel, require_no_fault
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

CONVOLUTION = "aten.convolution.default"
CLAMPED_CONVOLUTION = "et_vk.conv_with_clamp.default"

_IMAGES = [Layout.CHANNELS]
# Weights are rearranged into a 2D texture.
_MAX_WEIGHT_EXTENT = 16384


def is_depthwise(weight: Constant, groups: int) -> bool:
    return weight.shape[:2] == (groups, 1)


def is_tiled(weight: Constant) -> bool:
    """Whether a depthwise kernel has shaders of its own. The general one has two faults; see below."""
    return weight.shape[2:] in ((3, 3), (5, 5))


def depthwise_can_stride(weight: Constant, stride: list[int], dilation: list[int]) -> bool:
    """The general shader has no variant for a stride that differs from the dilation."""
    return is_tiled(weight) or stride == dilation


def depthwise_can_pad(x: Operand, weight: Constant, stride: list[int], dilation: list[int]) -> bool:
    """The general shader loses its place in the kernel at the right edge.

    The strided tiled one takes whatever lies past an image's edge, which is zero only at the full size.
    """
    return is_tiled(weight) and (stride == dilation or x.is_static)


def can_group(weight: Constant, groups: int) -> bool:
    """Groups must fill whole texels, and the 1x1 shader ignores them."""
    outputs, inputs, *window = weight.bounds
    return groups == 1 or (window != [1, 1] and inputs % 4 == 0 and (outputs // groups) % 4 == 0)


_FILTER = (
    *(Kind.TENSOR, Kind.WEIGHT, Kind.OPTIONAL_WEIGHT),
    *(Kind.INTS, Kind.INTS, Kind.INTS, Kind.BOOL, Kind.INTS, Kind.INT),
)


@kernel(
    CONVOLUTION,
    *_FILTER,
    layouts=_IMAGES,
    faults_on_other_layouts=True,
    padding=Padding.FINITE,
    reads_padding=True,
)
@kernel(
    CLAMPED_CONVOLUTION,
    *(*_FILTER, Kind.NUMBER, Kind.NUMBER),
    layouts=_IMAGES,
    faults_on_other_layouts=True,
    padding=Padding.FINITE,
    reads_padding=True,
)
def convolution(
    x: Operand,
    weight: Constant,
    bias: Constant | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: float,
) -> Shape:
    require(x.rank == weight.rank == 4 and x.shape[0] == 1, "a convolution takes one image")
    _require_pairs(stride, padding, dilation, output_padding)
    outputs, inputs, height, width = weight.bounds
    if transposed:
        outputs, inputs = inputs, outputs
        require(
            groups == 1 and dilation == [1, 1], "a transposed convolution has neither groups nor dilation"
        )
    elif is_depthwise(weight, groups):
        require_no_fault(
            depthwise_can_stride(weight, stride, dilation), "no depthwise shader has this kernel and stride"
        )
        require_no_fault(
            not any(padding) or depthwise_can_pad(x, weight, stride, dilation),
            "this depthwise convolution is wrong at its padded edges",
        )
    else:
        require_no_fault(can_group(weight, groups), "this grouped convolution gives wrong numbers")
    require(x.shape[1] == inputs * groups, "the weight does not match the input")
    require(bias is None or bias.shape == (outputs,), "the bias does not match the weight")
    extents = ((inputs + 3) * width, (outputs + 3) // 4 * height, outputs if height == width == 1 else 0)
    require(max(extents) <= _MAX_WEIGHT_EXTENT, "the weight is too large for a texture")

    if not transposed:
        return (1, outputs, *_positions(x, [height, width], stride, padding, dilation, ceil_mode=False))
    axes = zip(x.shape[2:], (height, width), stride, padding, output_padding, strict=True)
    return (
        1,
        outputs,
        *((size - 1) * step - 2 * pad + window + extra for size, window, step, pad, extra in axes),
    )


_POOL = (Kind.TENSOR, Kind.INTS, Kind.INTS, Kind.INTS)
_TAME = Padding.AS_FINITE_AS_INPUTS


@kernel(
    "aten.max_pool2d.default",
    *_POOL,
    Kind.INTS,
    Kind.BOOL,
    layouts=_IMAGES,
    faults_on_other_layouts=True,
    padding=_TAME,
)
def max_pool(
    x: Operand, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> Shape:
    require(x.rank in (3, 4), "a pool takes an image, or a batch of them")
    _require_pairs(window, stride, padding, dilation)
    return (*x.shape[:-2], *_positions(x, window, stride, padding, dilation, ceil_mode))


@kernel(
    "aten.avg_pool2d.default",
    *_POOL,
    Kind.BOOL,
    Kind.BOOL,
    Kind.OPTIONAL_INT,
    layouts=_IMAGES,
    faults_on_other_layouts=True,
    padding=_TAME,
)
def average_pool(
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    _: bool,
    divisor: int | None,
) -> Shape:
    require(divisor is None or divisor > 0, "the shader ignores a negative divisor")
    return max_pool(x, window, stride, padding, [1, 1], ceil_mode)


@kernel(
    "aten.upsample_bilinear2d.vec",
    Kind.TENSOR,
    Kind.INTS,
    Kind.BOOL,
    Kind.NULL,
    layouts=_IMAGES,
    faults_on_other_layouts=True,
    padding=_TAME,
)
def upsample(x: Operand, sizes: list[int], align_corners: bool, _: None) -> Shape:
    _require_pairs(sizes)
    require(
        x.rank == 4 and all(isinstance(size, int) for size in x.shape[2:]),
        "its scale is fixed when the graph loads",
    )
    require(not align_corners or 1 not in sizes, "aligning the corners of one pixel divides by zero")
    return (*x.shape[:2], *sizes)


def _require_pairs(*lists: Sequence[int]) -> None:
    require(all(len(values) == 2 for values in lists), "a window's settings take one number per image axis")


def _positions(
    x: Operand, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> list[Size]:
    """How many places a window takes along the height and the width."""
    counts = []
    for size, length, step, pad, gap in zip(x.shape[-2:], window, stride, padding, dilation, strict=True):
        count = (size + 2 * pad - gap * (length - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        starts_in_padding = ceil_mode and bound((count - 1) * step) >= bound(size) + pad
        counts.append(count - 1 if starts_in_padding else count)
    return counts
