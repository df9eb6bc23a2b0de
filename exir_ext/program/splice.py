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
from ptekit.exir_ext.graph.branches import is_in_branch, put_in_branch
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.provenance import descent_from
from ptekit.exir_ext.graph.state import STATE_NAME, state_names
from ptekit.exir_ext.partition.empty_tensors import empty_cases
from ptekit.exir_ext.partition.plan import ConfiguredBackend, PartitionPlan
from ptekit.exir_ext.partition.report import Report
from ptekit.exir_ext.preprocessor import Compiled
from ptekit.exir_ext.program.empty_operands import avoid_empty_operands
from ptekit.exir_ext.torch_internals import with_graph
from ptekit.exir_ext.transforms import drop_dead_code

# The key, in a delegate's meta, of the names of the state that it holds and shares with other methods.
HELD_STATE = "ptekit_held_state"


def splice_delegates(
    program: ExportedProgram, plan: PartitionPlan, configured: ConfiguredBackend, report: Report, method: str
) -> ExportedProgram:
    """Returns a new program that has a delegate call for each partition. `program` is consumed."""
    boundaries = iter([plan.boundary(partition) for partition in plan.partitions])
    values = programs.weights(program)
    specs = programs.input_specs(program)
    signature = _without_state(program, plan.state)
    last_handle = max((node.meta.get("debug_handle") or 0 for node in program.graph.nodes), default=0)
    empty = _empty_program(program)
    graph = Graph()
    copies: dict[Node, Node] = {}
    # For each delegate's call, the cases in which its partition would meet an empty tensor.
    cases_by_call = {}
    for step in plan.steps:
        if isinstance(step, Node):
            if step not in plan.state:
                copies[step] = programs.copy_node(graph, step, copies)
            continue
        inputs, results = next(boundaries)
        updates = {buffer: value for buffer, value in plan.state.items() if value in step}
        operands = (*(operand for node in step for operand in node.all_input_nodes), *updates)
        weights = {operand: (specs[operand], values[operand]) for operand in operands if operand in plan.held}
        partition = _extract(empty, step, weights=weights, updates=updates, inputs=inputs, results=results)

        last_handle += 1
        name = f"lowered_{configured.backend.name}_{last_handle}"
        program.graph_module.add_module(name, _compile(partition, configured, results, report, method))
        module = graph.create_node("get_attr", name)
        arguments = (module, *(copies[operand] for operand in inputs))
        call = graph.create_node("call_function", executorch_call_delegate, arguments, name=f"call_{name}")
        call.meta = {"val": [result.meta["val"] for result in results], "debug_handle": last_handle}
        call.meta["from_node"] = module.meta["from_node"] = descent_from(step[0])
        if any(map(is_in_branch, step)) and not updates:
            put_in_branch(call)
        if configured.guards_sizes and (cases := empty_cases(step)):
            cases_by_call[call] = cases
        for index, result in enumerate(results):
            copies[result] = graph.create_node(
                "call_function", operator.getitem, (call, index), name=result.name
            )
            copies[result].name = result.name
            copies[result].meta = call.meta | {"val": result.meta["val"]}
    spliced = with_graph(program, graph, signature)
    if cases_by_call:
        editor = Editor(spliced)
        for call, cases in cases_by_call.items():
            avoid_empty_operands(editor, call, cases)
        editor.commit()
    return drop_dead_code(spliced)


def _without_state(program: ExportedProgram, state: Mapping[Node, Node]) -> ExportGraphSignature:
    """Stops the graph from returning the next values of `state`, and returns a signature to match."""
    signature = programs.copy_signature(program)
    targets = {spec.target for node, spec in programs.input_specs(program).items() if node in state}
    results = zip(signature.output_specs, programs.outputs(program.graph), strict=True)
    kept = [(spec, result) for spec, result in results if spec.target not in targets]
    program.graph.output_node().args = (tuple(result for _, result in kept),)
    inputs = [spec for spec in signature.input_specs if spec.target not in targets]
    return ExportGraphSignature(inputs, [spec for spec, _ in kept])


