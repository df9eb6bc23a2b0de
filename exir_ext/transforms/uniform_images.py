"""Resizes an image of one value by broadcasting it."""

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.programs import is_static
from ptekit.exir_ext.transforms.transform import Transform

_FILLS = (aten.full.default, aten.ones.default, aten.zeros.default)
# If all the elements of their first operand are equal, so are those of their result.
_KEEP_UNIFORM = (
    aten._to_copy.default,
    aten.to.dtype,
    aten.unsqueeze.default,
    aten.view.default,
    aten.alias.default,
)


@Transform
def broadcast_uniform_images(editor: Editor) -> None:
    """Replaces a nearest resize of a dynamic fill, such as a detector's default `pixel_mask`, with `expand`.

    No delegate has that resize at dynamic sizes, since it would have to round a quotient as the CPU does.
    """
    for node in editor.calls(aten.upsample_nearest2d.vec):
        image, sizes, _ = arguments(node).values()
        if sizes is None or is_static(node) or not _is_uniform(image):
            continue
        row = editor.call(node, aten.slice.Tensor, image, 2, 0, 1)
        pixel = editor.call(node, aten.slice.Tensor, row, 3, 0, 1)
        editor.replace(node, editor.call(node, aten.expand.default, pixel, [-1, -1, *sizes]))


def _is_uniform(node: Node) -> bool:
    while aten_op(node) in _KEEP_UNIFORM:
        node = first_input(node)
    return aten_op(node) in _FILLS
