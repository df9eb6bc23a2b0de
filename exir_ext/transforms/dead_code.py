"""Eliminates dead code."""

from ptekit.exir_ext.graph.editor import Editor, is_removable
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def drop_dead_code(editor: Editor) -> None:
    """Drops the calls and the weights that nothing uses. Inputs and mutated buffers stay."""
    for node in reversed(list(editor.graph.nodes)):
        if is_erased(node) or node.users:
            continue
        # Tracing has already verified such an assertion, which would only keep its tensor alive.
        is_metadata_assertion = aten_op(node) is aten._assert_tensor_metadata.default
        if is_metadata_assertion or is_removable(node) or node in editor.constants:
            editor.erase(node)