def _empty_program(program: ExportedProgram) -> ExportedProgram:
    """Returns a program that has the dialect and the size ranges of this one, and nothing else."""
    graph = Graph()
    graph.output(())
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=ExportGraphSignature([], []),
        state_dict={},
        range_constraints=dict(program.range_constraints),
        module_call_graph=[],
        verifiers=program.verifiers,
    )


def _extract(
    empty: ExportedProgram,
    nodes: list[Node],
    *,
    weights: Mapping[Node, tuple[InputSpec, torch.Tensor]],
    updates: Mapping[Node, Node],
    inputs: list[Node],
    results: list[Node],
) -> ExportedProgram:
    """Returns one partition as a program of its own.

    `weights` are those that the delegate holds. `updates` maps each mutated one to its next value.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    for source in (*weights, *inputs):
        copies[source] = graph.placeholder(source.name)
        copies[source].meta = {key: source.meta[key] for key in ("val", STATE_NAME) if key in source.meta}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in (*updates.values(), *results)))

    def argument(node: Node) -> TensorArgument | SymIntArgument:
        kind = TensorArgument if isinstance(node.meta["val"], torch.Tensor) else SymIntArgument
        return kind(copies[node].name)

    targets = {weight: str(spec.target) for weight, (spec, _) in weights.items()}
    input_specs = []
    for weight, target in targets.items():
        if weight in updates:
            input_specs.append(InputSpec(InputKind.BUFFER, argument(weight), target, persistent=True))
        else:
            input_specs.append(InputSpec(InputKind.CONSTANT_TENSOR, argument(weight), target))
    input_specs += [InputSpec(InputKind.USER_INPUT, argument(node), None) for node in inputs]
    output_specs = [
        OutputSpec(OutputKind.BUFFER_MUTATION, argument(updated), targets[buffer])
        for buffer, updated in updates.items()
    ]
    output_specs += [OutputSpec(OutputKind.USER_OUTPUT, argument(result), None) for result in results]

    partition = with_graph(empty, graph, ExportGraphSignature(input_specs, output_specs))
    call = ModuleCallSignature([], [], tree_structure((tuple(inputs), {})), tree_structure(tuple(results)))
    partition.module_call_graph.append(ModuleCallEntry("", call))
    for weight, (_, value) in weights.items():
        stored = partition.state_dict if weight in updates else partition.constants
        stored[targets[weight]] = value
    return partition


def _compile(
    partition: ExportedProgram,
    configured: ConfiguredBackend,
    results: list[Node],
    report: Report,
    method: str,
) -> LoweredBackendModule:
    """Builds one partition into a delegate, and adds the backend's findings to the report."""
    backend = configured.backend
    state = state_names(partition) if backend.holds_state and backend.shares_state else []
    compiled = backend.details.build(partition, configured.options)
    if isinstance(compiled, Compiled):
        report.warnings += compiled.warnings
        report.add_notes(method, compiled.notes)
        report.count_fp16_scales(partition, compiled.with_fp16_scales)
        if compiled.needs:
            report.needs = compiled.needs | (report.needs or compiled.needs)
    module = LoweredBackendModule(
        edge_program=_ShapesOnly(partition.graph, [result.meta["val"] for result in results]),
        backend_id=backend.delegate_id,
        processed_bytes=compiled.processed_bytes,
        compile_specs=configured.options.to_compile_specs(),
        named_data_store_output=compiled.data_store_output,
        scratch_specs=compiled.scratch_specs,
    )
    module.meta = {"debug_handle_map": compiled.debug_handle_map, HELD_STATE: state}
    return module


class _ShapesOnly:
    """A stub for a delegate's source program, which ExecuTorch's later passes run to learn shapes."""

    def __init__(self, graph: Graph, results: list[Any]) -> None:
        # The emitter reads debug handles from this graph.
        self.graph = graph
        self._results = results

    def module(self) -> Callable[..., list[Any]]:
        return lambda *_: [
            torch.empty(result.shape, dtype=result.dtype) if isinstance(result, torch.Tensor) else result
            for result in self._results
        ]
