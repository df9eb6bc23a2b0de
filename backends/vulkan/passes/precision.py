"""Moves a float32 graph to float16, apart from the stretches that would overflow there."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import substituted
from ptekit.backends.vulkan.kernels import KERNELS, Precision
from ptekit.backends.vulkan.kernels.pointwise import CONVERT, UNUSED_SETTINGS
from ptekit.backends.vulkan.passes.split import can_split
from ptekit.backends.vulkan.target import Feature, Target

_HALF = torch.finfo(torch.float16)


def use_half_precision(graph: Graph, target: Target) -> None:
    """Sums, squares, exponentials, state and large constants stay float32, with what follows from them."""
    if Feature.FLOAT16 not in target.features:
        return
    dtypes = _choose_dtypes(graph, target)
    # An input is converted as it is uploaded, unless something needs it whole.
    needed_whole = {x for call in graph.calls if dtypes[call] == torch.float32 for x in _floats(call)}
    for value in graph.inputs:
        if isinstance(value, Tensor) and value.dtype == torch.float32 and value not in needed_whole:
            value.dtype = torch.float16

    converter = _Converter()
    for call in graph.calls:
        converter.append(call, dtypes[call])
    graph.calls = converter.calls


class _Converter:
    """Rebuilds the list of calls, converting each value once for as long as it is unchanged."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._copies: dict[Operand, Operand] = {}

    def append(self, call: Call, dtype: torch.dtype) -> None:
        if data := _floats(call):
            call.args = _replaced(
                call, {x: self._other_form(x, dtype, call) for x in data if x.dtype != dtype}
            )
            for result in call.tensor_results:
                if result.dtype == torch.float32:
                    result.dtype = dtype
        self.calls.append(call)
        for state in call.written_state():
            self._copies.pop(state, None)

    def _other_form(self, x: Operand, dtype: torch.dtype, reader: Call) -> Operand:
        if x not in self._copies:
            if isinstance(x, Weight):
                self._copies[x] = x.to(dtype)
            else:
                self._copies[x] = copy = Tensor(x.shape, dtype=dtype)
                self.calls.append(
                    KERNELS[CONVERT].call({"x": x, **UNUSED_SETTINGS}, [copy], reader.debug_handles)
                )
        return self._copies[x]


def _choose_dtypes(graph: Graph, target: Target) -> dict[Call, torch.dtype]:
    asked, wide, dtypes = dict(graph.kept_wide), set[Operand](), {}
    for call in graph.calls:
        reason = next((asked[handle] for handle in call.debug_handles if handle in asked), None)
        if reason := reason or _reason_for_float32(call, wide, target):
            wide.update(call.tensor_results)
            graph.kept_wide |= {
                handle: reason
                for handle in call.debug_handles
                if _floats(call) and handle not in graph.kept_wide
            }
        dtypes[call] = torch.float32 if reason else torch.float16
    return dtypes


def _floats(call: Call) -> list[Operand]:
    return [value for value in KERNELS[call.name].data(call.args) if value.dtype.is_floating_point]


def _scale_givers(call: Call) -> list[Operand]:
    """The arguments whose magnitude shows in the result."""
    kernel = KERNELS[call.name]
    if kernel.precision_for(call.args) is not Precision.RESCALES:
        return _floats(call)
    return [x for parameter, x in kernel.operands(call.args) if parameter.keeps_its_scale]


def _reason_for_float32(call: Call, wide: set[Operand], target: Target) -> str | None:
    kernel, data = KERNELS[call.name], _floats(call)
    if call.written_state():
        return "rounding errors in state would add up from run to run"
    if not data or kernel.precision_for(call.args) is Precision.FLOAT32:
        return "float16 could overflow in it, or has too few digits for it"
    if torch.float16 not in kernel.dtypes:
        return "the runtime has no float16 shader for it"
    magnitudes = (x.read().nan_to_num(0, 0, 0).abs().max() for x in data if isinstance(x, Weight))
    # A mask's constant would become infinite, and an epsilon zero.
    if any(largest > _HALF.max or 0 < largest < _HALF.tiny for largest in magnitudes):
        return "it has a constant beyond float16's range"
    if not wide.isdisjoint(_scale_givers(call)):
        return "it reads a result that does"
    return (
        None
        if _works_in_half(call, target)
        else "in float16 it fits no texture, and a buffer's sums lose more"
    )


def _works_in_half(call: Call, target: Target) -> bool:
    """The kernel has a layout for it, in which it fits the target or can be split to fit."""
    halves = {
        x: replace(x, dtype=torch.float16) if isinstance(x, Tensor) else Weight(x.shape, torch.float16)
        for x in _floats(call)
    }
    results = [
        replace(x, dtype=torch.float16) if x.dtype == torch.float32 else x for x in call.tensor_results
    ]
    half = KERNELS[call.name].call(_replaced(call, halves), results)
    return bool(KERNELS[call.name].takes(half.args, results, target)) and can_split(half, target)


def _replaced(call: Call, substitutes: dict[Any, Any]) -> dict[str, Any]:
    return {name: substituted(arg, substitutes) for name, arg in call.args.items()}
