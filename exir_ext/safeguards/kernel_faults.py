"""The calls that ExecuTorch's CPU kernels get wrong or refuse, with equivalent calls that they get right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.intervals.interval import Interval
from ptekit.exir_ext.torch_internals import is_contiguous

_LARGEST_UNROLLED_POWER = 63
_INDEX_DTYPE = torch.int64
_LARGEST_EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_FLOAT64 = Interval(-(2**53), 2**53)


@dataclass(frozen=True)
class KernelFault:
    """A known fault of the CPU kernels of some operators."""

    ops: Sequence[Any]
    # Says whether a call has the fault, given its fake result and its fake arguments by name.
    applies: Callable[[Any, dict[str, Any]], object]
    description: str
    # Computes the same result without the fault, given the operator, the result's dtype, and the arguments
    # by keyword. It is None if there is no way around the fault.
    replacement: Callable[..., Any] | None = None
    # The kernel is correct while all its operands lie in this interval.
    correct_within: Interval | None = None


def fault_of(node: Node) -> KernelFault | None:
    faults = _BY_OPERATOR.get(aten_op(node))
    if not faults:
        return None
    results = tensors_of(node)
    if not results:
        return None
    values: Any = map_arg(arguments(node), lambda operand: operand.meta["val"])
    return next((fault for fault in faults if fault.applies(results[0], values)), None)


def _is_integral(x: torch.Tensor) -> bool:
    """Says whether a tensor holds integers or bools."""
    return not (x.is_floating_point() or x.is_complex())


def _sum_may_exceed_float32(result: torch.Tensor, args: dict[str, Any]) -> bool:
    x = args["self"]
    is_empty = any(isinstance(size, int) and size == 0 for size in x.shape)
    if not _is_integral(result) or result.dtype == torch.bool or is_empty:
        return False
    largest_element = 1 if x.dtype == torch.bool else 2 ** (8 * x.element_size())
    count = math.prod(upper_bound(size) or _LARGEST_EXACT_IN_FLOAT32 for size in x.shape)
    return largest_element * count > _LARGEST_EXACT_IN_FLOAT32


def _sum_by_running_sums(
    _op: Any, result: torch.dtype, self: torch.Tensor, dim: Any = None, keepdim: bool = False, **_: Any
) -> torch.Tensor:
    axes = [axis % self.dim() for axis in dim or range(self.dim())] if self.dim() else []
    total = self.to(result, copy=not axes)
    for axis in axes:
        # The zero in front is the sum of an axis that turns out to be empty.
        zero = total.new_zeros([1 if index == axis else size for index, size in enumerate(total.shape)])
        total = torch.cat([zero, total], axis).cumsum(axis, dtype=result).narrow(axis, -1, 1)
    if keepdim:
        return total
    return total.reshape([size for axis, size in enumerate(total.shape) if axis not in axes])


def _remainder(_op: Any, result: torch.dtype, self: torch.Tensor, other: Any) -> torch.Tensor:
    return (self - torch.div(self, other, rounding_mode="floor") * other).to(result)


def _truncated_quotient(
    _op: Any, result: torch.dtype, self: torch.Tensor, other: Any, **_: Any
) -> torch.Tensor:
    floored = torch.div(self, other, rounding_mode="floor")
    was_rounded_away_from_zero = (floored < 0) & (floored * other != self)
    return (floored + was_rounded_away_from_zero.to(floored.dtype)).to(result)


def _fmod(op: Any, result: torch.dtype, self: torch.Tensor, other: Any) -> torch.Tensor:
    return (self - _truncated_quotient(op, result, self, other) * other).to(result)


def _power(_op: Any, result: torch.dtype, self: torch.Tensor, exponent: int) -> torch.Tensor:
    """Computes a power with a fixed exponent, by repeated squaring."""
    base = self.to(result)
    power = torch.ones_like(base)
    for bit in f"{exponent:b}":
        power = power * power * base if bit == "1" else power * power
    return power


def _power_by_bits(_op: Any, result: torch.dtype, self: Any, exponent: Any) -> torch.Tensor:
    """Computes a power by repeated squaring, for an exponent that may be a tensor."""
    some_tensor = self if isinstance(self, torch.Tensor) else exponent

    def as_tensor(operand: Any) -> torch.Tensor:
        if isinstance(operand, torch.Tensor):
            return operand.to(result)
        return some_tensor.new_full((), operand, dtype=result)

    base = as_tensor(self)
    exponents = as_tensor(exponent)
    parity = exponents - torch.div(exponents, 2, rounding_mode="floor") * 2
    # Only 0, 1 and -1 have powers above the 63rd that fit, and those depend on the exponent's parity alone.
    bits_left = torch.where((exponents < 0) | (exponents > _LARGEST_UNROLLED_POWER), parity + 2, exponents)
    power = torch.ones_like(base)
    square = base
    for _ in range(_LARGEST_UNROLLED_POWER.bit_length()):
        halved = torch.div(bits_left, 2, rounding_mode="floor")
        power = torch.where(bits_left == halved * 2, power, power * square)
        bits_left = halved
        square = square * square
    is_fraction = (exponents < 0) & (base.abs() != 1)
    return torch.where(is_fraction, torch.zeros_like(power), power)


def _with_arguments(**changes: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a replacement that calls the same operator with some arguments changed.

    Each of `changes` takes the result's dtype and the argument's old value, and returns its new value.
    """

    def call(op: Any, result: torch.dtype, **args: Any) -> Any:
        return op(**args | {name: change(result, args[name]) for name, change in changes.items()})

    return call


