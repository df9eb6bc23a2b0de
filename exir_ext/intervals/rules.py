"""The interval of each operator's result, from those of its operands."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, family, first_input
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.intervals.interval import ANYTHING, Interval, is_integer

# It gives the interval of a node or of a number.
Known = Callable[[Any], Interval]
Arguments = dict[str, Any]
Rule = Callable[[Known, Arguments], Interval]

_ZERO = Interval(0, 0)


def interval_of_result(call: Node, number: int, known: Known) -> Interval:
    """Gives the interval of one of a call's results. An operator with no rule here may give anything."""
    op = aten_op(call)
    if not hasattr(op, "overloadpacket"):
        return ANYTHING
    name = op.overloadpacket.__name__
    args = arguments(call)
    if is_cast(call):
        source = known(args["self"])
        return source.mapped(math.trunc) if is_integer(call.meta["val"]) else source
    if (count := positions_among(call, number)) is not None:
        return Interval(0, _count(count) - 1)
    if name in _RULES:
        return _RULES[name](known, args)
    if rearranges(call) or name in _VALUES_AND_POSITIONS:
        return _hull(
            known,
            [first_input(call), *([args["other"]] if name in ("max", "min") and "other" in args else [])],
        )
    if name in _MERGING and not (args.get("accumulate") or args.get("reduce")):
        return _hull(known, [args[operand] or 0 for operand in _MERGED if operand in args])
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


def positions_among(call: Node, number: int) -> list[Any] | None:
    """If a result holds positions, as that of argmax does, gives the sizes of the axes that they count."""
    name = family(call)
    if name not in _POSITIONS and not (number == 1 and name in _VALUES_AND_POSITIONS):
        return None
    shape = first_input(call).meta["val"].shape
    axis = arguments(call).get("dim")
    return list(shape) if axis is None or not shape else [shape[axis]]


def _hull(known: Known, operands: list[Any]) -> Interval:
    intervals = list(map(known, tree_leaves(operands)))
    return Interval.around(end for each in intervals for end in (each.low, each.high))


def _count(sizes: Iterable[Any]) -> float:
    return math.prod(math.inf if (bound := upper_bound(size)) is None else bound for size in sizes)


def _elements(node: Node, axes: Any = None) -> Interval:
    """Gives how many elements lie along these axes, or along all."""
    shape = tensors_of(node)[0].shape
    axes = [axes] if isinstance(axes, int) else axes
    return Interval(0, _count([shape[axis] for axis in axes] if axes and shape else shape))


def _are_integers(*operands: Any) -> bool:
    values = (operand.meta["val"] if isinstance(operand, Node) else operand for operand in operands)
    return all(isinstance(value, int | torch.SymInt) or is_integer(value) for value in values)


def _quotient(known: Known, args: Arguments) -> Interval:
    dividend, divisor = known(args["self"]), known(args["other"])
    is_rounded = args.get("rounding_mode") is not None
    if divisor.low > 0 or divisor.high < 0:
        if math.isinf(dividend.magnitude):
            return ANYTHING
        exact = Interval.around(
            one / other for one in (dividend.low, dividend.high) for other in (divisor.low, divisor.high)
        )
        return Interval(math.floor(exact.low), math.ceil(exact.high)) if is_rounded else exact
    return dividend | -dividend if is_rounded and _are_integers(args["self"], args["other"]) else ANYTHING


def _remainder(known: Known, args: Arguments) -> Interval:
    """It has the divisor's sign, and is nearer to 0."""
    divisor = known(args["other"])
    step = 1 if _are_integers(args["self"], args["other"]) else 0
    return Interval(min(divisor.low + step, 0), max(divisor.high - step, 0))


def _extreme(pick: Callable[[float, float], float], one: Interval, other: Interval) -> Interval:
    return Interval(pick(one.low, other.low), pick(one.high, other.high))


def _clamp(known: Known, args: Arguments) -> Interval:
    found = known(args["self"])
    for names, pick in ((("min", "min_val"), max), (("max", "max_val"), min)):
        for limit in (args[name] for name in names if args.get(name) is not None):
            found = _extreme(pick, found, known(limit))
    return found


def _power(known: Known, args: Arguments) -> Interval:
    base, exponent = known(args["self"]), known(args.get("exponent", 2))
    if not exponent <= Interval(0, 64):
        return ANYTHING
    bits = exponent.high * math.log2(max(base.magnitude, 1))
    largest = max(base.magnitude, 1) ** exponent.high if bits <= 64 else math.inf
    return Interval(0 if base.low >= 0 else -largest, largest)


def _bits(known: Known, args: Arguments) -> Interval:
    both = known(args["self"]) | known(args["other"])
    if math.isinf(both.magnitude):
        return ANYTHING
    reach = 2 ** int(both.magnitude).bit_length()
    return Interval(0 if both.low >= 0 else -reach, reach - 1)


def _mask(known: Known, args: Arguments) -> Interval:
    highs = [each.high for each in (known(args["self"]), known(args["other"])) if each.low >= 0]
    return Interval(0, min(highs)) if highs else _bits(known, args)


def _shifted_left(known: Known, args: Arguments) -> Interval:
    bits = known(args["other"])
    return known(args["self"]) * Interval(1, 2**bits.high) if bits <= Interval(0, 64) else ANYTHING


def _sum(known: Known, args: Arguments) -> Interval:
    return known(args["self"]) * _elements(args["self"], args.get("dim"))


def _product_of_matrices(known: Known, args: Arguments) -> Interval:
    left, right = list(args.values())[:2]
    return known(left) * known(right) * _elements(left, -1)


