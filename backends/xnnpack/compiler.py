"""Compiles a partition. ExecuTorch's passes and node visitors do all that is not about quantization."""

from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, get_node_visitors
from executorch.exir.backend.backend_details import PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.xnnpack.kernels import Assignment
from ptekit.backends.xnnpack.quantized_nodes import QuantizedNodes
from ptekit.backends.xnnpack.separate_values import separate_values
from ptekit.backends.xnnpack.subgraph import Subgraph
from ptekit.backends.xnnpack.transforms import grid_of, quantized_linear
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, to_edge


def is_quantized(program: ExportedProgram) -> bool:
    """Says whether a program has calls that ExecuTorch's own compiler does not know what to do with."""
    return any(Assignment.of(node) or grid_of(node) for node in program.graph.nodes)


def compile_partition(program: ExportedProgram) -> PreprocessResult:
    separate_values(program)
    for node in program.graph.nodes:
        if aten_op(node) is quantized_linear:
            node.target = to_edge(aten.linear.default)
            # ExecuTorch's visitor takes any third argument for a bias.
            node.args = tuple(operand for operand in node.args if operand is not None)
    program.graph_module.recompile()
    if not is_quantized(program):
        return xnnpack_preprocess.XnnpackBackend.preprocess(program, [])
    return _quantized_subgraph(xnnpack_preprocess.XNNPACKPassManager(program).transform()).serialize()


def _quantized_subgraph(program: ExportedProgram) -> Subgraph:
    """Has each call defined in floats, and passes the nodes that this adds through `QuantizedNodes`."""
    externals = xnnpack_preprocess.generate_node_to_external_map(program, program.graph_module)
    subgraph = Subgraph(len(externals))
    graph = subgraph.graph
    nodes = QuantizedNodes(subgraph)
    visitors = get_node_visitors(program, externals, subgraph)
    tensors = NodeVisitor(program, externals, subgraph)
    constants = programs.constants(program)
    ids: dict[Node, int] = {}
    for call in program.graph.nodes:
        if call.op != "call_function":
            continue
        handle = call.meta.get("debug_handle") or xnnpack_preprocess.DEFAULT_DEBUG_HANDLE
        if weight := packed_in(call, constants):
            tensors.define_tensor(call, graph, ids)
            nodes.linear_weights[ids[call]] = weight
        elif grid := grid_of(call):
            tensors.define_nodes_tensor_inputs_outputs(call, graph, ids)
            nodes.add_rounding(ids[first_input(call)], ids[call], grid, handle)
        else:
            first_new = len(graph.xnodes)
            visitors[call.target.__name__].define_node(call, graph, ids, handle)
            in_floats = graph.xnodes[first_new:]
            del graph.xnodes[first_new:]
            for node in in_floats:
                nodes.add(node, Assignment.of(call))
    return subgraph
