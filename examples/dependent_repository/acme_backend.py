"""A backend that takes ReLU alone.

ReLU twice is ReLU once, so each output of a partition is the ReLU of one of its inputs. The payload has a
32-bit integer for each output: the position of that input.
"""

from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.backend import Backend, Preprocessor, Verdict
from ptekit.exir_ext.device import DeviceOptions
from ptekit.exir_ext.graph import aten_op, debug_handles

POSITION = np.dtype("<u4")


def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: DeviceOptions) -> Verdict:
    if aten_op(node) == torch.ops.aten.relu.default and node.meta["val"].dtype == torch.float32:
        return Verdict(True, "it is a ReLU in float32")
    return Verdict(False, "the acme backend has only ReLU in float32")


@final
class AcmeBackend(Preprocessor, BackendDetails):
    options = DeviceOptions

    @staticmethod
    def build(program: ExportedProgram, options: DeviceOptions) -> PreprocessResult:
        inputs = program.graph.find_nodes(op="placeholder")
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        positions = {node: position for position, node in enumerate(inputs)}
        for call in calls:
            positions[call] = positions[call.all_input_nodes[0]]
        outputs = program.graph.output_node().all_input_nodes
        return PreprocessResult(
            processed_bytes=np.array([positions[node] for node in outputs], POSITION).tobytes(),
            debug_handle_map={index: debug_handles(call) for index, call in enumerate(calls)},
        )


def run_payload(payload: bytes, named_data: Mapping[str, Any], inputs: Sequence[Any]) -> list[torch.Tensor]:
    return [inputs[position].relu() for position in np.frombuffer(payload, POSITION)]


BACKEND = Backend(
    name="acme",
    summary="ReLU alone",
    details=AcmeBackend,
    transforms=[],
    verdict=verdict,
    run_payload=run_payload,
    holds_constants=False,
    passes_sizes=False,
)
