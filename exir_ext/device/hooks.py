"""The two passes of `to_executorch` in which tensors are placed on devices."""

from dataclasses import replace

from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export.graph_signature import ExportGraphSignature, TensorArgument
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from ptekit.exir_ext.device.placement import REPLICA_OF, place_tensors
from ptekit.exir_ext.errors import UsageError


class PlaceThenBound(ConstraintBasedSymShapeEvalPass):
    """Places tensors, and then replaces dynamic sizes by their upper bounds.

    This is the last hook before that replacement, which the tensors of the inserted copies need too.
    """

    def __init__(self, io: str) -> None:
        super().__init__()
        self._io = io

    def call(self, graph_module: GraphModule) -> PassResult:
        place_tensors(graph_module, io_on_device=self._io == "device")
        return super().call(graph_module)


class PlanPerDevice(MemoryPlanningPass):
    """Plans the memory of each device separately."""

    def __init__(self, io: str) -> None:
        # The runtime fills a planned input with memcpy, so inputs on a device stay in the caller's memory.
        super().__init__(alloc_graph_input=io == "host")
        self._io = io

    def run(self, graph_module: GraphModule, graph_signature: ExportGraphSignature) -> PassResult:
        mutated = list(graph_signature.user_inputs_to_mutate.values())
        if self._io == "device" and mutated:
            raise UsageError(
                f'io="device" cannot be used: the model writes to its input {mutated[0]} on the host'
            )
        _declare_replicas(graph_module, graph_signature)
        self.enable_non_cpu_memory_planning = True
        return super().run(graph_module, graph_signature)


def _declare_replicas(graph_module: GraphModule, signature: ExportGraphSignature) -> None:
    """Adds the placeholders that placement created to the signature, which only this hook is given."""
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    placeholders = (node for node in graph_module.graph.nodes if node.op == "placeholder")
    for position, node in enumerate(placeholders):
        if REPLICA_OF in node.meta:
            signature.input_specs.insert(
                position, replace(specs[node.meta[REPLICA_OF]], arg=TensorArgument(node.name))
            )
