"""Computes the interval of each operator's result from the intervals of its operands."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph.branches import cond
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, family, first_input
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.intervals.interval import ANYTHING, Interval, is_integer
from ptekit.exir_ext.suppression import suppress

# A function that returns the interval of a node or of a number.
IntervalOf = Callable[[Any], Interval]
Arguments = dict[str, Any]
Rule = Callable[[IntervalOf, Arguments], Interval]

_ZERO = Interval(0, 0)
# An exponent or a shift beyond this overflows every integer dtype.
_MOST_BITS = 64


def interval_of_result(call: Node, result_index: int, interval_of: IntervalOf) -> Interval:
    """Returns the interval of one of a call's results. An operator with no rule here may give anything."""
    op = aten_op(call)
    if not hasattr(op, "overloadpacket"):
        return ANYTHING
    name = op.overloadpacket.__name__
    args = arguments(call)
    if is_cast(call):
        source = interval_of(args["self"])
        return source.mapped(math.trunc) if is_integer(call.meta["val"]) else source
    sizes = positions_among(call, result_index)
    if sizes is not None:
        return Interval(0, _max_product(sizes) - 1)
    if op is cond:
        return _hull(interval_of, [args["if_true"][result_index], args["if_false"][result_index]])
    if name in _RULES:
        return _RULES[name](interval_of, args)
    if name in ("max", "min") and "other" in args:
        return _hull(interval_of, [first_input(call), args["other"]])
    if rearranges(call) or name in _VALUES_AND_POSITIONS:
        return _hull(interval_of, [first_input(call)])
    if name in _MERGING and not (args.get("accumulate") or args.get("reduce")):
        # Padding with no `value` adds zeros.
        return _hull(interval_of, [args[operand] or 0 for operand in _MERGED_OPERANDS if operand in args])
    return ANYTHING


def is_cast(call: Node) -> bool:
    return aten_op(call) in (*CASTS, aten.type_as.default)


def rearranges(call: Node) -> bool:
    """Says whether each element of a call's results is an element of its first operand."""
    op = aten_op(call)
    if not hasattr(op, "overloadpacket") or is_cast(call):
        return False
    # `view(dtype)` reads the same bits as other numbers.
    return (op.is_view and "dtype" not in arguments(call)) or op.overloadpacket.__name__ in _REARRANGING


def positions_among(call: Node, result_index: int) -> list[Any] | None:
    """Returns the sizes of the axes that a result indexes, if it holds positions as that of argmax does."""
    name = family(call)
    if aten_op(call) is aten.repeat_interleave.Tensor:
        return list(first_input(call).meta["val"].shape)
    if aten_op(call) is suppress:
        return list(arguments(call)["scores"].meta["val"].shape)
    if name not in _POSITIONS and not (result_index == 1 and name in _VALUES_AND_POSITIONS):
        return None
    shape = first_input(call).meta["val"].shape
    axis = arguments(call).get("dim")
    return list(shape) if axis is None or not shape else [shape[axis]]


def _hull(interval_of: IntervalOf, operands: list[Any]) -> Interval:
    """Returns the least interval that holds the values of all these operands."""
    intervals = list(map(interval_of, tree_leaves(operands)))
    return Interval.around(end for interval in intervals for end in (interval.low, interval.high))


def _max_product(sizes: Iterable[Any]) -> float:
    """Returns the product of the sizes' upper bounds, which is infinite if one has none."""
    bounds = map(upper_bound, sizes)
    return math.prod(math.inf if bound is None else bound for bound in bounds)


def _element_count(node: Node, axes: Any = None) -> Interval:
    """Returns the interval of the number of elements along these axes, or along all axes."""
    shape = tensors_of(node)[0].shape
    axes = [axes] if isinstance(axes, int) else axes
    return Interval(0, _max_product([shape[axis] for axis in axes] if axes and shape else shape))


def _are_integers(*operands: Any) -> bool:
    values = (operand.meta["val"] if isinstance(operand, Node) else operand for operand in operands)
    return all(isinstance(value, int | torch.SymInt) or is_integer(value) for value in values)


def _quotient(interval_of: IntervalOf, args: Arguments) -> Interval:
    dividend = interval_of(args["self"])
    divisor = interval_of(args["other"])
    is_rounded = args.get("rounding_mode") is not None
    if divisor.low > 0 or divisor.high < 0:
        if math.isinf(dividend.magnitude):
            return ANYTHING
        exact = Interval.around(
            one / other for one in (dividend.low, dividend.high) for other in (divisor.low, divisor.high)
        )
        return Interval(math.floor(exact.low), math.ceil(exact.high)) if is_rounded else exact
    return dividend | -dividend if is_rounded and _are_integers(args["self"], args["other"]) else ANYTHING


