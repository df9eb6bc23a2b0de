"""A payload's calls, layouts and memory, and where it breaks the runtime's contract."""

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
from ptekit.backends.vulkan.passes.memory import activation_bytes, live_bytes
from ptekit.backends.vulkan.payload.deserialize import (
    Bytes,
    call_identifiers,
    deserialize,
    is_ours,
    weight_keys,
    weight_parts,
)
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.backends.vulkan.validate import Breach, breaches, is_described
from ptekit.exir_ext.payload_facts import FLOAT16, TANH_GELU, Load, PayloadCall, PayloadFacts

_EXACT_GELU = "exact on ExecuTorch 1.6.0, and the tanh form on an older runtime"


def describe(payload: Bytes, named_data: Mapping[str, Bytes], specs: Sequence[CompileSpec]) -> PayloadFacts:
    graph = deserialize(payload, None)
    options = VulkanOptions.from_compile_specs(spec for spec in specs if spec.key == "exact_gelu")
    calls = [call for call in graph.calls if call.name != PREPACK]
    tensors = [result for call in calls for result in call.tensor_results]
    unchecked = Counter(call.name for call in calls if not is_described(call))

    ours = is_ours(payload)
    found = list(breaches(graph, options.target, skip_undescribed=not ours))
    unsound = _unsound(graph, found)
    sound = [call for call in graph.calls if call not in unsound]
    approximations = {}
    if any(tensor.dtype == torch.float16 for tensor in tensors):
        approximations[FLOAT16] = 2e-2
    halves = (
        call.args["x"] for call in sound if call.name == LINEAR_INT4 and call.args["x"].dtype == torch.float16
    )
    if terms := max((x.bounds[-1] for x in halves), default=0):
        approximations["float16 sums of int4 products"] = 2e-2 * (terms / 4096) ** 0.5
    gelu_forms = {call.args.get("form") for call in calls if call.name == GELU}
    # A file cannot know its runtime. And in a file of an earlier release, "tanh" may stand for either form.
    if gelu_forms and not options.exact_gelu:
        approximations[TANH_GELU] = 2e-2
    return PayloadFacts(
        summary=f"{len(calls)} GPU call{'s' * (len(calls) != 1)}",
        details={
            "operators": dict(Counter(call.name for call in calls).most_common()),
            "layouts": dict(Counter(map(layout_text, tensors)).most_common()),
            **({"GELU": _EXACT_GELU} if "none" in gelu_forms else {}),
            **({"arguments not checked": dict(unchecked)} if unchecked else {}),
        },
        calls=_calls(graph, call_identifiers(payload), unsound),
        working_bytes=activation_bytes(graph),
        data_keys=weight_keys(payload),
        problems=[breach.text for breach in found if breach.is_certain or ours],
        cautions=[breach.text for breach in found if not (breach.is_certain or ours)] + _untried(sound),
        approximations=approximations,
        needs=Assessment(graph, unsound).summary(),
        weights=weight_parts(payload),
        has_state=any(isinstance(x, State) for call in graph.calls for x in (*call.reads(), *call.writes())),
    )


def misfits(payload: Bytes, name: str) -> list[str]:
    target, graph = target_named(name), deserialize(payload, None)
    return Assessment(graph, _unsound(graph, breaches(graph, target, skip_undescribed=True))).misfits(target)


def _unsound(graph: Graph, found: Iterable[Breach]) -> set[Call]:
    return {breach.call for breach in found if breach.call} | set(filterfalse(is_described, graph.calls))


def _untried(calls: Iterable[Call]) -> list[str]:
    lacking = dict.fromkeys(text for text in map(signature, calls) if text not in tried_signatures())
    return [f"ptekit's tests have not run such a call on the real runtime: {text}" for text in lacking]


def _calls(graph: Graph, identifiers: list[int], unsound: set[Call]) -> list[PayloadCall]:
    uploaded = {
        x
        for call in graph.calls
        if call.name == PREPACK
        for x in call.tensor_results
        if not isinstance(x, State)
    }
    calls: list[PayloadCall] = []
    makers: dict[Any, int] = {}
    for call, live, identifier in zip(graph.calls, live_bytes(graph), identifiers, strict=False):
        if call.name != PREPACK:
            reads = sorted({makers[read] for read in call.reads() if read in makers})
            makers |= dict.fromkeys(call.writes(), len(calls))
            result, load = (
                ", ".join(map(value_text, call.writes()[:1])),
                _load(call, uploaded, call not in unsound),
            )
            calls.append(PayloadCall(call.name, result, reads, live, identifier, load))
    return calls


def _load(call: Call, uploaded: set[Tensor], is_sound: bool) -> Load:
    """Of a call that ptekit would not make, only the bytes are known."""
    activations, weights = bytes_moved(call, uploaded)
    kernel = KERNELS.get(call.name)
    is_copy = kernel.is_copy if kernel else call.name.partition(".")[2].partition(".")[0].endswith("_copy")
    if not (kernel and is_sound and call.writes()) or isinstance(call.writes()[0], SymInt):
        return Load(activations, weight_bytes=weights, is_copy=is_copy)
    operations = 0 if is_copy else kernel.operations(call.args, call.tensor_results)
    return Load(activations, 2 * kernel.scratch(**call.args), weights, operations, is_copy)
