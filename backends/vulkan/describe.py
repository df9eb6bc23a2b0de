"""A payload's calls, layouts and memory, and where it breaks the runtime's contract."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.vulkan.deserialize import Bytes, ForeignTensor, deserialize, is_ours, weight_keys
from ptekit.backends.vulkan.graph import Constant, Graph, SymInt, Tensor
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.memory import activation_bytes, live_bytes
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.validate import breaches, is_described
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.payload_facts import PayloadCall, PayloadFacts


def describe(payload: Bytes, named_data: Mapping[str, Bytes], specs: Sequence[CompileSpec]) -> PayloadFacts:
    graph = deserialize(payload, None)
    options = VulkanOptions.from_compile_specs(
        spec for spec in specs if spec.key in ("texture_limits", "exact_gelu")
    )
    calls = [call for call in graph.calls if call.name != PREPACK]
    tensors = [result for call in calls for result in call.results if isinstance(result, Tensor)]
    unchecked = Counter(call.name for call in calls if not is_described(call))

    ours = is_ours(payload)
    found = list(breaches(graph, options.texture_limits, skip_undescribed=not ours))
    approximations = {}
    if any(tensor.dtype == torch.float16 for tensor in tensors):
        approximations["float16"] = 2e-2
    if not options.exact_gelu and any(call.name == "aten.gelu.default" for call in calls):
        approximations["the tanh form of GELU"] = 2e-2
    return PayloadFacts(
        summary=f"{len(calls)} GPU call{'s' * (len(calls) != 1)}",
        details={
            "operators": dict(Counter(call.name for call in calls).most_common()),
            "layouts": dict(Counter(map(_layout, tensors)).most_common()),
            **({"arguments not checked": dict(unchecked)} if unchecked else {}),
        },
        calls=_calls(graph),
        working_bytes=activation_bytes(graph),
        data_keys=weight_keys(payload),
        problems=[breach.text for breach in found if breach.is_certain or ours],
        cautions=[breach.text for breach in found if not (breach.is_certain or ours)],
        approximations=approximations,
    )


class GraphText:
    """Prints as a line a call."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __str__(self) -> str:
        names: dict[Any, str] = {}

        def name(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(name, value))}]"
            if isinstance(value, Tensor | SymInt):
                return names.setdefault(value, f"%{len(names)}")
            return _value_text(value) if isinstance(value, Constant) else repr(value)

        def declared(values: Sequence[Any]) -> str:
            return ", ".join(f"{name(value)}: {_value_text(value)}" for value in values)

        graph = self._graph
        lines = [f"given {declared(graph.inputs)}"]
        lines += [f"{declared(call.results)} = {call.name}({name(call.args)[1:-1]})" for call in graph.calls]
        return "\n".join([*lines, f"return {name(graph.outputs)}"])


def _calls(graph: Graph) -> list[PayloadCall]:
    calls: list[PayloadCall] = []
    makers: dict[Any, int] = {}
    for call, live in zip(graph.calls, live_bytes(graph), strict=False):
        if call.name != PREPACK:
            reads = sorted({makers[read] for read in call.reads() if read in makers})
            makers |= dict.fromkeys(call.results, len(calls))
            calls.append(PayloadCall(call.name, ", ".join(map(_value_text, call.results[:1])), reads, live))
    return calls


def _value_text(value: Tensor | Constant | SymInt) -> str:
    if isinstance(value, SymInt):
        return "size"
    text = type_text(value.dtype, value.bounds)
    if isinstance(value, Constant):
        return f"constant {text}"
    return f"{text} {_layout(value)}".rstrip() + (
        "" if value.memory is None else f" in allocation {value.memory}"
    )


def _layout(tensor: Tensor) -> str:
    return (
        tensor.storage if isinstance(tensor, ForeignTensor) else tensor.layout.value if tensor.layout else ""
    )