def _remainder(interval_of: IntervalOf, args: Arguments) -> Interval:
    """Returns the interval of a remainder, which has the divisor's sign and a smaller magnitude."""
    divisor = interval_of(args["other"])
    step = 1 if _are_integers(args["self"], args["other"]) else 0
    return Interval(min(divisor.low + step, 0), max(divisor.high - step, 0))


def _extreme(pick: Callable[[float, float], float], one: Interval, other: Interval) -> Interval:
    return Interval(pick(one.low, other.low), pick(one.high, other.high))


def _clamp(interval_of: IntervalOf, args: Arguments) -> Interval:
    result = interval_of(args["self"])
    for name, pick in (("min", max), ("min_val", max), ("max", min), ("max_val", min)):
        if args.get(name) is not None:
            result = _extreme(pick, result, interval_of(args[name]))
    return result


def _power(interval_of: IntervalOf, args: Arguments) -> Interval:
    base = interval_of(args["self"])
    # `square` has no exponent among its arguments.
    exponent = interval_of(args.get("exponent", 2))
    if not exponent <= Interval(0, _MOST_BITS):
        return ANYTHING
    bits = exponent.high * math.log2(max(base.magnitude, 1))
    largest = max(base.magnitude, 1) ** exponent.high if bits <= _MOST_BITS else math.inf
    return Interval(0 if base.low >= 0 else -largest, largest)


def _bitwise(interval_of: IntervalOf, args: Arguments) -> Interval:
    both = interval_of(args["self"]) | interval_of(args["other"])
    if math.isinf(both.magnitude):
        return ANYTHING
    reach = 2 ** int(both.magnitude).bit_length()
    return Interval(0 if both.low >= 0 else -reach, reach - 1)


def _bitwise_and(interval_of: IntervalOf, args: Arguments) -> Interval:
    operands = (interval_of(args["self"]), interval_of(args["other"]))
    # An operand that is never negative bounds the result.
    highs = [operand.high for operand in operands if operand.low >= 0]
    return Interval(0, min(highs)) if highs else _bitwise(interval_of, args)


def _shifted_left(interval_of: IntervalOf, args: Arguments) -> Interval:
    bits = interval_of(args["other"])
    return (
        interval_of(args["self"]) * Interval(1, 2**bits.high) if bits <= Interval(0, _MOST_BITS) else ANYTHING
    )


def _sum(interval_of: IntervalOf, args: Arguments) -> Interval:
    return interval_of(args["self"]) * _element_count(args["self"], args.get("dim"))


def _matmul(interval_of: IntervalOf, args: Arguments) -> Interval:
    left, right = list(args.values())[:2]
    return interval_of(left) * interval_of(right) * _element_count(left, -1)


def _accumulated(interval_of: IntervalOf, args: Arguments) -> Interval:
    source = args.get("src") or args["source"]
    return interval_of(args["self"]) + interval_of(source) * interval_of(
        args.get("alpha", 1)
    ) * _element_count(source)


def _arange(interval_of: IntervalOf, args: Arguments) -> Interval:
    start = interval_of(args.get("start", 0))
    end = interval_of(args["end"])
    step = args.get("step", 1)
    if isinstance(step, int) and step > 0 and isinstance(args["end"], int | Node):
        last = math.ceil(end.high) - 1 if end.high < math.inf else end.high
        return Interval(start.low, max(start.low, last))
    return start | end


def _differences(interval_of: IntervalOf, args: Arguments) -> Interval:
    joined = _hull(
        interval_of, [args[name] for name in ("self", "prepend", "append") if args[name] is not None]
    )
    return joined + -joined if args["n"] == 1 else ANYTHING


def _fixed(low: float, high: float) -> Rule:
    return lambda *_: Interval(low, high)


def _rounded(interval_of: IntervalOf, args: Arguments) -> Interval:
    source = interval_of(args["self"])
    return ANYTHING if args.get("decimals") else source.mapped(math.floor) | source.mapped(math.ceil)


