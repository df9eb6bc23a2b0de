"""Variances, and the norms that compute their statistics from their input."""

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

_INPUT_STATISTICS = Condition("it must use its input's statistics, and keep no running ones")


def _moments(builder: Builder, x: Operand, axes: Sequence[int]) -> tuple[Formula, Formula, Formula]:
    """Returns the mean, the centred input and the variance.

    It takes two passes, since one loses precision.
    """
    mean = Formula(builder, reduce(builder, MEAN, x, axes))
    centred = Formula(builder, x) - mean
    return mean, centred, Formula(builder, reduce(builder, MEAN, (centred * centred).value, axes))


@lowers(aten.var.correction, aten.var.dim, aten.std.correction, aten.std.dim)
@lowers(aten.var_mean.correction, aten.std_mean.correction)
def variance_or_std(
    builder: Builder,
    x: Operand,
    dims: list[int] | None,
    correction: float | None,
    _: bool,
    *,
    op: OpOverload,
    shape: Shape,
) -> list[Operand]:
    axes = dims or range(x.rank)
    mean, _centred, variance = _moments(builder, x, axes)
    size = product(tuple(x.shape[axis] for axis in axes if x.rank))
    if correction is None:
        correction = 1
    if correction:
        count = Formula.of(builder, view(builder, as_tensor(builder, size), ()))
        degrees_of_freedom = (count - float(correction)).clamp(low=0.0)
        variance = variance * (count / degrees_of_freedom)
    result = variance.sqrt() if op.__name__.startswith("std") else variance
    return [view(builder, moment.value, shape) for moment in (result, mean)]


@lowers(aten.group_norm.default, aten.native_group_norm.default)
def group_norm(builder: Builder, x: Operand, *settings: object, node: Node) -> Operand:
    args: dict[str, Any] = dict(zip(list(arguments(node))[1:], settings, strict=True))
    groups = args.get("num_groups") or args["group"]
    return _normalize_groups(builder, x, groups, args["weight"], args["bias"], args["eps"])


@lowers(aten.instance_norm.default, given=[_INPUT_STATISTICS])
def instance_norm(
    builder: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    _: object,
    uses_input_statistics: bool,
    _momentum: float,
    eps: float,
    *__: object,
) -> Operand:
    _INPUT_STATISTICS.require(uses_input_statistics and mean is None)
    return _normalize_groups(builder, x, x.shape[1], weight, bias, eps)


def _normalize_groups(
    builder: Builder, x: Operand, groups: Size, weight: Operand | None, bias: Operand | None, eps: float
) -> Operand:
    """Computes a group norm. It reduces each channel first, and forms the groups from those few numbers."""
    batch, channels, *spatial = x.shape
    per_channel: Shape = (batch, channels, *[1] * len(spatial))

    def group_mean(values: Formula) -> Formula:
        means = reduce(builder, MEAN, values.value, range(2, x.rank))
        if groups != channels:
            grouped = view(builder, means, (batch, groups, channels // groups))
            group_means = broadcast(builder, reduce(builder, MEAN, grouped, [2]), grouped.shape)
            means = view(builder, group_means, per_channel)
        return Formula(builder, means)

    centred = Formula(builder, x) - group_mean(Formula(builder, x))
    scale = (group_mean(centred * centred) + eps).rsqrt()
    return _affine(builder, centred, scale, weight, bias).value


def batch_norm_from_input(
    builder: Builder, x: Operand, weight: Operand | None, bias: Operand | None, eps: float
) -> Operand:
    """Computes a batch norm with the statistics of the batch itself."""
    _, centred, variance = _moments(builder, x, [0, *range(2, x.rank)])
    return _affine(builder, centred, (variance + eps).rsqrt(), weight, bias).value


def _affine(
    builder: Builder, centred: Formula, scale: Formula, weight: Operand | None, bias: Operand | None
) -> Formula:
    shape: Shape = (centred.value.shape[1], *[1] * (centred.value.rank - 2))
    result = centred * (scale * view(builder, weight, shape) if weight else scale)
    return result + view(builder, bias, shape) if bias else result


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm(
    builder: Builder, x: Operand, weight: Operand | None, bias: Operand | None, *settings: Any
) -> Operand:
    return batch_norm_from_input(builder, x, weight, bias, settings[-1])
