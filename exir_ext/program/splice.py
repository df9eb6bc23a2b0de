"""Cuts partitions out of a program, compiles them, and calls them from what remains, in one sweep."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.utils._pytree import tree_structure

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.provenance import descent_from
from ptekit.exir_ext.graph.state import STATE_NAME, state_names
from ptekit.exir_ext.partition.plan import ConfiguredBackend, PartitionPlan
from ptekit.exir_ext.partition.report import Report
from ptekit.exir_ext.preprocessor import Compiled
from ptekit.exir_ext.torch_internals import with_graph
from ptekit.exir_ext.transforms import drop_dead_code

# In a delegate's meta: the names of the state inside it.
HELD_STATE = "ptekit_held_state"


def splice_delegates(
    program: ExportedProgram, plan: PartitionPlan, judge: ConfiguredBackend, report: Report, method: str
) -> ExportedProgram:
    """A new program, with a delegate call for each partition. `program` is used up."""
    boundaries = iter([plan.boundary(partition) for partition in plan.partitions])
    values, specs = programs.weights(program), programs.input_specs(program)
    signature = _without_state(program, plan.state)
    last_handle = max((node.meta.get("debug_handle") or 0 for node in program.graph.nodes), default=0)
    blank, graph = _blank(program), Graph()
    copies: dict[Node, Node] = {}
    for step in plan.steps:
        if isinstance(step, Node):
            if step not in plan.state:
                copies[step] = programs.copy_node(graph, step, copies)
            continue
        inputs, results = next(boundaries)
        updates = {buffer: value for buffer, value in plan.state.items() if value in step}
        reads = (*(read for node in step for read in node.all_input_nodes), *updates)
        weights = {read: (specs[read], values[read]) for read in reads if read in plan.held}
        partition = _extract(blank, step, weights, updates, inputs, results)

        last_handle += 1
        name = f"lowered_{judge.backend.name}_{last_handle}"
        program.graph_module.add_module(name, _compile(partition, judge, results, report, method))
        module = graph.create_node("get_attr", name)
        arguments = (module, *(copies[read] for read in inputs))
        call = graph.create_node("call_function", executorch_call_delegate, arguments, name=f"call_{name}")
        call.meta = {"val": [result.meta["val"] for result in results], "debug_handle": last_handle}
        call.meta["from_node"] = module.meta["from_node"] = descent_from(step[0])
        for index, result in enumerate(results):
            copies[result] = graph.create_node(
                "call_function", operator.getitem, (call, index), name=result.name
            )
            copies[result].name = result.name
            copies[result].meta = call.meta | {"val": result.meta["val"]}
    return drop_dead_code(with_graph(program, graph, signature))


def _without_state(program: ExportedProgram, state: Mapping[Node, Node]) -> ExportGraphSignature:
    """Stops the graph from returning the next values of `state`. Returns the signature to match."""
    signature = programs.copy_signature(program)
    targets = {spec.target for node, spec in programs.input_specs(program).items() if node in state}
    results = zip(signature.output_specs, programs.outputs(program.graph), strict=True)
    kept = [(spec, result) for spec, result in results if spec.target not in targets]
    program.graph.output_node().args = (tuple(result for _, result in kept),)
    inputs = [spec for spec in signature.input_specs if spec.target not in targets]
    return ExportGraphSignature(inputs, [spec for spec, _ in kept])


def _blank(program: ExportedProgram) -> ExportedProgram:
    """With the dialect and the ranges of `program`, and nothing else."""
    graph = Graph()
    graph.output(())
    signature, ranges = ExportGraphSignature([], []), dict(program.range_constraints)
    return ExportedProgram(torch.nn.Module(), graph, signature, {}, ranges, [], verifiers=program.verifiers)


def _extract(
    blank: ExportedProgram,
    nodes: list[Node],
    weights: Mapping[Node, tuple[InputSpec, torch.Tensor]],
    updates: Mapping[Node, Node],
    inputs: list[Node],
    results: list[Node],
) -> ExportedProgram:
    """One partition as a program of its own."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for read in (*weights, *inputs):
        copies[read] = graph.placeholder(read.name)
        copies[read].meta = {key: read.meta[key] for key in ("val", STATE_NAME) if key in read.meta}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in (*updates.values(), *results)))

    def argument(node: Node) -> TensorArgument | SymIntArgument:
        kind = TensorArgument if isinstance(node.meta["val"], torch.Tensor) else SymIntArgument
        return kind(copies[node].name)

    targets = {read: str(spec.target) for read, (spec, _) in weights.items()}
    signature = ExportGraphSignature(
        [
            InputSpec(InputKind.BUFFER, argument(read), target, persistent=True)
            if read in updates
            else InputSpec(InputKind.CONSTANT_TENSOR, argument(read), target)
            for read, target in targets.items()
        ]
        + [InputSpec(InputKind.USER_INPUT, argument(read), None) for read in inputs],
        [
            OutputSpec(OutputKind.BUFFER_MUTATION, argument(value), targets[read])
            for read, value in updates.items()
        ]
        + [OutputSpec(OutputKind.USER_OUTPUT, argument(result), None) for result in results],
    )
    call = ModuleCallSignature([], [], tree_structure((tuple(inputs), {})), tree_structure(tuple(results)))
    partition = with_graph(blank, graph, signature)
    partition.module_call_graph.append(ModuleCallEntry("", call))
    for read, (_, value) in weights.items():
        (partition.state_dict if read in updates else partition.constants)[targets[read]] = value
    return partition


def _compile(
    partition: ExportedProgram, judge: ConfiguredBackend, results: list[Node], report: Report, method: str
) -> LoweredBackendModule:
    state = state_names(partition) if judge.backend.holds_state and judge.backend.shares_state else []
    compiled = judge.backend.details.build(partition, judge.options)
    if isinstance(compiled, Compiled):
        report.warnings += compiled.warnings
        report.add_notes(method, compiled.notes)
        if compiled.needs:
            report.needs = compiled.needs | (report.needs or compiled.needs)
    module = LoweredBackendModule(
        edge_program=_ShapesOnly(partition.graph, [result.meta["val"] for result in results]),
        backend_id=judge.backend.delegate_id,
        processed_bytes=compiled.processed_bytes,
        compile_specs=judge.options.to_compile_specs(),
        named_data_store_output=compiled.data_store_output,
        scratch_specs=compiled.scratch_specs,
    )
    module.meta = {"debug_handle_map": compiled.debug_handle_map, HELD_STATE: state}
    return module


class _ShapesOnly:
    """Stands in for a delegate's source program, which ExecuTorch's later passes run to learn shapes."""

    def __init__(self, graph: Graph, results: list[Any]) -> None:
        # The emitter reads debug handles from this.
        self.graph = graph
        self._results = results

    def module(self) -> Callable[..., list[Any]]:
        return lambda *_: [
            torch.empty(result.shape, dtype=result.dtype) if isinstance(result, torch.Tensor) else result
            for result in self._results
        ]
