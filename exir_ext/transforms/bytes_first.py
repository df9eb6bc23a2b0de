"""Moves the cast of a uint8 image to float32 ahead of the calls that rearrange it."""

import torch

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, aten, first_input
from ptekit.exir_ext.transforms.transform import Transform
from ptekit.exir_ext.transforms.views import RESHAPES

_MOVES = (
    *RESHAPES,
    *(aten.permute.default, aten.transpose.int, aten.slice.Tensor, aten.select.int, aten.flip.default),
    *(aten.index.Tensor, aten.index_select.default, aten.expand.default),
    *(aten.contiguous.default, aten.clone.default),
)
# These operators may give float32 from uint8.
_WIDENING = (*CASTS, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@Transform
def widen_bytes_first(editor: Editor) -> None:
    """Casts a uint8 tensor to float32 before it is rearranged, where the model does so afterwards."""
    if editor.program.dialect == "EDGE":
        return
    for user in editor.calls(*_WIDENING):
        moves = []
        x = first_input(user)
        while editor.is_call(x, *_MOVES) and x.meta["val"].dtype == torch.uint8:
            moves.append(x)
            x = first_input(x)
        if moves and user.meta["val"].dtype == torch.float32 and x not in editor.constants:
            x = editor.call(moves[-1], aten._to_copy.default, x, dtype=torch.float32)
            for move in reversed(moves):
                x = editor.call(move, move.target, x, *move.args[1:], **move.kwargs)
            user.replace_input_with(moves[0], x)
