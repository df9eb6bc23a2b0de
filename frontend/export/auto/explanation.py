"""Lists each choice of a plan for the report, with what it saves and what it loses."""

from collections.abc import Container, Iterable

from torch.fx import Node

from ptekit.exir_ext.encodings.int8_costs import element_count
from ptekit.exir_ext.graph.provenance import module_path
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.partition.findings import LayerPrecision
from ptekit.exir_ext.quantization.compress import Quantizer
from ptekit.frontend.export.auto.menu import Menu
from ptekit.frontend.export.auto.tradeoffs import Candidate, bytes_moved, stored_bytes


def layer_precisions(
    quantizer: Quantizer,
    menu: Menu,
    candidate: Candidate,
    in_fp16: Container[Node],
    fp16_loss: float,
    measured_loss: float,
) -> list[LayerPrecision]:
    """Returns an entry for each weight's layers, and for the other calls in int8 and in fp16.

    The measured loss is shared out in proportion to the estimates.
    """
    scale = measured_loss / candidate.loss if candidate.loss else 0.0
    moved = {
        node: size for program in quantizer.methods.values() for node, size in bytes_moved(program).items()
    }
    int8_calls = {call.node: call for call in candidate.int8_calls}
    # A rounding is charged to the call that writes the tensor, or else to the first that reads it.
    payers = {x: call.node for call in reversed(candidate.int8_calls) for x in call.inputs}
    payers |= {call.result: call.node for call in candidate.int8_calls}

    def saved_bytes(calls: Iterable[Node]) -> int:
        return sum(
            3 * sum(map(element_count, int8_calls[call].tensors))
            if call in int8_calls
            else (call in in_fp16) * moved.get(call, 0) // 2
            for call in calls
        )

    def rounding_loss(calls: Container[Node]) -> float:
        return sum(menu.rounding_losses[tensor] for tensor, payer in payers.items() if payer in calls)

    def entry(
        name: str, weight: str | None, activations: str, calls: list[Node], saved: int, loss: float
    ) -> LayerPrecision:
        total = float(f"{scale * (loss + rounding_loss(calls)):.3g}")
        return LayerPrecision(name, weight, activations, saved, saved_bytes(calls), total)

    entries = []
    for uses, option in zip(quantizer.weights, candidate.weights, strict=True):
        calls = [use.layer.call for use in uses]
        rows = uses[0].rows
        activations = "fp16" if calls[0] in in_fp16 else dtype_name(calls[0].meta["val"].dtype)
        if any(call in int8_calls for call in calls):
            activations = "int8"
        weight = option.choice.encoding if option.packed else dtype_name(rows.dtype)
        saved = rows.nbytes - stored_bytes(option, uses, () if activations == "int8" else in_fp16)
        if activations == "fp16" and weight == "float32":
            # The backend rounds it.
            weight = "fp16"
            saved = rows.nbytes // 2
        entries.append(
            entry(module_path(calls[0]) or uses[0].name, weight, activations, calls, saved, option.loss)
        )

    layers = {use.layer.call for uses in quantizer.weights for use in uses}
    if others := [call for call in int8_calls if call not in layers]:
        entries.append(entry("adds, pools and joins", None, "int8", others, 0, 0.0))
    covered = layers | {node for call in candidate.int8_calls for node in (call.node, call.result)}
    others = [call for call in moved if call in in_fp16 and call not in covered]
    if others or fp16_loss:
        entries.append(entry("other calls, and all rounding to fp16", None, "fp16", others, 0, fp16_loss))
    return entries
