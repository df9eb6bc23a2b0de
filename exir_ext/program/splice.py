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
from ptekit.exir_ext.partition.plan import Judge, Plan
from ptekit.exir_ext.transforms import drop_dead_code


def splice_delegates(program: ExportedProgram, plan: Plan, judge: Judge) -> ExportedProgram:
    """A new program, with a delegate call for each partition. `program` is used up."""
    constants = judge.constants_held(program)
    last_handle = max((node.meta.get("debug_handle") or 0 for node in program.graph.nodes), default=0)
    graph = Graph()
    copies: dict[Node, Node] = {}
    for step in plan.steps:
        if isinstance(step, Node):
            copies[step] = programs.copy_node(graph, step, copies)
            continue
        members = set(step)
        reads = dict.fromkeys(read for node in step for read in node.all_input_nodes if read not in members)
        inputs = [read for read in reads if read not in constants]
        results = [node for node in step if any(user not in members for user in node.users)]
        weights = {read: constants[read] for read in reads if read in constants}
        partition = _extract(program, step, weights, inputs, results)

        last_handle += 1
        name = f"lowered_{judge.backend.name}_{last_handle}"
        program.graph_module.add_module(name, _compile(partition, judge, results))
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
    return drop_dead_code(programs.with_graph(program, graph, programs.copy_signature(program)))


def _extract(
    program: ExportedProgram,
    nodes: list[Node],
    weights: Mapping[Node, torch.Tensor],
    inputs: list[Node],
    results: list[Node],
) -> ExportedProgram:
    """One partition as a program of its own."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for read in (*weights, *inputs):
        copies[read] = graph.placeholder(read.name)
        copies[read].meta = {"val": read.meta["val"]}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in results))

    def argument(node: Node) -> TensorArgument | SymIntArgument:
        kind = TensorArgument if isinstance(node.meta["val"], torch.Tensor) else SymIntArgument
        return kind(copies[node].name)

    signature = ExportGraphSignature(
        [InputSpec(InputKind.CONSTANT_TENSOR, argument(read), read.name) for read in weights]
        + [InputSpec(InputKind.USER_INPUT, argument(read), None) for read in inputs],
        [OutputSpec(OutputKind.USER_OUTPUT, argument(result), None) for result in results],
    )
    call = ModuleCallSignature([], [], tree_structure((tuple(inputs), {})), tree_structure(tuple(results)))
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=signature,
        state_dict={},
        range_constraints=dict(program.range_constraints),
        module_call_graph=[ModuleCallEntry("", call)],
        constants={read.name: weight for read, weight in weights.items()},
        verifiers=program.verifiers,
    )


def _compile(partition: ExportedProgram, judge: Judge, results: list[Node]) -> LoweredBackendModule:
    compiled = judge.backend.details.build(partition, judge.options)
    module = LoweredBackendModule(
        edge_program=_ShapesOnly(partition.graph, [result.meta["val"] for result in results]),
        backend_id=judge.backend.delegate_id,
        processed_bytes=compiled.processed_bytes,
        compile_specs=judge.options.to_compile_specs(),
        named_data_store_output=compiled.data_store_output,
        scratch_specs=compiled.scratch_specs,
    )
    module.meta = {"debug_handle_map": compiled.debug_handle_map}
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