def _accumulated(known: Known, args: Arguments) -> Interval:
    source = args.get("src") or args["source"]
    return known(args["self"]) + known(source) * known(args.get("alpha", 1)) * _elements(source)


def _range(known: Known, args: Arguments) -> Interval:
    start, end, step = known(args.get("start", 0)), known(args["end"]), args.get("step", 1)
    if isinstance(step, int) and step > 0 and isinstance(args["end"], int | Node):
        return Interval(
            start.low, max(start.low, math.ceil(end.high) - 1 if end.high < math.inf else end.high)
        )
    return start | end


def _differences(known: Known, args: Arguments) -> Interval:
    joined = _hull(known, [args[name] for name in ("self", "prepend", "append") if args[name] is not None])
    return joined + -joined if args["n"] == 1 else ANYTHING


def _repeated(known: Known, args: Arguments) -> Interval:
    """With no tensor to repeat, it repeats positions."""
    return known(args["self"]) if "self" in args else _elements(args["repeats"])


def _fixed(low: float, high: float) -> Rule:
    return lambda *_: Interval(low, high)


def _rounded(known: Known, args: Arguments) -> Interval:
    source = known(args["self"])
    return ANYTHING if args.get("decimals") else source.mapped(math.floor) | source.mapped(math.ceil)


def _named(names: str, rule: Rule) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


# The operators here go by their names, for all of their overloads.
_POSITIONS = {"argmax", "argmin", "argsort", "nonzero", "nonzero_static"}
_VALUES_AND_POSITIONS = {
    *("max", "min", "sort", "topk", "kthvalue", "median", "mode", "cummax", "cummin"),
    *("max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
# Each element of the result is one of the first operand.
_REARRANGING = {
    *("clone", "contiguous", "reshape", "_unsafe_view", "flatten", "unflatten", "lift_fresh_copy", "detach_"),
    *("flip", "fliplr", "flipud", "roll", "rot90", "repeat", "tile", "pixel_shuffle", "pixel_unshuffle"),
    *(
        "embedding",
        "gather",
        "index",
        "_unsafe_index",
        "index_select",
        "masked_select",
        "take",
        "take_along_dim",
    ),
    *(
        "amax",
        "amin",
        "aminmax",
        "msort",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "max_pool1d",
        "max_pool2d",
    ),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "positive"),
}
# Each element of the result is one of those of the operands in _MERGED.
_MERGING = {
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "meshgrid"),
    *("where", "masked_fill", "masked_scatter", "pad", "constant_pad_nd", "broadcast_tensors"),
    *(
        "scatter",
        "index_put",
        "index_copy",
        "index_fill",
        "slice_scatter",
        "select_scatter",
        "diagonal_scatter",
    ),
}
_MERGED = ("self", "other", "tensors", "src", "source", "value", "values")
_RULES: dict[str, Rule] = {
    "add": lambda known, args: known(args["self"]) + known(args["other"]) * known(args.get("alpha", 1)),
    "sub": lambda known, args: known(args["self"]) + -known(args["other"]) * known(args.get("alpha", 1)),
    "rsub": lambda known, args: known(args["other"]) + -known(args["self"]) * known(args.get("alpha", 1)),
    "mul": lambda known, args: known(args["self"]) * known(args["other"]),
    "neg": lambda known, args: -known(args["self"]),
    "abs": lambda known, args: Interval(0, known(args["self"]).magnitude),
    "diff": _differences,
    "relu": lambda known, args: _extreme(max, known(args["self"]), _ZERO),
    "maximum": lambda known, args: _extreme(max, known(args["self"]), known(args["other"])),
    "minimum": lambda known, args: _extreme(min, known(args["self"]), known(args["other"])),
    "div": _quotient,
    "floor_divide": lambda known, args: _quotient(known, args | {"rounding_mode": "floor"}),
    "remainder": _remainder,
    "fmod": lambda known, args: known(args["other"]) | -known(args["other"]),
    "bitwise_not": lambda known, args: -known(args["self"]) + Interval(-1, -1),
    "arange": _range,
    "copy": lambda known, args: _rounded(known, {"self": args["src"]}),
    "repeat_interleave": _repeated,
    "count_nonzero": lambda known, args: _elements(args["self"]),
    "bucketize": lambda known, args: _elements(args["boundaries"]),
    "searchsorted": lambda known, args: _elements(args["sorted_sequence"], -1),
    "scalar_tensor": lambda known, args: _rounded(known, {"self": args["s"]}),
    "fill": lambda known, args: _rounded(known, {"self": args["value"]}),
    **_named("full full_like new_full", lambda known, args: _rounded(known, {"self": args["fill_value"]})),
    **_named("clamp clamp_min clamp_max clip hardtanh", _clamp),
    **_named("floor ceil round trunc", _rounded),
    **_named("pow square", _power),
    **_named("bitwise_and __and__", _mask),
    **_named("bitwise_or bitwise_xor __or__ __xor__", _bits),
    **_named("bitwise_left_shift __lshift__", _shifted_left),
    **_named(
        "bitwise_right_shift __rshift__ tril triu diag diag_embed",
        lambda known, args: known(args["self"]) | _ZERO,
    ),
    **_named("sum cumsum trace", _sum),
    **_named("mm bmm matmul dot mv", _product_of_matrices),
    **_named("scatter_add index_add", _accumulated),
    **_named("zeros zeros_like new_zeros zero empty empty_like new_empty", _fixed(0, 0)),
    **_named("ones ones_like new_ones", _fixed(1, 1)),
    **_named("eye one_hot sigmoid softmax _softmax rand rand_like", _fixed(0, 1)),
    **_named("sign sgn tanh sin cos erf", _fixed(-1, 1)),
}
