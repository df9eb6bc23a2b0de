"""Checks on indices, which a GPU would follow out of its tensor without a word.

An index that is proved to be in range needs none. One that is an input is checked before the delegates.
One that the model computes is clamped where it is used, and is checked after them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import Checklist, holder_of_elements, input_position
from ptekit.exir_ext.checks.extents import Extent, extent_of, formula_of
from ptekit.exir_ext.checks.kinds import Holds, Indexes
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import written_placeholders
from ptekit.exir_ext.graph.decompose import definition, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, display_name, set_arguments
from ptekit.exir_ext.graph.provenance import file_and_line, source_line
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.intervals.analysis import Intervals
from ptekit.exir_ext.intervals.interval import Interval, is_integer

# These take `index` along `dim`.
_ALONG_AN_AXIS = {
    *("gather", "index_select", "index_copy", "index_add", "index_reduce", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
# These take a list of `indices`, one for each leading axis.
_BY_LISTS = {"index", "index_put"}
# In PyTorch, only these count a negative index from the end.
_FROM_THE_END = {*_BY_LISTS, "index_fill", "take", "put"}
_NAMES_OF_INDICES = ("index", "indices", "target")
# The dtypes that the runtime's kernels take as indices.
_CHECKABLE = (torch.int64, torch.int32)


@dataclass(frozen=True)
class _Use:
    call: Node
    index: Node
    length: int | torch.SymInt
    may_be_negative: bool

    @property
    def widest(self) -> Interval:
        """The indices that are valid where the axis is at its longest."""
        longest = upper_bound(self.length) or 0
        return Interval(-longest if self.may_be_negative else 0, longest - 1)

    def describe(self) -> str:
        line = file_and_line(source_line(self.call))
        return display_name(aten_op(self.call)) + (f" at {line}" if line else "")


def check_indices(editor: Editor, checklist: Checklist, may_be_delegated: Callable[[Node], bool]) -> None:
    """A CPU kernel checks its own indices, so the calls that a delegate may take are what matters.

    In a method with state, the inputs of the others are checked too, before any of that state has changed.
    """
    _expose_indexing(editor, may_be_delegated)
    has_state = bool(written_placeholders(editor.program))
    uses = [use for node in editor.graph.nodes for use in _uses(node) if has_state or may_be_delegated(node)]
    unchecked = [use for use in uses if not _check_as_input(editor, checklist, use)]
    computed = [use for use in unchecked if may_be_delegated(use.call)]
    if not computed:
        return
    intervals = Intervals(editor.constants, checklist.domain)
    for position, node in enumerate(programs.user_inputs(editor.program)):
        if position in checklist.input_intervals:
            intervals.assume(node, checklist.input_intervals[position])
    for node in editor.graph.nodes:
        if is_integer(node.meta.get("val")):
            intervals(node)
    for use in computed:
        shortest = intervals.of_size(use.length).low
        if not intervals(use.index) <= Interval(-shortest if use.may_be_negative else 0, shortest - 1):
            _check_as_computed(editor, checklist, use)


def _expose_indexing(editor: Editor, may_be_delegated: Callable[[Node], bool]) -> None:
    """Decomposes the operators that index on the way to something else, as a loss does by its target."""
    for node in list(editor.graph.nodes):
        if hasattr(aten_op(node), "overloadpacket") and not any(_uses(node)):
            indices = (arguments(node).get(name) for name in _NAMES_OF_INDICES)
            has_indices = any(isinstance(each, Node) and is_integer(each.meta["val"]) for each in indices)
            if has_indices and may_be_delegated(node) and not programs.depends_on_data(node):
                traced = definition(node, fully=True)
                if traced and any(any(_uses(piece)) for piece in traced.graph.nodes):
                    inline(editor, node, traced)


def _uses(node: Node) -> Iterator[_Use]:
    op = aten_op(node)
    if getattr(op, "namespace", None) != "aten":
        return
    name = op.overloadpacket.__name__
    for index, length in _indices_and_lengths(name, node):
        if isinstance(index, Node) and is_integer(index.meta["val"]):
            yield _Use(node, index, length, name in _FROM_THE_END)


def _indices_and_lengths(name: str, node: Node) -> Iterator[tuple[Any, Any]]:
    if name == "embedding":
        yield arguments(node)["indices"], arguments(node)["weight"].meta["val"].shape[0]
    elif name == "one_hot":
        yield arguments(node)["self"], node.meta["val"].shape[-1]
    elif name in ("take", "put"):
        yield arguments(node)["index"], arguments(node)["self"].meta["val"].numel()
    elif name in _ALONG_AN_AXIS:
        args = arguments(node)
        yield args["index"], (args["self"].meta["val"].shape or [1])[args["dim"]]
    elif name in _BY_LISTS:
        args = arguments(node)
        axis = 0
        for index in args["indices"]:
            yield index, args["self"].meta["val"].shape[axis]
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            axis += index.meta["val"].dim() if is_mask else 1


def _check_as_input(editor: Editor, checklist: Checklist, use: _Use) -> bool:
    """Proves a use right, or checks it before the delegates. Returns False if it can do neither."""
    length = formula_of(use.length)
    if not checklist.knows(length):
        return False
    extent = extent_of(editor, checklist, use.index)
    if extent and _check_ends(editor, checklist, use, extent):
        return True
    holder = holder_of_elements(use.index)
    position = input_position(editor, holder)
    if position is None or holder.meta["val"].dtype not in _CHECKABLE:
        return False
    _check_elements(editor, checklist, use, holder, f"each element of {holder.name}")
    checklist.input_intervals[position] = use.widest & checklist.input_intervals.get(position, use.widest)
    return True


def _check_ends(editor: Editor, checklist: Checklist, use: _Use, extent: Extent) -> bool:
    length = formula_of(use.length)
    conditions = (extent.low >= (-length if use.may_be_negative else 0), extent.high < length)
    unproved = [condition for condition in conditions if not checklist.domain.proves(condition)]
    if unproved and not extent.is_reached:
        return False
    for condition in unproved:
        requirement = f"{checklist.in_words(editor.program, condition)}, for the indices of {use.describe()}"
        checklist.add(Holds(checklist.term(condition), requirement))
    return True


def _check_as_computed(editor: Editor, checklist: Checklist, use: _Use) -> None:
    if not checklist.knows(formula_of(use.length)):
        # A length that depends on data keeps the call on the CPU.
        return
    holder = holder_of_elements(use.index)
    _check_elements(
        editor, checklist, use, holder if holder.meta["val"].dtype in _CHECKABLE else use.index, "each index"
    )
    safe = editor.call(use.call, aten.clamp.default, use.index, use.widest.low, use.widest.high)
    _replace_index(use, safe)


def _replace_index(use: _Use, safe: Node) -> None:
    """One tensor may be the values too, or index two axes. Its first use as an index is the one replaced."""
    args = arguments(use.call)
    if isinstance(indices := args.get("indices"), list | tuple):
        position = list(indices).index(use.index)
        set_arguments(use.call, indices=[*indices[:position], safe, *indices[position + 1 :]])
    else:
        set_arguments(use.call, **{next(name for name in ("index", "indices", "self") if name in args): safe})


def _check_elements(editor: Editor, checklist: Checklist, use: _Use, tensor: Node, subject: str) -> None:
    length = formula_of(use.length)
    low, high = (
        checklist.in_words(editor.program, end)
        for end in (-length if use.may_be_negative else sympy.Integer(0), length - 1)
    )
    requirement = f"{subject} is from {low} to {high}, for {use.describe()}"
    checklist.add(
        Indexes(checklist.source(editor, tensor), checklist.term(length), use.may_be_negative, requirement)
    )
