"""Marks the calls whose last digit, or whose treatment of NaN, decides what the model computes.

A GPU guarantees neither. That is harmless until the model rounds a result, or tests it for NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.programs import outputs
from ptekit.exir_ext.graph.provenance import mark, marked
from ptekit.exir_ext.transforms.biased_sums import biased_sums
from ptekit.exir_ext.transforms.handled_nans import calls_before_nan_tests
from ptekit.exir_ext.transforms.rounded_floats import Exactness, calls_before_rounding
from ptekit.exir_ext.transforms.transform import Transform

# The keys of the marks.
_EXACTNESS = "ptekit_exactness"
_KEEPS_NANS = "ptekit_keeps_nans"
_FOLLOWS_A_BIAS = "ptekit_follows_a_bias"


@dataclass(frozen=True)
class Sensitivity:
    """What a call must get exactly as eager does. It is false if there is nothing."""

    exactness: Exactness = Exactness.ANY
    # Whether the call must give NaN and infinity wherever eager does.
    keeps_nans: bool = False

    def __bool__(self) -> bool:
        return self.keeps_nans or self.exactness is not Exactness.ANY


@Transform
def mark_sensitive_calls(editor: Editor) -> None:
    """Marks each call with its `Sensitivity`. It changes no call."""
    specs = editor.program.graph_signature.output_specs
    written = {spec.target: value for spec, value in zip(specs, outputs(editor.graph), strict=True)}
    state = {
        node: written[spec.target]
        for node, spec in editor.input_specs.items()
        if spec.target is not None and spec.target in written
    }
    mark_graph(editor.graph, editor.constants, state)


def mark_graph(graph: Graph, constants: Mapping[Node, torch.Tensor], state: Mapping[Node, Node]) -> None:
    """Marks a graph, unless it has marks already. `state` has the next value of each mutated buffer.

    The parts of a decomposed call inherit its marks. A second analysis would be misled by the NaN tests
    inside decompositions, and by a partition's lack of its surroundings.
    """
    if any(map(is_marked, graph.nodes)):
        return
    exactness = calls_before_rounding(graph, constants, state)
    keeping_nans = calls_before_nan_tests(graph, state)
    biased = biased_sums(graph, constants)
    for node in graph.nodes:
        if node.op == "call_function":
            mark(node, _EXACTNESS, exactness.get(node, Exactness.ANY).name)
            if node in keeping_nans:
                mark(node, _KEEPS_NANS, "the model tests what follows from it for NaN or infinity")
            if node in biased:
                mark(node, _FOLLOWS_A_BIAS, "its tiny values are rounding errors already")


def is_marked(node: Node) -> bool:
    return marked(node, _EXACTNESS) is not None


def follows_a_bias(node: Node) -> bool:
    """Says whether an error of about 1e-7 is harmless in a call's result, even where that is tiny."""
    return marked(node, _FOLLOWS_A_BIAS) is not None


def sensitivity_of(node: Node) -> Sensitivity:
    exactness = Exactness[marked(node, _EXACTNESS) or Exactness.ANY.name]
    return Sensitivity(exactness, keeps_nans=bool(marked(node, _KEEPS_NANS)))
