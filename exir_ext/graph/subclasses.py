"""Unwraps weights that are tensor subclasses, as torchao's are."""

from torch.export import ExportedProgram

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten_op, display_name, first_input

_ACCESS = "export.access_subclass_inner_tensor.default"


def unwrap_subclasses(program: ExportedProgram) -> None:
    """Makes the plain tensors inside subclass weights the program's constants, without a retrace."""
    accesses = [node for node in program.graph.nodes if display_name(aten_op(node)) == _ACCESS]
    if not accesses:
        return
    editor = Editor(program)
    for node in accesses:
        if (outer := first_input(node)) in editor.constants:
            inner = getattr(editor.constants[outer], str(node.args[1]))
            node.replace_all_uses_with(editor.constant_for(inner, f"{outer.name}_{node.args[1]}"))
            editor.erase(node)
    for node in [node for node in editor.constants if not node.users]:
        editor.erase(node)
    editor.commit()
