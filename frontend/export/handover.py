"""Hands a wrapped backend the quantized calls that earlier stages leave, while they are still whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.on_cpu import decode_weights, is_quantized
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.graph.editor import PINNED
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.frontend.export.stages import Stage


def may_end_up_with(stage: ConfiguredBackend, program: ExportedProgram) -> set[Node]:
    """Returns the calls that a stage accepts, and those whose decompositions it may yet accept."""
    return {
        node
        for node, verdict in stage.verdicts(program).items()
        if verdict.accepted or (stage.may_take(node) and aten_op(node) is not aten.linear.default)
    }


def hand_over_quantized_calls(
    program: ExportedProgram, wrapped: ConfiguredBackend, taken: set[Node], report: Report
) -> None:
    """Lets a wrapped backend claim a quantized program's calls, apart from those that earlier stages take."""
    with _pinning_only(program, taken):
        pin_listed(program.graph, wrapped.options)
        apply_transforms(program, wrapped.backend.transforms)
    report.add_small_weights(program)
    decode_weights(program, lambda node: node not in taken)


def hand_over_in_standard_flow(program: ExportedProgram, stages: Sequence[Stage], report: Report) -> None:
    """Hands quantized calls to a wrapped backend, before the other partitioners' hooks lower them."""
    earlier: list[ConfiguredBackend] = []
    for stage in stages:
        if not isinstance(stage, ConfiguredBackend):
            # A foreign partitioner may want PT2E's or torchao's operators as they are. It knows none of ours.
            if not earlier and dequantize not in map(aten_op, program.graph.nodes):
                return
        elif not stage.backend.wraps:
            earlier.append(stage)
        elif is_quantized(program):
            for other in earlier:
                pin_listed(program.graph, other.options)
                apply_transforms(program, other.backend.transforms)
            verdicts = (item for other in earlier for item in other.verdicts(program).items())
            taken = {node for node, verdict in verdicts if verdict.accepted}
            hand_over_quantized_calls(program, stage, taken, report)
            return


@contextmanager
def _pinning_only(program: ExportedProgram, nodes: Iterable[Node]) -> Iterator[None]:
    """Protects these nodes from transforms for a while, in place of those that an earlier stage pinned."""
    pinned = {node for node in program.graph.nodes if node.meta.pop(PINNED, False)}
    for node in nodes:
        node.meta[PINNED] = True
    try:
        yield
    finally:
        for node in program.graph.nodes:
            node.meta.pop(PINNED, None)
        for node in pinned:
            node.meta[PINNED] = True
