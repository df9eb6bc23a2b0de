"""Converts a float32 graph to float16, apart from the calls that could overflow or lose too much there."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ptekit.backends.vulkan.fp16.casts import cheaper_in_float32
from ptekit.backends.vulkan.ir import Call, Graph, Operand, State, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import substituted_args
from ptekit.backends.vulkan.kernels import KERNELS, Precision
from ptekit.backends.vulkan.kernels.kv_cache import READ_CACHE, UPDATE_CACHE
from ptekit.backends.vulkan.kernels.pointwise import CONVERT, UNUSED_SETTINGS
from ptekit.backends.vulkan.passes.split import can_split
from ptekit.backends.vulkan.target import Feature, Target

_FLOAT16 = torch.finfo(torch.float16)
_INHERITED = "it reads a result that does"


def use_half_precision(graph: Graph, target: Target) -> None:
    """Moves calls to float16, and inserts the casts between the two precisions.

    Sums, squares, exponentials and large constants stay float32, and so do the calls that inherit their
    magnitude. So does all state but KV caches, whose rows are rounded only once.
    """
    if Feature.FLOAT16 not in target.features:
        return
    float32_state = _float32_state(graph, target)
    dtypes = _choose_dtypes(graph, float32_state, target)
    for call in graph.calls:
        if call.name == UPDATE_CACHE and call.args["cache"] not in float32_state:
            call.args["cache"].dtype = torch.float16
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


def _float32_state(graph: Graph, target: Target) -> dict[State, str]:
    """Returns the state that stays float32, with the reasons.

    A KV cache does so if a call that accesses it does, since a cast would copy all of it on each run.
    """
    reasons: dict[State, str] = {}
    for call in graph.calls:
        if states := _accessed_state(call):
            reason = _requested_reason(call, graph.float32_reasons) or _reason_for_float32(
                call, set(), target
            )
            if reason:
                reasons |= {state: reason for state in states if state not in reasons}
    # Attention takes its keys and its values in one dtype.
    for call in graph.calls:
        if reason := _reason_from_cache(call, reasons):
            reasons |= dict.fromkeys(_accessed_state(call), reason)
    return reasons


def _accessed_state(call: Call) -> list[State]:
    return [value for value in (*call.reads(), *call.results) if isinstance(value, State)]


def _requested_reason(call: Call, requested: Mapping[int, str]) -> str | None:
    return next((requested[handle] for handle in call.debug_handles if handle in requested), None)


def _choose_dtypes(
    graph: Graph, float32_state: Mapping[State, str], target: Target
) -> dict[Call, torch.dtype]:
    """Returns the dtype that each call is to compute in, and records the reasons for float32 in the graph."""
    reasons = _calls_that_need_float32(graph, float32_state, target)
    reasons |= dict.fromkeys(
        cheaper_in_float32(graph, reasons, target), "casts would cost more than float16 saves in it"
    )
    for call, reason in reasons.items():
        if _float_operands(call):
            for handle in call.debug_handles:
                graph.float32_reasons.setdefault(handle, reason)
    return {call: torch.float32 if call in reasons else torch.float16 for call in graph.calls}


def _calls_that_need_float32(
    graph: Graph, float32_state: Mapping[State, str], target: Target
) -> dict[Call, str]:
    """Returns those calls, each with its reason."""
    reasons = {}
    # These results may be beyond float16's range, and so may those of their users.
    large = set[Operand](float32_state)
    # These have digits that their direct users need.
    precise = set[Operand]()
    # A lookup's steps inherit from these, which include the results of its earlier steps.
    large_for_lookups = set(large)
    for call in graph.calls:
        handles = {handle for handle in call.debug_handles if handle in graph.float32_reasons}
        needs_range = not graph.kept_for_digits.issuperset(handles)
        is_lookup = bool(call.debug_handles) and graph.lookups.issuperset(call.debug_handles)
        own_reason = _reason_for_float32(call, large_for_lookups if is_lookup else large, target)
        reason = _requested_reason(call, graph.float32_reasons) or _reason_from_cache(call, float32_state)
        if own_reason or needs_range:
            large_for_lookups.update(call.tensor_results)
        if needs_range or (own_reason and not is_lookup):
            large.update(call.tensor_results)
        if reason:
            precise.update(call.tensor_results)
        elif not own_reason and not precise.isdisjoint(_operands_that_set_magnitude(call)):
            reason = _INHERITED
        if reason := reason or own_reason:
            reasons[call] = reason
    return reasons


def _reason_from_cache(call: Call, float32_state: Mapping[State, str]) -> str | None:
    """Returns why a KV cache that the call works on is float32, if one is."""
    caches = _accessed_state(call) if call.name in (UPDATE_CACHE, READ_CACHE) else []
    return next(filter(None, map(float32_state.get, caches)), None)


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
    if call.written_state() and call.name != UPDATE_CACHE:
        return "rounding errors in state would add up from run to run"
    if not operands or kernel.precision_for(call.args) is Precision.FLOAT32:
        return "float16 could overflow in it, or has too few digits for it"
    if torch.float16 not in kernel.dtypes:
        return "the runtime has no float16 shader for it"
    if any(isinstance(x, Weight) and _is_beyond_float16(x) for x in operands):
        return "it has a constant beyond float16's range"
    if not float32_results.isdisjoint(_operands_that_set_magnitude(call)):
        return _INHERITED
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
