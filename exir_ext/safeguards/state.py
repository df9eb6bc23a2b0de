"""ExecuTorch stores a method's changes with one copy after another, and only into buffers and inputs."""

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

# Besides views, these may be dropped as doing nothing.
_MAY_VANISH = (aten.to.dtype, aten._to_copy.default)
# A new value that is itself a buffer, or an input, passes for a change in place and is never stored.
_TAKEN_FOR_IN_PLACE = (
    (InputKind.BUFFER, OutputKind.BUFFER_MUTATION),
    (InputKind.USER_INPUT, OutputKind.USER_INPUT_MUTATION),
)


def make_changes_storable(program: ExportedProgram) -> None:
    """For a functional program, in place."""
    turn_changed_parameters_into_buffers(program)
    if hazards := _hazards(program):
        editor, output = Editor(program), program.graph.output_node()
        results = programs.outputs(program.graph)
        for position, source in hazards.items():
            results[position] = editor.call(output, aten.clone.default, results[position])
            inherit(results[position], next(iter(source.users)))
        output.args = (tuple(results),)
        editor.commit()


def require_storable_changes(program: ExportedProgram) -> None:
    """For a program that can no longer be edited."""
    for position, source in _hazards(program).items():
        chain = _chain(programs.outputs(program.graph)[position])
        # A view that is returned, or that is no plain reshape, is a copy by now.
        target = program.graph_signature.output_specs[position].target
        if len(chain) == 1 or (target and all(aten_op(node) is aten.view.default for node in chain[:-1])):
            name = getattr(programs.input_specs(program).get(source), "target", None) or source.name
            raise PtekitError(
                f"{target or 'a result'} takes the value of {name}, and ExecuTorch would lose it while "
                "storing changes. Use ptekit.lower or to_edge_transform_and_lower, or take a .clone() of it"
            )


def turn_changed_parameters_into_buffers(program: ExportedProgram) -> None:
    """It leaves the graph as it is."""
    signature = program.graph_signature
    if not (changed := set(signature.parameters_to_mutate.values())):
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
    """The results that must be copied before anything is stored: by position, with the value that each is."""
    specs, output_specs = programs.input_specs(program), program.graph_signature.output_specs
    targets = {spec.target for spec in output_specs} - {None}
    hazards, stored = {}, set()
    for position, (spec, result) in enumerate(
        zip(output_specs, programs.outputs(program.graph), strict=True)
    ):
        if not (targets and isinstance(result, Node)):
            continue
        source = _chain(result)[-1]
        changes = source in specs and (specs[source].target or source.name) in targets
        is_skipped = source in specs and (specs[source].kind, spec.kind) in _TAKEN_FOR_IN_PLACE
        # A signature looks a change up by the name of its value.
        if changes or is_skipped or (spec.target and result in stored):
            hazards[position] = source
        stored |= {result} if spec.target else set()
    return hazards


def _chain(node: Node) -> list[Node]:
    """A node, and in turn each whose memory it may end up sharing."""
    chain = [node]
    while is_getitem(node) or aten_op(node) in _MAY_VANISH or getattr(aten_op(node), "is_view", False):
        chain.append(node := first_input(node))
    return chain
