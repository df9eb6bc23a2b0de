from ptekit.exir_ext.graph.editor import Editor, is_removable
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def drop_dead_code(editor: Editor) -> None:
    """Drops the calls and the weights that nothing reads. Inputs and mutated buffers stay."""
    for node in reversed(list(editor.graph.nodes)):
        # A check of dtype and device has been settled by tracing, yet would keep its tensor alive.
        settled = aten_op(node) is aten._assert_tensor_metadata.default
        if (
            not is_erased(node)
            and not node.users
            and (settled or is_removable(node) or node in editor.constants)
        ):
            editor.erase(node)
