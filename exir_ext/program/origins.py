"""Records the module and the source line of each call. No folder and no code goes into the file."""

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
    """`methods` have their delegates in place. Calls refer to `places` by position."""
    places: dict[tuple[str, str], int] = {("", ""): 0}

    def place(node: Node | None) -> int:
        return places.setdefault(_origin(node), len(places)) if node else 0

    described = {}
    for name, program in methods.items():
        delegates, operators = [], defaultdict(list)
        for node in program.graph.nodes:
            if node.target is executorch_call_delegate:
                module = program.graph_module.get_submodule(node.args[0].target)
                delegates.append([place(each) for each in _nodes_by_identifier(module)])
            elif hasattr(op := aten_op(node), "namespace"):
                operators[op.name().partition(".")[0]].append(place(node))
        described[name] = {"delegates": delegates, "operators": operators}
    return as_record(ORIGINS, len(places) > 1 and {"places": list(places), "methods": described})


def _nodes_by_identifier(module: Any) -> list[Node | None]:
    """For a backend that numbers its calls from 0. A call that stands for several has the first."""
    handles = (getattr(module, "meta", None) or {}).get("debug_handle_map") or {}
    calls = (node for node in module.original_module.graph.nodes if node.op == "call_function")
    nodes = {handle: node for node in calls for handle in debug_handles(node)}
    return [next(filter(None, map(nodes.get, handles.get(at, ()))), None) for at in range(len(handles))]


def _origin(node: Node) -> tuple[str, str]:
    return module_path(node), file_and_line(source_line(node))
