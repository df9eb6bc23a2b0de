"""Flattens a call's arguments, and checks what the runtime would not: dtypes, sizes and traced constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.records.contents import Method, Value
from ptekit.frontend.records.signature import NO_SYMBOL, DynamicAxis, Signature
from ptekit.frontend.sources.inputs.arrays import NUMERIC_KINDS, tensor_of


def flatten_arguments(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the leaves of the arguments, in the order of the method's inputs."""
    parameters = signature.parameters
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    if len(args) + len(kwargs) != len(parameters) or given.keys() != parameters.keys():
        described = ["a value"] * len(args) + [f"{name}=" for name in kwargs]
        raise UsageError(
            f"the program takes ({', '.join(parameters)}), and was given {', '.join(described) or 'nothing'}"
        )
    return [leaf for name, structure in parameters.items() for leaf in structure.leaves(given[name], name)]


def checked_inputs(signature: Signature, leaves: Sequence[Any], method: Method) -> list[Any]:
    """Returns the leaves as the runtime takes them, with each tensor a contiguous copy."""
    sizes = _SizeChecker(signature)
    constants = signature.constants or {}
    inputs = []
    named_leaves = zip(signature.input_names, leaves, method.inputs, strict=True)
    for position, (name, leaf, declared) in enumerate(named_leaves):
        if declared.shape is not None:
            leaf = _as_tensor(leaf, name, declared)
            sizes.check(position, name, leaf.shape, declared)
        elif position in constants and not _is_same(leaf, constants[position]):
            raise UsageError(f"input {name} is fixed at {constants[position]!r}, as it was traced")
        inputs.append(leaf)
    return inputs


class _SizeChecker:
    """Checks the shapes of one call's inputs, each alone and against those before it."""

    def __init__(self, signature: Signature) -> None:
        self._ranges = signature.ranges
        self._axes = {(dynamic.input, dynamic.axis): dynamic for dynamic in signature.dynamic_axes}
        # The value of each symbol so far, with a description of the axis that set it.
        self._symbols: dict[int, tuple[int, str]] = {}

    def check(self, position: int, name: str, shape: Sequence[int], declared: Value) -> None:
        any_axis_may_vary = declared.is_dynamic and self._ranges is None
        for axis, (size, bound) in enumerate(zip(shape, declared.shape or (), strict=True)):
            dynamic = self._axes.get((position, axis))
            may_vary = dynamic is not None or any_axis_may_vary
            least = 1 if may_vary else bound
            if not least <= size <= bound:
                wanted = f"from 1 to {bound}" if may_vary else str(bound)
                raise UsageError(
                    f"input {name} has the shape {list(shape)}, and axis {axis} must be {wanted}"
                )
            if dynamic is not None and dynamic.symbol != NO_SYMBOL:
                self._check_symbol(f"axis {axis} of input {name}", size, dynamic)

    def _check_symbol(self, where: str, size: int, axis: DynamicAxis) -> None:
        def size_at(value: int) -> int:
            return axis.scale * value + axis.offset

        value, remainder = divmod(size - axis.offset, axis.scale)
        low, high = (self._ranges or [])[axis.symbol]
        # Tracing gives 2 as the least of a range that starts lower. An export is checked at 1 too.
        least = 1 if low <= 2 else low
        if remainder or not least <= value <= high:
            steps = f", in steps of {axis.scale}" if axis.scale > 1 else ""
            raise UsageError(f"{where} is {size}, and must be from {size_at(low)} to {size_at(high)}{steps}")
        earlier, set_by = self._symbols.setdefault(axis.symbol, (value, where))
        if earlier != value:
            raise UsageError(f"{where} is {size}, and must be {size_at(earlier)} to match {set_by}")


def _is_same(given: Any, traced: Any) -> bool:
    return isinstance(given, int | float | str | None) and given == traced


def _as_tensor(leaf: Any, name: str, declared: Value) -> torch.Tensor:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in NUMERIC_KINDS:
        leaf = tensor_of(leaf)
    if not isinstance(leaf, torch.Tensor):
        raise UsageError(
            f"input {name} must be a tensor of {declared.type}{declared.shape}, "
            f"and not a {type(leaf).__name__}"
        )
    if dtype_name(leaf.dtype) != declared.type or leaf.dim() != len(declared.shape or ()):
        given = f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
        raise UsageError(f"input {name} is {given}, and must be {declared.type_and_shape}")
    return leaf.detach().cpu().clone(memory_format=torch.contiguous_format)
