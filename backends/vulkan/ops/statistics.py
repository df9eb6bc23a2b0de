"""Variances, and the norms that use their input's own."""

from collections.abc import Sequence
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import broadcast, view
from ptekit.backends.vulkan.ops.reduction import MEAN, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Shape, Size, product
from ptekit.exir_ext.verdict import Condition

_OWN_STATISTICS = Condition("it must use its input's statistics, and keep no running ones")


def _moments(graph: Builder, x: Operand, axes: Sequence[int]) -> tuple[Formula, Formula, Formula]:
    """The mean, x less that, and the variance. A difference of two means would lose digits."""
    mean = Formula(graph, reduce(graph, MEAN, x, axes))
    centred = Formula(graph, x) - mean
    return mean, centred, Formula(graph, reduce(graph, MEAN, (centred * centred).value, axes))


@lowers(aten.var.correction, aten.var.dim, aten.std.correction, aten.std.dim)
@lowers(aten.var_mean.correction, aten.std_mean.correction)
def spread(
    graph: Builder,
    x: Operand,
    given: list[int] | None,
    correction: float | None,
    _: bool,
    *,
    op: OpOverload,
    shape: Shape,
) -> list[Operand]:
    axes = given or range(x.rank)
    mean, _centred, variance = _moments(graph, x, axes)
    size = product(tuple(x.shape[axis] for axis in axes if x.rank))
    if correction is None or correction:
        count = Formula.of(graph, view(graph, as_tensor(graph, size), ()))
        variance = variance * (
            count / (count - (1.0 if correction is None else float(correction))).clamp(low=0.0)
        )
    result = variance.sqrt() if op.__name__.startswith("std") else variance
    return [view(graph, each.value, shape) for each in (result, mean)]


@lowers(aten.group_norm.default, aten.native_group_norm.default)
def group_norm(graph: Builder, x: Operand, *settings: object, node: Node) -> Operand:
    args = dict(zip(list(arguments(node))[1:], settings, strict=True))
    groups: Any = args.get("num_groups") or args["group"]
    return _by_groups(graph, x, groups, *(args[name] for name in ("weight", "bias", "eps")))


@lowers(aten.instance_norm.default, given=[_OWN_STATISTICS])
def instance_norm(
    graph: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    _: object,
    uses_own: bool,
    _momentum: float,
    eps: float,
    *__: object,
) -> Operand:
    _OWN_STATISTICS.require(uses_own and mean is None)
    return _by_groups(graph, x, x.shape[1], weight, bias, eps)


def _by_groups(graph: Builder, x: Operand, groups: Size, weight: Any, bias: Any, eps: Any) -> Operand:
    """Each channel is reduced as an image, and the groups are then formed from those few numbers."""
    batch, channels, *others = x.shape
    per_channel: Shape = (batch, channels, *[1] * len(others))

    def group_mean(values: Formula) -> Formula:
        means = reduce(graph, MEAN, values.value, range(2, x.rank))
        if groups != channels:
            grouped = view(graph, means, (batch, groups, channels // groups))
            means = view(
                graph, broadcast(graph, reduce(graph, MEAN, grouped, [2]), grouped.shape), per_channel
            )
        return Formula(graph, means)

    centred = Formula(graph, x) - group_mean(Formula(graph, x))
    scale = (group_mean(centred * centred) + eps).rsqrt()
    return _affine(graph, centred, scale, weight, bias).value


def by_batch(graph: Builder, x: Operand, weight: Operand | None, bias: Operand | None, eps: float) -> Operand:
    _, centred, variance = _moments(graph, x, [0, *range(2, x.rank)])
    return _affine(graph, centred, (variance + eps).rsqrt(), weight, bias).value


def _affine(
    graph: Builder, centred: Formula, scale: Formula, weight: Operand | None, bias: Operand | None
) -> Formula:
    shape: Shape = (centred.value.shape[1], *[1] * (centred.value.rank - 2))
    result = centred * (scale * view(graph, weight, shape) if weight else scale)
    return result + view(graph, bias, shape) if bias else result


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm(
    graph: Builder, x: Operand, weight: Operand | None, bias: Operand | None, *settings: Any
) -> Operand:
    return by_batch(graph, x, weight, bias, settings[-1])
