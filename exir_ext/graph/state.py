"""Finds and names a program's state, which is the weights that its methods mutate."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import overlap, storage_of

# The meta key that holds the name of a placeholder that is state. Methods that share a tensor in PyTorch have
# the same name for it.
STATE_NAME = "ptekit_state_name"


def updates(program: ExportedProgram) -> dict[Node, Node]:
    """Maps each mutated weight of a functional program to the node that computes its next value."""
    specs = programs.input_specs(program)
    results = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
    by_target = {spec.target: result for spec, result in results}
    return {node: by_target[specs[node].target] for node in programs.mutated_weights(program)}


def name_state(methods: Iterable[tuple[str, ExportedProgram]]) -> None:
    """Gives a STATE_NAME to each tensor that some method mutates, in every method that has the tensor."""
    state_by_storage: dict[object, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    weights: list[tuple[Node, torch.Tensor]] = []
    for method, program in methods:
        values = programs.weights(program)
        specs = programs.input_specs(program)
        weights += values.items()
        for node in programs.mutated_weights(program):
            name = f"{method}/{specs[node].target}"
            state_by_storage[storage_of(values[node])].append((name, values[node]))
    for node, value in weights:
        candidates = state_by_storage.get(storage_of(value), ())
        overlapping = [(name, state) for name, state in candidates if overlap(state, value)]
        if not overlapping:
            continue
        name, state = overlapping[0]
        if node.users and (value.data_ptr(), value.shape) != (state.data_ptr(), state.shape):
            raise PtekitError(
                f"{node.name} is a view of {name}, which is state. A program cannot hold that: "
                "keep one buffer, and take the views in forward"
            )
        node.meta[STATE_NAME] = name


def state_names(program: ExportedProgram) -> list[str]:
    """Returns the names of the state that a program reads or mutates."""
    mutated = set(programs.mutated_weights(program))
    used = (node for node in programs.input_specs(program) if node.users or node in mutated)
    return [node.meta[STATE_NAME] for node in used if STATE_NAME in node.meta]


def shared_state(methods: Mapping[str, ExportedProgram]) -> dict[str, list[str]]:
    """Maps the name of each piece of state that several methods use to the names of those methods."""
    users = defaultdict(list)
    for method, program in methods.items():
        for name in state_names(program):
            users[name].append(method)
    return {name: sharing for name, sharing in users.items() if len(sharing) > 1}
