"""Fuses chains of reshapes."""

from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.transforms.transform import Transform

_WITH_SIZES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
RESHAPES = (
    *_WITH_SIZES,
    *(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


@Transform
def fuse_views(editor: Editor) -> None:
    """Replaces a chain of views, reshapes, squeezes and flattens by one call on the chain's start."""
    for node in editor.calls(*RESHAPES):
        inner = first_input(node)
        sizes = sizes_argument(node) if editor.is_call(inner, *RESHAPES) else None
        if sizes is None:
            continue
        # A view in the edge dialect copies, so it accepts any strides. In ATen only `reshape` does.
        source = first_input(inner)
        can_view = editor.program.dialect == "EDGE" or is_contiguous(source.meta["val"])
        if not can_view and not is_contiguous(node.meta["val"]):
            # Views that follow rely on these strides, which one reshape need not reproduce.
            continue
        fused = editor.call(node, aten.view.default if can_view else aten.reshape.default, source, sizes)
        absorb(fused, inner)
        editor.replace(node, fused)


def sizes_argument(node: Node) -> list[Any] | None:
    """Returns a size argument that gives the result's shape of one of RESHAPES, if one can be written."""
    if aten_op(node) in _WITH_SIZES:
        _, given = arguments(node).values()
        return list(given)
    sizes = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
    # One dynamic size can be inferred, unless the tensor is empty.
    is_inferable = -1 not in sizes or (sizes.count(-1) == 1 and 0 not in sizes)
    return sizes if is_inferable else None
