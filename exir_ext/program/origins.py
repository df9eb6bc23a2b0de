"""Records the module and source line of each call. Neither folders nor source code go into the file."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.graph.operators import aten_op
from ptekit.exir_ext.graph.provenance import debug_handles, file_and_line, module_path, source_line
from ptekit.exir_ext.pte.records import ORIGINS, as_record


def as_named_data(methods: Mapping[str, ExportedProgram]) -> dict[str, bytes]:
    """Returns the record of origins for methods that have their delegates in place.

    The record lists each distinct origin once, under "places", and calls refer to one by its index.
    """
    # The first origin stands for an unknown one.
    origins: dict[tuple[str, str], int] = {("", ""): 0}

    def origin_index(node: Node | None) -> int:
        return origins.setdefault(_origin(node), len(origins)) if node else 0

    described = {}
    for name, program in methods.items():
        delegates = []
        operators = defaultdict(list)
        for node in program.graph.nodes:
            op = aten_op(node)
            if node.target is executorch_call_delegate:
                module = program.graph_module.get_submodule(node.args[0].target)
                delegates.append([origin_index(source) for source in _nodes_by_identifier(module)])
            elif hasattr(op, "namespace"):
                operators[op.name().partition(".")[0]].append(origin_index(node))
        described[name] = {"delegates": delegates, "operators": operators}
    if len(origins) == 1:
        return {}
    return as_record(ORIGINS, {"places": list(origins), "methods": described})


def _nodes_by_identifier(module: Any) -> list[Node | None]:
    """Returns the source node of each call in a delegate whose backend numbers its calls from 0.

    For a call that was fused from several nodes, that is the first of them.
    """
    handle_map = (getattr(module, "meta", None) or {}).get("debug_handle_map") or {}
    calls = (node for node in module.original_module.graph.nodes if node.op == "call_function")
    nodes = {handle: node for node in calls for handle in debug_handles(node)}

    def first_node(identifier: int) -> Node | None:
        return next((nodes[handle] for handle in handle_map.get(identifier, ()) if handle in nodes), None)

    return [first_node(identifier) for identifier in range(len(handle_map))]


def _origin(node: Node) -> tuple[str, str]:
    return module_path(node), file_and_line(source_line(node))
