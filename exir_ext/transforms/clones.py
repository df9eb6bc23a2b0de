"""Removes the clones that have no observable effect."""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, may_alias_input
from ptekit.exir_ext.transforms.transform import Transform

# These operators address storage, so they can tell a copy from its source.
_STORAGE_READERS = (aten.as_strided.default, aten.as_strided_scatter.default)


@Transform
def remove_clones(editor: Editor) -> None:
    """Removes the clones that nothing can observe.

    A clone stays if it changes strides, or if an output would otherwise share memory with an input, a weight
    or another output.
    """
    observed = _observed(editor)
    for clone in editor.calls(aten.clone.default):
        source = first_input(clone)
        is_private = len(source.users) == 1 and not may_alias_input(source)
        if _have_same_strides(clone, source) and (is_private or clone not in observed):
            editor.replace(clone, source)


def _have_same_strides(one: Node, other: Node) -> bool:
    return statically_known_true(sym_eq(one.meta["val"].stride(), other.meta["val"].stride()))


def _observed(editor: Editor) -> set[Node]:
    """Returns the nodes whose memory, and not only their value, the caller or `as_strided` can see."""
    observed: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        is_observed_alias = node in observed and may_alias_input(node)
        if is_observed_alias or node.op == "output" or aten_op(node) in _STORAGE_READERS:
            observed.update(node.all_input_nodes)
    return observed
