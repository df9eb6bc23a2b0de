"""Builds the module that Inductor compiles."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ptekit.backends.cuda.computation import Computation, dtype_of, gpu_arguments, shape_of
from ptekit.backends.cuda.inductor.fake_tensors import FakeTensors
from ptekit.backends.cuda.operators.implementations import Implementations, dense
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.projections.finding import projections_of
from ptekit.backends.cuda.projections.launching import launch_of
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.exir_ext.graph.operators import aten


def gpu_module(
    computation: Computation, fakes: FakeTensors, options: CudaOptions, selector: TileSelector
) -> tuple[GraphModule, tuple[torch.Tensor, ...]]:
    """Returns the computation as a module on fake CUDA tensors, and that module's inputs."""
    root = torch.nn.Module()
    graph = Graph()
    copies: dict[Node, Node] = {}

    for number, node in enumerate(computation.inputs):
        copies[node] = graph.placeholder(f"input_{number}")
        copies[node].meta["val"] = fakes.tensor(shape_of(node), dtype_of(node))
    inputs = tuple(copy.meta["val"] for copy in copies.values())
    for node in computation.inputs:
        if dtype_of(node) is None:
            # A size arrives as the length of a tensor.
            copies[node] = graph.call_function(aten.sym_size.int, (copies[node], 0))

    weight_names = {}
    for number, (node, name) in enumerate(computation.weights.items()):
        attribute = f"weight_{number}"
        weight_names[attribute] = name
        value = fakes.tensor(shape_of(node), dtype_of(node), memory_format=computation.memory_format(node))
        root.register_buffer(attribute, value)
        copies[node] = graph.get_attr(attribute)
        copies[node].meta["val"] = value

    implementations = Implementations(options, selector)
    projections = {projection.results[0]: projection for projection in projections_of(computation)}
    fused = {call for projection in projections.values() for call in projection.calls}
    for node in computation.calls:
        if projection := projections.get(node):
            function, operands = launch_of(projection, selector)
            launch = graph.call_function(function, map_arg(operands, copies.__getitem__))
            for index, result in enumerate(projection.results):
                copies[result] = graph.call_function(operator.getitem, (launch, index))
        elif node not in fused:
            args, kwargs = map_arg(gpu_arguments(node), copies.__getitem__)
            copies[node] = graph.call_function(implementations.of(node), args, kwargs)

    # Results are copied before any state changes, since a result can be a view of the old value.
    results = {
        node: graph.call_function(dense, (copies[node],))
        for node in (*computation.results, *computation.updates.values())
    }
    for state, update in computation.updates.items():
        graph.call_function(aten.copy_.default, (copies[state], results[update]))
    graph.output(tuple(results[node] for node in computation.results))

    module = GraphModule(root, graph)
    module.meta["dynamo_flat_name_to_original_fqn"] = weight_names
    return module, inputs
