"""Makes a method's mutations safe for ExecuTorch to store.

ExecuTorch stores them with one copy after another, and only into buffers and inputs.
"""

from dataclasses import replace

from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import inherit
from ptekit.exir_ext.torch_internals import set_inputs_and_outputs

# These casts, like views, may be dropped as no-ops, and their result then aliases their operand.
_MAY_VANISH = (aten.to.dtype, aten._to_copy.default)
# If the new value of a buffer is itself a buffer, ExecuTorch takes it for an in-place mutation and never
# stores it. The same holds for inputs.
_TAKEN_FOR_IN_PLACE = (
    (InputKind.BUFFER, OutputKind.BUFFER_MUTATION),
    (InputKind.USER_INPUT, OutputKind.USER_INPUT_MUTATION),
)


def make_changes_storable(program: ExportedProgram) -> None:
    """Edits a functional program in place, so that storing its mutations loses no value."""
    turn_changed_parameters_into_buffers(program)
    if hazards := _hazards(program):
        editor = Editor(program)
        output = program.graph.output_node()
        results = programs.outputs(program.graph)
        for position, source in hazards.items():
            results[position] = editor.call(output, aten.clone.default, results[position])
            inherit(results[position], next(iter(source.users)))
        output.args = (tuple(results),)
        editor.commit()


def require_storable_changes(program: ExportedProgram) -> None:
    """Raises if storing the mutations of a program that can no longer be edited would lose a value."""
    for position, source in _hazards(program).items():
        chain = _alias_chain(programs.outputs(program.graph)[position])
        # At this stage a view is a copy, unless it is a plain reshape that is stored as a mutation.
        target = program.graph_signature.output_specs[position].target
        if len(chain) == 1 or (target and all(aten_op(node) is aten.view.default for node in chain[:-1])):
            name = getattr(programs.input_specs(program).get(source), "target", None) or source.name
            raise PtekitError(
                f"{target or 'a result'} takes the value of {name}, and ExecuTorch would lose it while "
                "storing changes. Use ptekit.lower or to_edge_transform_and_lower, or take a .clone() of it"
            )


def turn_changed_parameters_into_buffers(program: ExportedProgram) -> None:
    """Declares each mutated parameter as a buffer in the signature. The graph's calls do not change."""
    signature = program.graph_signature
    changed = set(signature.parameters_to_mutate.values())
    if not changed:
        return
    inputs = [
        replace(spec, kind=InputKind.BUFFER, persistent=True) if spec.target in changed else spec
        for spec in signature.input_specs
    ]
    outputs = [
        replace(spec, kind=OutputKind.BUFFER_MUTATION) if spec.target in changed else spec
        for spec in signature.output_specs
    ]
    for node, spec in programs.input_specs(program).items():
        if spec.target in changed:
            node.meta["val"] = node.meta["val"].detach()
    weights = {
        name: value.detach() if name in changed else value for name, value in program.state_dict.items()
    }
    set_inputs_and_outputs(program, ExportGraphSignature(inputs, outputs), weights, program.constants)


def _hazards(program: ExportedProgram) -> dict[int, Node]:
    """Finds the outputs that must be copied before any mutation is stored.

    It maps the position of each to the node whose memory it may share.
    """
    input_specs = programs.input_specs(program)
    output_specs = program.graph_signature.output_specs
    mutated = {spec.target for spec in output_specs} - {None}
    if not mutated:
        return {}
    hazards = {}
    stored = set()
    results = programs.outputs(program.graph)
    for position, (spec, result) in enumerate(zip(output_specs, results, strict=True)):
        if not isinstance(result, Node):
            continue
        source = _alias_chain(result)[-1]
        if source in input_specs:
            is_overwritten = (input_specs[source].target or source.name) in mutated
            is_never_stored = (input_specs[source].kind, spec.kind) in _TAKEN_FOR_IN_PLACE
            if is_overwritten or is_never_stored:
                hazards[position] = source
        if spec.target:
            # A signature looks a mutation up by the name of its value, so two cannot share a value.
            if result in stored:
                hazards[position] = source
            stored.add(result)
    return hazards


def _alias_chain(node: Node) -> list[Node]:
    """Returns a node, followed by each earlier node whose memory it may end up sharing."""
    chain = [node]
    while is_getitem(node) or aten_op(node) in _MAY_VANISH or getattr(aten_op(node), "is_view", False):
        node = first_input(node)
        chain.append(node)
    return chain