def _for_each_name(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# The tables below list operators by name, and cover all of their overloads.
# These operators return positions.
_POSITIONS = {"argmax", "argmin", "argsort", "nonzero", "nonzero_static"}
# These return elements of the first operand and, as a second result, their positions.
_VALUES_AND_POSITIONS = {
    *("max", "min", "sort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"),
    *("max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
# Each element of these operators' results is an element of the first operand.
_REARRANGING = {
    *("clone", "contiguous", "reshape", "_unsafe_view", "flatten", "unflatten", "lift_fresh_copy", "detach_"),
    *("flip", "fliplr", "flipud", "roll", "rot90", "repeat", "tile", "pixel_shuffle", "pixel_unshuffle"),
    *("embedding", "gather", "index", "_unsafe_index", "index_select", "masked_select"),
    *("take", "take_along_dim", "amax", "amin", "aminmax", "msort", "max_pool1d", "max_pool2d"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "repeat_interleave"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "positive"),
}
# Each element of these operators' results is an element of an operand named in _MERGED_OPERANDS.
_MERGING = {
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "meshgrid"),
    *("where", "masked_fill", "masked_scatter", "pad", "constant_pad_nd", "broadcast_tensors"),
    *("scatter", "index_put", "index_copy", "index_fill"),
    *("slice_scatter", "select_scatter", "diagonal_scatter"),
}
_MERGED_OPERANDS = ("self", "other", "tensors", "src", "source", "value", "values")
_RULES: dict[str, Rule] = {
    "add": lambda interval_of, args: (
        interval_of(args["self"]) + interval_of(args["other"]) * interval_of(args.get("alpha", 1))
    ),
    "sub": lambda interval_of, args: (
        interval_of(args["self"]) + -interval_of(args["other"]) * interval_of(args.get("alpha", 1))
    ),
    "rsub": lambda interval_of, args: (
        interval_of(args["other"]) + -interval_of(args["self"]) * interval_of(args.get("alpha", 1))
    ),
    "mul": lambda interval_of, args: interval_of(args["self"]) * interval_of(args["other"]),
    "neg": lambda interval_of, args: -interval_of(args["self"]),
    "abs": lambda interval_of, args: Interval(0, interval_of(args["self"]).magnitude),
    "diff": _differences,
    "relu": lambda interval_of, args: _extreme(max, interval_of(args["self"]), _ZERO),
    "maximum": lambda interval_of, args: _extreme(max, interval_of(args["self"]), interval_of(args["other"])),
    "minimum": lambda interval_of, args: _extreme(min, interval_of(args["self"]), interval_of(args["other"])),
    "div": _quotient,
    "floor_divide": lambda interval_of, args: _quotient(interval_of, args | {"rounding_mode": "floor"}),
    "remainder": _remainder,
    "fmod": lambda interval_of, args: interval_of(args["other"]) | -interval_of(args["other"]),
    "bitwise_not": lambda interval_of, args: -interval_of(args["self"]) + Interval(-1, -1),
    "arange": _arange,
    "copy": lambda interval_of, args: _rounded(interval_of, {"self": args["src"]}),
    "count_nonzero": lambda interval_of, args: _element_count(args["self"]),
    "bucketize": lambda interval_of, args: _element_count(args["boundaries"]),
    "searchsorted": lambda interval_of, args: _element_count(args["sorted_sequence"], -1),
    "scalar_tensor": lambda interval_of, args: _rounded(interval_of, {"self": args["s"]}),
    "fill": lambda interval_of, args: _rounded(interval_of, {"self": args["value"]}),
    **_for_each_name(
        "full full_like new_full",
        lambda interval_of, args: _rounded(interval_of, {"self": args["fill_value"]}),
    ),
    **_for_each_name("clamp clamp_min clamp_max clip hardtanh", _clamp),
    **_for_each_name("floor ceil round trunc", _rounded),
    **_for_each_name("pow square", _power),
    **_for_each_name("bitwise_and __and__", _bitwise_and),
    **_for_each_name("bitwise_or bitwise_xor __or__ __xor__", _bitwise),
    **_for_each_name("bitwise_left_shift __lshift__", _shifted_left),
    **_for_each_name(
        "bitwise_right_shift __rshift__ tril triu diag diag_embed",
        lambda interval_of, args: interval_of(args["self"]) | _ZERO,
    ),
    **_for_each_name("sum cumsum trace", _sum),
    **_for_each_name("mm bmm matmul dot mv", _matmul),
    **_for_each_name("scatter_add index_add", _accumulated),
    **_for_each_name("zeros zeros_like new_zeros zero empty empty_like new_empty", _fixed(0, 0)),
    **_for_each_name("ones ones_like new_ones", _fixed(1, 1)),
    **_for_each_name("eye one_hot sigmoid softmax _softmax rand rand_like", _fixed(0, 1)),
    **_for_each_name("sign sgn tanh sin cos erf", _fixed(-1, 1)),
}
