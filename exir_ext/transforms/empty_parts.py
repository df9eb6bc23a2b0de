from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, set_arguments
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def drop_empty_parts(editor: Editor) -> None:
    """`cat` no longer reads a tensor that is always empty, as what a full rotary embedding passes by is."""
    for node in editor.calls(aten.cat.default):
        parts = arguments(node)["tensors"]
        kept = [part for part in parts if "0" not in map(str, part.meta["val"].shape)]
        if len(kept) < len(parts) and any(part.meta["val"].dtype == node.meta["val"].dtype for part in kept):
            set_arguments(node, tensors=kept)
