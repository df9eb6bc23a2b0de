"""Runs a program's graph node by node in PyTorch, and compares such runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import written_placeholders

# The difference that two runs may have, relative to an output's largest value.
_TOLERANCE = 1e-4


def evaluate(
    program: ExportedProgram,
    inputs: Sequence[Any],
    watch: Callable[[Node, Any], Any] = lambda _, value: value,
    *,
    with_gradients: bool = False,
    kernels: Mapping[Any, Callable[..., Any]] | None = None,
    keeps_outputs: bool = True,
) -> list[Any]:
    """Runs a functional program on the user's inputs, and returns all its graph's outputs.

    `watch` is called with each node and its value. What it returns takes the place of that value. `kernels`
    has functions to call in the place of some operators. Without `keeps_outputs`, an output that a call uses
    is freed after the last such call, and returned as None.
    """
    last_users = {}
    if not keeps_outputs:
        calls = (node for node in program.graph.nodes if node.op != "output")
        last_users = {operand: node for node in calls for operand in node.all_input_nodes}

    class Watched(Interpreter):
        def run_node(self, n: Node) -> Any:
            value = watch(n, super().run_node(n))
            for operand in n.all_input_nodes:
                if last_users.get(operand) is n:
                    self.env[operand] = None
            return value

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            return (kernels or {}).get(target, target)(*args, **kwargs)

    arguments = _graph_arguments(program, programs.weights(program), inputs)
    interpreter = Watched(program.graph_module)
    interpreter.extra_traceback = False
    with torch.set_grad_enabled(with_gradients):
        return tree_leaves(interpreter.run(*arguments, enable_io_processing=False))


def stateful_function(program: ExportedProgram) -> Callable[..., list[Any]]:
    """Returns a function from the user's inputs to the user's outputs, with its own copy of the state.

    The program need not be functional. Its guards are not checked.
    """
    specs = programs.input_specs(program)
    weights = programs.weights(program)
    # The copies are keyed by identity, so that tied weights stay tied.
    copies = {
        id(weights[node]): weights[node].detach().clone()
        for node in written_placeholders(program)
        if node in weights
    }
    weights = {node: copies.get(id(weight), weight) for node, weight in weights.items()}
    by_target = {specs[node].target: weight for node, weight in weights.items()}

    def run(*inputs: Any) -> list[Any]:
        arguments = _graph_arguments(program, weights, inputs)
        results = Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
        outputs = []
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            outputs.append((spec, result.clone() if isinstance(result, torch.Tensor) else result))
        for spec, result in outputs:
            if spec.target in by_target:
                by_target[spec.target].copy_(result)
        return [result for spec, result in outputs if spec.kind == OutputKind.USER_OUTPUT]

    return run


def _graph_arguments(
    program: ExportedProgram, weights: Mapping[Node, torch.Tensor], inputs: Sequence[Any]
) -> list[Any]:
    """Returns a value for each placeholder, which is the next of the user's inputs or a weight."""
    remaining = iter(inputs)
    specs = programs.input_specs(program).items()
    return [next(remaining) if spec.kind == InputKind.USER_INPUT else weights[node] for node, spec in specs]


def agree(actual: Any, expected: Any) -> bool:
    """Says whether two runs of PyTorch on the CPU differ by no more than another order of summation would."""
    actual_tensors = _as_tensors(actual)
    expected_tensors = _as_tensors(expected)
    if len(actual_tensors) != len(expected_tensors):
        return False
    return all(map(_tensors_agree, actual_tensors, expected_tensors))


def _as_tensors(results: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(results)
    return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]


def _tensors_agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual = actual.to(expected.dtype)
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return actual.equal(expected)
    tolerance = max(_TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
    magnitudes = expected.abs()
    # Huge values, such as those of an attention mask, are left out. They would hide any difference in the
    # rest.
    largest = float(magnitudes.where(magnitudes < torch.finfo(magnitudes.dtype).max / 4, 0).max())
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * largest, equal_nan=True)
