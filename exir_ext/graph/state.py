"""State: the weights that a program's methods change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import overlap, storage_of

# The meta key of a placeholder that is state. Methods that share a tensor in PyTorch have one name for it.
STATE_NAME = "ptekit_state_name"


def updates(program: ExportedProgram) -> dict[Node, Node]:
    """From each mutated weight of a functional program to its next value."""
    specs = programs.input_specs(program)
    results = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
    by_target = {spec.target: result for spec, result in results}
    return {node: by_target[specs[node].target] for node in programs.mutated_weights(program)}


def name_state(methods: Iterable[tuple[str, ExportedProgram]]) -> None:
    """Marks each tensor that some method changes, in every method that has it."""
    changed: dict[object, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    weights: list[tuple[Node, torch.Tensor]] = []
    for method, program in methods:
        values, specs = programs.weights(program), programs.input_specs(program)
        weights += values.items()
        for node in programs.mutated_weights(program):
            changed[storage_of(values[node])].append((f"{method}/{specs[node].target}", values[node]))
    for node, value in weights:
        sharers = (each for each in changed.get(storage_of(value), ()) if overlap(each[1], value))
        name, state = next(sharers, (None, value))
        if name and node.users and (value.data_ptr(), value.shape) != (state.data_ptr(), state.shape):
            raise PtekitError(
                f"{node.name} is a view of {name}, which is state. A program cannot hold that: "
                "keep one buffer, and take the views in forward"
            )
        if name:
            node.meta[STATE_NAME] = name


def state_names(program: ExportedProgram) -> list[str]:
    """Of the state that a program reads or changes."""
    changed = set(programs.mutated_weights(program))
    used = (node for node in programs.input_specs(program) if node.users or node in changed)
    return [node.meta[STATE_NAME] for node in used if STATE_NAME in node.meta]


def shared_state(methods: Mapping[str, ExportedProgram]) -> dict[str, list[str]]:
    """The state that several methods use, and those methods."""
    users = defaultdict(list)
    for method, program in methods.items():
        for name in state_names(program):
            users[name].append(method)
    return {name: found for name, found in users.items() if len(found) > 1}
