"""The two passes of `to_executorch` in which tensors are placed."""

from dataclasses import replace

from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export.graph_signature import ExportGraphSignature, TensorArgument
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from ptekit.exir_ext.device.placement import TWIN_OF, place_tensors
from ptekit.exir_ext.errors import UsageError


class PlaceThenBound(ConstraintBasedSymShapeEvalPass):
    """The last hook before sizes become bounds, which the copies' tensors need as well."""

    def __init__(self, io: str) -> None:
        super().__init__()
        self._io = io

    def call(self, graph_module: GraphModule) -> PassResult:
        place_tensors(graph_module, io_on_device=self._io == "device")
        return super().call(graph_module)


class PlanPerDevice(MemoryPlanningPass):
    def __init__(self, io: str) -> None:
        # The runtime fills a planned input with memcpy. So device inputs stay in the caller's memory.
        super().__init__(alloc_graph_input=io == "host")
        self._io = io

    def run(self, graph_module: GraphModule, graph_signature: ExportGraphSignature) -> PassResult:
        if self._io == "device" and (mutated := list(graph_signature.user_inputs_to_mutate.values())):
            raise UsageError(
                f'io="device" cannot be used: the model writes to its input {mutated[0]} on the host'
            )
        _declare_twins(graph_module, graph_signature)
        self.enable_non_cpu_memory_planning = True
        return super().run(graph_module, graph_signature)


def _declare_twins(graph_module: GraphModule, signature: ExportGraphSignature) -> None:
    """Enters the placeholders that placement added. Only this hook is given the signature."""
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    placeholders = (node for node in graph_module.graph.nodes if node.op == "placeholder")
    for position, node in enumerate(placeholders):
        if TWIN_OF in node.meta:
            signature.input_specs.insert(
                position, replace(specs[node.meta[TWIN_OF]], arg=TensorArgument(node.name))
            )
