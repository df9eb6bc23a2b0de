"""Removes empty operands from concatenations."""

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, set_arguments
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def drop_empty_parts(editor: Editor) -> None:
    """Removes from `cat` each operand that is always empty, such as the unrotated part of a full RoPE."""
    for node in editor.calls(aten.cat.default):
        parts = arguments(node)["tensors"]
        # Sizes are compared as text, because comparing a symbolic size would add a guard.
        kept = [part for part in parts if "0" not in map(str, part.meta["val"].shape)]
        keeps_dtype = any(part.meta["val"].dtype == node.meta["val"].dtype for part in kept)
        if len(kept) < len(parts) and keeps_dtype:
            set_arguments(node, tensors=kept)
