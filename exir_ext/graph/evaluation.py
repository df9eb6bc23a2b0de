"""Runs a program's graph node by node, for a caller who wants to see or change each value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph import programs


def evaluate(
    program: ExportedProgram,
    inputs: Sequence[Any],
    watch: Callable[[Node, Any], Any] = lambda _, value: value,
    *,
    with_gradients: bool = False,
) -> list[Any]:
    """For a functional program. What `watch` returns takes the place of the node's value."""

    class Watched(Interpreter):
        def run_node(self, n: Node) -> Any:
            return watch(n, super().run_node(n))

    weights, given = programs.weights(program), iter(inputs)
    specs = programs.input_specs(program).items()
    arguments = [next(given) if spec.kind == InputKind.USER_INPUT else weights[node] for node, spec in specs]
    interpreter = Watched(program.graph_module)
    interpreter.extra_traceback = False
    with torch.set_grad_enabled(with_gradients):
        return tree_leaves(interpreter.run(*arguments, enable_io_processing=False))
