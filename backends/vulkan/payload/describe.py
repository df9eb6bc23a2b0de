"""Describes a payload's calls, layouts and memory, and where it breaks the runtime's contract."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.vulkan.families import target_named
from ptekit.backends.vulkan.ir import Call, Graph, State, SymInt, Tensor
from ptekit.backends.vulkan.ir.text import layout_text, value_text
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.pointwise import GELU
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4
from ptekit.backends.vulkan.ledger import signature, tried_signatures
from ptekit.backends.vulkan.needs import Assessment
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes.memory import activation_bytes, live_bytes, state_bytes
from ptekit.backends.vulkan.payload.deserialize import (
    Bytes,
    call_identifiers,
    deserialize,
    is_ours,
    weight_keys,
    weight_parts,
)
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.backends.vulkan.validate import Violation, is_described, violations
from ptekit.exir_ext.payload_facts import FLOAT16, TANH_GELU, Load, PayloadCall, PayloadFacts

_EXACT_GELU = "exact on ExecuTorch 1.6.0, and the tanh form on an older runtime"
# The error that an approximation can cause, relative to the largest output.
_APPROXIMATION_ERROR = 2e-2
# The int4 kernel's fp16 sums have that error over this many terms. It grows as their square root.
_INT4_TERMS = 4096


def describe(payload: Bytes, named_data: Mapping[str, Bytes], specs: Sequence[CompileSpec]) -> PayloadFacts:
    graph = deserialize(payload, None)
    options = VulkanOptions.from_compile_specs(spec for spec in specs if spec.key == "exact_gelu")
    calls = [call for call in graph.calls if call.name != PREPACK]
    tensors = [result for call in calls for result in call.tensor_results]
    undescribed = Counter(call.name for call in calls if not is_described(call))

    ours = is_ours(payload)
    found = list(violations(graph, options.target, skip_undescribed=not ours))
    unchecked = _unchecked_calls(graph, found)
    checked = [call for call in graph.calls if call not in unchecked]
    approximations = {}
    if any(tensor.dtype == torch.float16 for tensor in tensors):
        approximations[FLOAT16] = _APPROXIMATION_ERROR
    int4_inputs = [call.args["x"] for call in checked if call.name == LINEAR_INT4]
    if terms := max((x.bounds[-1] for x in int4_inputs if x.dtype == torch.float16), default=0):
        approximations["float16 sums of int4 products"] = _APPROXIMATION_ERROR * (terms / _INT4_TERMS) ** 0.5
    gelu_forms = {call.args.get("form") for call in calls if call.name == GELU}
    # A file cannot know its runtime. And in a file of an earlier release, "tanh" may stand for either form.
    if gelu_forms and not options.exact_gelu:
        approximations[TANH_GELU] = _APPROXIMATION_ERROR
    details: dict[str, Any] = {
        "operators": dict(Counter(call.name for call in calls).most_common()),
        "layouts": dict(Counter(map(layout_text, tensors)).most_common()),
    }
    if "none" in gelu_forms:
        details["GELU"] = _EXACT_GELU
    if undescribed:
        details["arguments not checked"] = dict(undescribed)
    return PayloadFacts(
        summary="1 GPU call" if len(calls) == 1 else f"{len(calls)} GPU calls",
        details=details,
        calls=_calls(graph, call_identifiers(payload), unchecked),
        working_bytes=activation_bytes(graph),
        state_bytes=state_bytes(graph),
        data_keys=weight_keys(payload),
        problems=[violation.text for violation in found if violation.is_certain or ours],
        cautions=[violation.text for violation in found if not (violation.is_certain or ours)]
        + _ledger_cautions(checked),
        approximations=approximations,
        needs=Assessment(graph, unchecked).summary(),
        weights=weight_parts(payload),
        has_state=any(isinstance(x, State) for call in graph.calls for x in (*call.reads(), *call.writes())),
    )


def misfits(payload: Bytes, name: str) -> list[str]:
    """Returns a sentence for each limit of the named target that the payload exceeds."""
    target = target_named(name)
    graph = deserialize(payload, None)
    unchecked = _unchecked_calls(graph, violations(graph, target, skip_undescribed=True))
    return Assessment(graph, unchecked).misfits(target)


def _unchecked_calls(graph: Graph, found: Iterable[Violation]) -> set[Call]:
    """Returns the calls to which their kernel's record does not apply: the invalid and the undescribed."""
    return {violation.call for violation in found if violation.call} | set(
        filterfalse(is_described, graph.calls)
    )


def _ledger_cautions(calls: Iterable[Call]) -> list[str]:
    """Returns a caution for each kind of call that the ledger lacks."""
    lacking = dict.fromkeys(text for text in map(signature, calls) if text not in tried_signatures())
    return [f"ptekit's tests have not run such a call on the real runtime: {text}" for text in lacking]


def _calls(graph: Graph, identifiers: list[int], unchecked: set[Call]) -> list[PayloadCall]:
    uploaded = {
        x
        for call in graph.calls
        if call.name == PREPACK
        for x in call.tensor_results
        if not isinstance(x, State)
    }
    calls: list[PayloadCall] = []
    producers: dict[Any, int] = {}
    for call, live, identifier in zip(graph.calls, live_bytes(graph), identifiers, strict=False):
        if call.name != PREPACK:
            reads = sorted({producers[read] for read in call.reads() if read in producers})
            producers |= dict.fromkeys(call.writes(), len(calls))
            result = ", ".join(map(value_text, call.writes()[:1]))
            load = _load(call, uploaded, is_checked=call not in unchecked)
            calls.append(PayloadCall(call.name, result, reads, live, identifier, load))
    return calls


def _load(call: Call, uploaded: set[Tensor], is_checked: bool) -> Load:
    """Returns the work that a call does. For an unchecked call, only the bytes are known."""
    activations, weights = bytes_moved(call, uploaded)
    kernel = KERNELS.get(call.name)
    is_copy = kernel.is_copy if kernel else call.name.partition(".")[2].partition(".")[0].endswith("_copy")
    if not (kernel and is_checked and call.writes()) or isinstance(call.writes()[0], SymInt):
        return Load(activations, weight_bytes=weights, is_copy=is_copy)
    operations = 0 if is_copy else kernel.operations(call.args, call.tensor_results)
    return Load(
        moved_bytes=activations,
        # Scratch memory is written, and then read.
        scratch_bytes=2 * kernel.scratch(**call.args),
        weight_bytes=weights,
        operations=operations,
        is_copy=is_copy,
    )
