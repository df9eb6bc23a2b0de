"""What the demo backend takes, and how it compiles a partition."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.demo.blob import Instruction, run_blob, write_blob
from ptekit.exir_ext import transforms
from ptekit.exir_ext.backend import Backend, NativeParts, Preprocessor, Verdict
from ptekit.exir_ext.device import DeviceOptions
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import arguments, aten_op, debug_handles, describe, programs
from ptekit.exir_ext.graph.sizes import Shape, bound, size_of
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.rules import Condition, Refusal, RuleTable, require


@dataclass(frozen=True)
class DemoOptions(DeviceOptions):
    """The demo backend's options.

    They always start with the compile spec `max_value`, which ExecuTorch's test delegate for this format
    wants.
    """

    def to_compile_specs(self) -> list[CompileSpec]:
        return [CompileSpec("max_value", bytes([4])), *super().to_compile_specs()]

    @classmethod
    def from_compile_specs(cls, specs: Iterable[CompileSpec]) -> Self:
        return super().from_compile_specs(spec for spec in specs if spec.key != "max_value")


RULES = RuleTable(no_rule="the demo backend has only add, mm and sin")
_FLOATS = Condition("the demo backend takes only float32 tensors")
_NO_ALPHA = Condition("the demo backend's add has no alpha")
_ONE_SHAPE = Condition("the demo backend's add cannot broadcast")


@RULES.lowers(torch.ops.aten.mm.default, torch.ops.aten.sin.default, given=[_FLOATS])
def float_operands(*operands: Any) -> list[Node]:
    """Returns the tensors that a call reads, as each rule does."""
    values = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in operands]
    _FLOATS.require(all(isinstance(value, torch.Tensor) and value.dtype == torch.float32 for value in values))
    # A size that memory cannot be planned for is refused here.
    for operand in operands:
        _shape(operand)
    return list(operands)


@RULES.lowers(torch.ops.aten.add.Tensor, given=[_NO_ALPHA, _FLOATS, _ONE_SHAPE])
def add(left: Node, right: Any, alpha: float) -> list[Node]:
    _NO_ALPHA.require(alpha == 1)
    operands = float_operands(left, right)
    _ONE_SHAPE.require(_shape(left) == _shape(right))
    return operands


def _shape(node: Node) -> Shape:
    return tuple(map(size_of, node.meta["val"].shape))


def operands(node: Node) -> list[Node]:
    """Runs a call's rule. Raises a Refusal if the delegate cannot run the call."""
    require(aten_op(node) in RULES, RULES.no_rule)
    return RULES.lower(node, *arguments(node).values())


@RULES.verdict_by_trial
def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: DemoOptions) -> Verdict:
    operands(node)
    return Verdict(True, "the demo backend has this operator")


@final
class BackendWithCompilerDemo(Preprocessor, BackendDetails):
    options = DemoOptions

    @staticmethod
    def build(program: ExportedProgram, options: DemoOptions) -> PreprocessResult:
        inputs = list(programs.input_specs(program))
        outputs = programs.outputs(program.graph)
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        has_weights = len(inputs) > len(program.graph_signature.user_inputs)
        computes_each_output = len(set(outputs) & set(calls)) == len(outputs)
        if has_weights or not computes_each_output:
            raise PtekitError(
                "a demo delegate holds no weights, and computes each output: use DemoPartitioner"
            )
        # The delegate's arguments come first, so that a slot below their count is an argument.
        slots = {node: slot for slot, node in enumerate(dict.fromkeys([*inputs, *outputs, *calls]))}

        def instruction(node: Node) -> Instruction:
            try:
                reads = [slots[read] for read in operands(node)]
            except Refusal as refusal:
                raise PtekitError(f"cannot lower {describe(node)}: {refusal}") from None
            numel = math.prod(map(bound, _shape(node)))
            return Instruction(
                operator=str(aten_op(node)),
                numel=numel,
                debug_handle=node.meta["debug_handle"],
                reads=reads,
                writes=slots[node],
            )

        return PreprocessResult(
            processed_bytes=write_blob([instruction(node) for node in calls]),
            debug_handle_map={node.meta["debug_handle"]: debug_handles(node) for node in calls},
        )


BACKEND = Backend(
    name="demo",
    summary="add, mm and sin, as an example and for tests of the runtime",
    details=BackendWithCompilerDemo,
    transforms=[transforms.drop_dead_code],
    verdict=verdict,
    run_payload=run_blob,
    holds_constants=False,
    native_parts=lambda: NativeParts(sources=sorted(Path(__file__).with_name("runtime").glob("*.cpp"))),
)


@final
class DemoPartitioner(SharedPartitioner):
    backend = BACKEND

    def __init__(self, target_device: str | None = None, **options: Any) -> None:
        super().__init__(target_device=target_device, **options)
