"""Converts a float32 graph to float16, apart from the calls that could overflow or lose too much there."""

from dataclasses import replace

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import substituted_args
from ptekit.backends.vulkan.kernels import KERNELS, Precision
from ptekit.backends.vulkan.kernels.pointwise import CONVERT, UNUSED_SETTINGS
from ptekit.backends.vulkan.passes.split import can_split
from ptekit.backends.vulkan.target import Feature, Target

_FLOAT16 = torch.finfo(torch.float16)


def use_half_precision(graph: Graph, target: Target) -> None:
    """Moves calls to float16, and inserts the casts between the two precisions.

    Sums, squares, exponentials, state and large constants stay float32, and so do the calls that inherit
    their magnitude.
    """
    if Feature.FLOAT16 not in target.features:
        return
    dtypes = _choose_dtypes(graph, target)
    # An input is converted as it is uploaded, unless a call needs it in float32.
    float32_calls = (call for call in graph.calls if dtypes[call] == torch.float32)
    read_in_float32 = {x for call in float32_calls for x in _float_operands(call)}
    for value in graph.inputs:
        if isinstance(value, Tensor) and value.dtype == torch.float32 and value not in read_in_float32:
            value.dtype = torch.float16

    converter = _Converter()
    for call in graph.calls:
        converter.append(call, dtypes[call])
    graph.calls = converter.calls


class _Converter:
    """Rebuilds the list of calls, and casts each value only once for as long as it is unchanged."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._casts: dict[Operand, Operand] = {}

    def append(self, call: Call, dtype: torch.dtype) -> None:
        if operands := _float_operands(call):
            casts = {x: self._cast(x, dtype, call) for x in operands if x.dtype != dtype}
            call.args = substituted_args(call, casts)
            for result in call.tensor_results:
                if result.dtype == torch.float32:
                    result.dtype = dtype
        self.calls.append(call)
        for state in call.written_state():
            self._casts.pop(state, None)

    def _cast(self, x: Operand, dtype: torch.dtype, user: Call) -> Operand:
        if x not in self._casts:
            if isinstance(x, Weight):
                self._casts[x] = x.to(dtype)
            else:
                result = Tensor(x.shape, dtype=dtype)
                args = {"x": x, **UNUSED_SETTINGS}
                self.calls.append(KERNELS[CONVERT].call(args, [result], user.debug_handles))
                self._casts[x] = result
        return self._casts[x]


def _choose_dtypes(graph: Graph, target: Target) -> dict[Call, torch.dtype]:
    """Returns the dtype that each call is to compute in, and records the reasons for float32 in the graph."""
    requested = dict(graph.float32_reasons)
    float32_results: set[Operand] = set()
    dtypes = {}
    for call in graph.calls:
        reason = next((requested[handle] for handle in call.debug_handles if handle in requested), None)
        reason = reason or _reason_for_float32(call, float32_results, target)
        if not reason:
            dtypes[call] = torch.float16
            continue
        dtypes[call] = torch.float32
        float32_results.update(call.tensor_results)
        if _float_operands(call):
            for handle in call.debug_handles:
                graph.float32_reasons.setdefault(handle, reason)
    return dtypes


def _float_operands(call: Call) -> list[Operand]:
    return [value for value in KERNELS[call.name].data(call.args) if value.dtype.is_floating_point]


def _operands_that_set_magnitude(call: Call) -> list[Operand]:
    """Returns the operands whose magnitude shows in the result."""
    kernel = KERNELS[call.name]
    if kernel.precision_for(call.args) is not Precision.RESCALES:
        return _float_operands(call)
    return [x for parameter, x in kernel.operands(call.args) if parameter.keeps_its_scale]


def _reason_for_float32(call: Call, float32_results: set[Operand], target: Target) -> str | None:
    kernel = KERNELS[call.name]
    operands = _float_operands(call)
    if call.written_state():
        return "rounding errors in state would add up from run to run"
    if not operands or kernel.precision_for(call.args) is Precision.FLOAT32:
        return "float16 could overflow in it, or has too few digits for it"
    if torch.float16 not in kernel.dtypes:
        return "the runtime has no float16 shader for it"
    if any(isinstance(x, Weight) and _is_beyond_float16(x) for x in operands):
        return "it has a constant beyond float16's range"
    if not float32_results.isdisjoint(_operands_that_set_magnitude(call)):
        return "it reads a result that does"
    if not _works_in_float16(call, target):
        return "in float16 it fits no texture, and a buffer's sums lose more"
    return None


def _is_beyond_float16(weight: Weight) -> bool:
    """Says whether the weight would overflow, like a mask's constant, or underflow, like an epsilon."""
    largest = weight.read().nan_to_num(nan=0, posinf=0, neginf=0).abs().max()
    return bool(largest > _FLOAT16.max or 0 < largest < _FLOAT16.tiny)


def _works_in_float16(call: Call, target: Target) -> bool:
    """Says whether the kernel has a float16 layout in which the call fits the target, whole or split."""
    operands = {
        x: replace(x, dtype=torch.float16) if isinstance(x, Tensor) else Weight(x.shape, torch.float16)
        for x in _float_operands(call)
    }
    results = [
        replace(x, dtype=torch.float16) if x.dtype == torch.float32 else x for x in call.tensor_results
    ]
    kernel = KERNELS[call.name]
    trial = kernel.call(substituted_args(call, operands), results)
    return bool(kernel.supported_layouts(trial.args, results, target)) and can_split(trial, target)
