"""Turns a case into a listing, by way of its functional graph."""

import math
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.shrinking.listing import Line, Listing, Value


def transcribe(case: Case) -> Listing | None:
    """Returns the listing of a case, or None if it has control flow, which is no straight line."""
    program = functional_copy(case.trace())
    if program.graph.find_nodes(op="get_attr", sort=False):
        return None
    inputs = [node.name for node in programs.user_inputs(program)]
    calls = [
        {
            name: _value(leaf)
            for name, leaf in zip(inputs, tree_leaves(call), strict=True)
            if torch.is_tensor(leaf)
        }
        for call in case.calls
    ]
    # The signature names a weight that is written to by its path, and an input by its placeholder.
    placeholders = {
        spec.target or node.name: node.name for node, spec in programs.input_specs(program).items()
    }
    updates = {}
    outputs = []
    results = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
    for spec, result in results:
        if spec.kind != OutputKind.USER_OUTPUT:
            updates[placeholders[str(spec.target)]] = result.name
        elif isinstance(result, Node):
            outputs.append(result.name)
    return Listing(
        weights={node.name: _value(weight) for node, weight in programs.weights(program).items()},
        calls=calls,
        lines=[_line(node) for node in program.graph.nodes if node.op == "call_function"],
        updates=updates,
        outputs=list(dict.fromkeys(outputs)),
    ).pruned()


def code_of(value: Any) -> str:
    """Returns Python for a constant, or for a list of constants and nodes. A node's name stands in braces."""
    if isinstance(value, Node):
        return f"{{{value.name}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(code_of, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    return repr(value).replace("{", "{{").replace("}", "}}")


def _value(tensor: torch.Tensor) -> Value:
    return Value(tensor.detach().clone())


def _line(node: Node) -> Line:
    arguments = [*map(code_of, node.args), *(f"{key}={code_of(value)}" for key, value in node.kwargs.items())]
    if node.target is operator.getitem:
        template = f"{arguments[0]}[{arguments[1]}]"
    else:
        template = f"{_function_name(node.target)}({', '.join(arguments)})"
    reads = tuple(operand.name for operand in node.all_input_nodes)
    return Line(node.name, template, reads, is_tensor=torch.is_tensor(node.meta.get("val")))


def _function_name(function: Any) -> str:
    if isinstance(function, OpOverload):
        name = str(function).removesuffix(".default")
        return name if function.namespace == "aten" else f"torch.ops.{name}"
    # The functions of `operator` give its C module as theirs.
    return f"{function.__module__.removeprefix('_')}.{function.__name__}".removeprefix("builtins.")
