"""Calibrated ranges, for a backend that chooses its own quantization parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.graph.programs import varying_nodes
from ptekit.exir_ext.quantization.calibration import observe


def activation_ranges(
    program: ExportedProgram, samples: Sequence[list[Any]]
) -> dict[Node, tuple[float, float]]:
    """Runs the samples that `Backend.calibrate` is given, and returns the range of each float activation.

    A range is the least and the largest element that was seen, widened to include zero.
    """
    values = {node: node.meta.get("val") for node in varying_nodes(program) if node.op != "output"}
    floats = {node for node, value in values.items() if torch.is_tensor(value) and value.is_floating_point()}
    return observe(program, (), samples, tensors=floats).ranges
