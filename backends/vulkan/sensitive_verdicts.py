"""Verdicts that take into account whether the model goes on to round a result, or to test it for NaN."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx import Node

from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.verdict import Verdicts
from ptekit.exir_ext.executorch_internals import unwrap_edge_operator
from ptekit.exir_ext.transforms.sensitive_calls import Sensitivity, is_marked, mark_graph, sensitivity_of
from ptekit.exir_ext.verdict import Verdict


class SensitiveVerdicts:
    """A verdict function with one cache for each sensitivity, since that changes how a call is lowered."""

    def __init__(self) -> None:
        self._by_sensitivity: dict[Sensitivity, Verdicts] = defaultdict(Verdicts)

    def __call__(self, node: Node, constants: Mapping[Node, torch.Tensor], options: VulkanOptions) -> Verdict:
        is_in_edge_dialect = unwrap_edge_operator(node.target) is not node.target
        if is_in_edge_dialect and not is_marked(node):
            # `to_edge(...).to_backend(...)` asks before any transform has run.
            mark_graph(node.graph, constants, state={})
        return self._by_sensitivity[sensitivity_of(node)](node, constants, options)