_THROUGH_FLOAT64 = "ExecuTorch's CPU kernel computes it in float64, which rounds integers above 2**53"

_FAULTS = (
    KernelFault(
        [aten._to_copy.default],
        lambda result, args: any(x.is_floating_point() and x.itemsize == 1 for x in (result, args["self"])),
        "ExecuTorch's CPU kernel cannot convert to or from float8",
    ),
    KernelFault(
        [aten.sum.dim_IntList, aten.sum.default],
        _sum_may_exceed_float32,
        "ExecuTorch's CPU kernel adds integers in float32, which rounds those above 2**24",
        _sum_by_running_sums,
    ),
    KernelFault(
        [aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default],
        lambda result, _: _is_integral(result),
        "ExecuTorch's CPU kernel takes integers through a float, which rounds large ones",
        lambda _op, _result, self: self.clone(),
    ),
    KernelFault(
        [aten.remainder.Tensor, aten.remainder.Scalar],
        lambda result, _: _is_integral(result),
        "ExecuTorch's CPU kernel gives a remainder of integers the sign of the dividend",
        _remainder,
        correct_within=Interval(0, _EXACT_IN_FLOAT64.high),
    ),
    KernelFault(
        [aten.fmod.Tensor, aten.fmod.Scalar],
        lambda result, _: result.dtype == torch.int64,
        _THROUGH_FLOAT64,
        _fmod,
        correct_within=_EXACT_IN_FLOAT64,
    ),
    KernelFault(
        [aten.div.Tensor_mode, aten.div.Scalar_mode],
        lambda result, args: result.dtype == torch.int64 and args["rounding_mode"] == "trunc",
        _THROUGH_FLOAT64,
        _truncated_quotient,
        correct_within=_EXACT_IN_FLOAT64,
    ),
    KernelFault(
        [aten.pow.Tensor_Scalar],
        lambda result, args: (
            _is_integral(result)
            and result.dtype != torch.bool
            and type(args["exponent"]) is int
            and 0 <= args["exponent"] <= _LARGEST_UNROLLED_POWER
        ),
        _THROUGH_FLOAT64,
        _power,
    ),
    KernelFault(
        [aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar],
        lambda result, _: _is_integral(result),
        "ExecuTorch's CPU kernel computes integer powers in floats, and gets large and negative ones wrong",
        _power_by_bits,
    ),
    KernelFault(
        [aten.cumsum.default],
        lambda result, _: result.dim() == 0,
        "ExecuTorch's CPU kernel fails on a tensor with no axes",
        lambda _op, result, self, **_: self.to(result, copy=True),
    ),
    KernelFault(
        [aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar],
        lambda result, args: args["self"].dtype != result.dtype,
        "ExecuTorch's CPU kernel fails if the number changes the dtype",
        _with_arguments(self=lambda result, x: x.to(result)),
    ),
    KernelFault(
        [aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default],
        lambda _, args: args["index"].dtype != _INDEX_DTYPE,
        "ExecuTorch's CPU kernel takes int64 indices only",
        _with_arguments(index=lambda _, index: index.to(_INDEX_DTYPE)),
    ),
    KernelFault(
        [aten._to_copy.default, aten.copy.default],
        lambda _, args: args["non_blocking"],
        "ExecuTorch's CPU kernel refuses non_blocking=True",
        _with_arguments(non_blocking=lambda *_: False),
    ),
    KernelFault(
        [aten._to_copy.default],
        lambda result, args: result.is_complex() and _is_integral(args["self"]),
        "ExecuTorch's CPU kernel makes complex numbers of floats only",
        _with_arguments(self=lambda result, x: x.to(result.to_real())),
    ),
    KernelFault(
        [aten.masked_select.default],
        lambda _, args: (
            upper_bound(math.prod(torch.broadcast_shapes(args["self"].shape, args["mask"].shape)))
            != upper_bound(args["self"].numel())
        ),
        "its result is planned for the size of its input: expand that to the mask's shape first",
    ),
    KernelFault(
        [aten._fft_r2c.default],
        lambda result, args: not (args["onesided"] and is_contiguous(result)),
        "ExecuTorch's CPU kernel gives only rfft along the last axis",
    ),
    # `cpu_calls.py` rewrites this one directly, since tracing a replacement would give its length a new
    # symbol.
    KernelFault(
        [aten.nonzero.default],
        lambda _, args: args["self"].dim() > 1,
        "ExecuTorch's CPU kernel writes rows, where the program is planned for columns",
    ),
)
_FAULTY_OPERATORS = {op for fault in _FAULTS for op in fault.ops}
_BY_OPERATOR = {op: [fault for fault in _FAULTS if op in fault.ops] for op in _FAULTY_OPERATORS}
