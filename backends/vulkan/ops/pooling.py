from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import Operand
from ptekit.backends.vulkan.ops.reduction import MEAN, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Size, bound
from ptekit.exir_ext.verdict import require


@lowers(aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
def max_pool(
    graph: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Operand:
    settings = map(_pair, (window, stride or window, padding, dilation))
    return graph.call("aten.max_pool2d.default", x, *settings, ceil_mode)


@lowers(aten.avg_pool2d.default)
def average_pool(
    graph: Builder, x: Operand, window: list[int], stride: list[int], padding: list[int], *rest: object
) -> Operand:
    return graph.call("aten.avg_pool2d.default", x, *map(_pair, (window, stride or window, padding)), *rest)


@lowers(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
def adaptive_average_pool(graph: Builder, x: Operand, _: list[Size]) -> Operand:
    if graph.result[-2:] == (1, 1):
        return reduce(graph, MEAN, x, [-2, -1])
    axes = list(zip(x.shape[-2:], graph.result[-2:], strict=True))
    require(
        all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in axes),
        "its output must be 1x1, or divide an input of fixed size evenly",
    )
    window = [bound(old) // bound(new) for old, new in axes]
    return x if window == [1, 1] else average_pool(graph, x, window, window, [0], False, True, None)


def _pair(values: list[int] | int) -> list[int]:
    values = values if isinstance(values, list) else [values]
    return values * 2 if len(values) == 1 else values
