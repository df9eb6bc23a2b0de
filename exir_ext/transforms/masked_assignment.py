"""Rewrites assignment through a mask with fixed shapes.

`t[mask] = f(t[mask])` has a size that depends on data, so it would stay on the CPU. Here every position
computes the value that it would get, and `where` keeps those that the mask has chosen.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.data_sizes import data_symbols
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.expressions import Expression, Length, Site
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, family, first_input
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.torch_internals import is_erased

# On integers these fail for a divisor of 0, which a position outside the mask may well hold.
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_BROADCASTS = (aten.expand.default, aten.expand_as.default)


def assign_through_masks(program: ExportedProgram, stays_on_cpu: Callable[[Node], object]) -> None:
    """Rewrites `t[mask] = values` and `masked_scatter`, and asserts that there is a value for each position.

    It must run before the model's assertions become checks, since it adds some and makes others needless.
    A call that stays on the CPU anyway, as one does if its values may be empty, is left as it is.
    """
    calls = [node for node in program.graph.nodes if _is_masked_put(node) or _is_masked_scatter(node)]
    if not calls:
        return
    editor = Editor(program)
    for node in calls:
        if is_erased(node) or stays_on_cpu(node) or data_symbols(node):
            continue
        if _is_masked_put(node):
            _MaskedPut(Site(editor, node)).rewrite()
        else:
            _rewrite_masked_scatter(Site(editor, node))
    editor.commit()


def _sole_mask(node: Node) -> Node | None:
    """Returns the mask of a call that indexes by one mask, and by nothing else."""
    *skipped, last = arguments(node)["indices"]
    return last if last and last.meta["val"].dtype == torch.bool and not any(skipped) else None


def _is_masked_put(node: Node) -> bool:
    return aten_op(node) is aten.index_put.default and _sole_mask(node) is not None


def _is_masked_scatter(node: Node) -> bool:
    return aten_op(node) is aten.masked_scatter.default


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _is_empty(node: Node) -> bool:
    return any(isinstance(size, int) and size == 0 for size in node.meta["val"].shape)


def _are_equal(one: Any, other: Any) -> bool:
    """Says whether two arguments are the same, or are the results of the same calls."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if one is other or not (isinstance(one, Node) and isinstance(other, Node)):
        return type(one) is type(other) and one == other
    is_random = torch.Tag.nondeterministic_seeded in getattr(one.target, "tags", ())
    if one.op != "call_function" or one.target != other.target or is_random:
        return False
    return _are_equal([one.args, [*one.kwargs.items()]], [other.args, [*other.kwargs.items()]])


def _spread(values: Expression, axis: int, flags: Expression) -> tuple[Expression, Expression]:
    """Moves the k-th slice of `values` to the k-th flag that is set. Also returns how many flags are set."""
    counts = flags.to(torch.int64).apply(aten.cumsum.default, 0)
    indices = (counts - 1).apply(aten.clamp.default, 0, (upper_bound(values.value.shape[axis]) or 1) - 1)
    if not isinstance(length := values.size(axis), int):
        indices = indices.apply(aten.minimum.default, _as_tensor(values.site, length) - 1)
    return values.apply(aten.index_select.default, axis % values.rank, indices), counts.slice(0, -1)


def _as_tensor(site: Site, size: Length) -> Expression:
    return site.call(aten.full.default, [1], size, dtype=torch.int64)


def _product(sizes: list[Length]) -> Length:
    total: Length = 1
    for size in sizes:
        total = size if _is_one(total) else total * size
    return total


def _assert(condition: Expression) -> None:
    condition.apply(aten._assert_async.msg, "the mask does not choose as many positions as there are values")


class _MaskedPut:
    """The rewrite of one `index_put`. Its tensors have the mask's axes flattened into one."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._call = site.origin
        self._mask: Any = _sole_mask(self._call)
        self._axis = self._flattened_axis(self._call)
        self._selections: list[Node] = []
        self._dense: dict[Node, Expression] = {}
        self._has_checked_count = False

    def rewrite(self) -> None:
        args = arguments(self._call)
        values = args["values"]
        is_one_value = all(map(_is_one, values.meta["val"].shape))
        is_dense_already = is_one_value and not self._follows_selection(values)
        if is_dense_already or _is_empty(self._mask) or not self._can_be_dense(values):
            return
        x = self._site.read(args["self"])
        old = self._flattened(self._call)
        new = self._for_all_positions(values).to(x.dtype)
        chosen = self._site.read(self._mask).reshape(-1, *[1] * (-1 - self._axis))
        result = (old + new if args["accumulate"] else new).where(chosen, old)
        self._site.substitute(result.reshape(*x.sizes()))
        self._site.editor.erase(self._call)
        for selection in self._selections:
            if not is_erased(selection):
                self._erase_if_only_asserted(selection)

    def _flattened_axis(self, call: Node) -> int:
        """Returns the axis that replaces the mask's in what a call selects, counted from the end."""
        skipped = len(arguments(call)["indices"]) - 1
        return skipped + self._mask.meta["val"].dim() - first_input(call).meta["val"].dim() - 1

    def _flattened(self, call: Node) -> Expression:
        """Returns the tensor that a call indexes, with the mask's axes flattened."""
        x = self._site.read(first_input(call))
        sizes = x.sizes()
        return x.reshape(*sizes[: len(arguments(call)["indices"]) - 1], -1, *sizes[x.rank + self._axis + 1 :])

    def _is_selection(self, node: Node) -> bool:
        if aten_op(node) is not aten.index.Tensor or not _are_equal(_sole_mask(node), self._mask):
            return False
        return self._flattened_axis(node) == self._axis

    def _follows_selection(self, node: Node) -> bool:
        """Says whether a tensor is computed, position by position, from what the mask has selected."""
        if self._is_selection(node):
            return True
        op = aten_op(node)
        if op is aten.linear.default:
            x, *weights = node.all_input_nodes
            keeps_positions_apart = self._axis < -1 and not any(map(data_symbols, weights))
            return keeps_positions_apart and self._follows_selection(x)
        is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ()) or op in CASTS
        return is_pointwise and any(map(self._follows_selection, node.all_input_nodes))

    def _can_be_dense(self, node: Node) -> bool:
        if self._is_selection(node):
            return True
        if not self._follows_selection(node):
            return not (data_symbols(node) or (tensors_of(node) and _is_empty(node)))
        may_fail = family(node) in _DIVISIONS and not node.meta["val"].is_floating_point()
        return not may_fail and all(map(self._can_be_dense, node.all_input_nodes))

    def _for_all_positions(self, node: Node) -> Expression:
        if node not in self._dense:
            self._dense[node] = self._compute_for_all_positions(node)
        return self._dense[node]

    def _compute_for_all_positions(self, node: Node) -> Expression:
        if self._is_selection(node):
            self._selections.append(node)
            return self._flattened(node)
        if self._follows_selection(node) and aten_op(node) is aten.linear.default:
            x, *weights = arguments(node).values()
            return self._site.call(node.target, self._for_all_positions(x).node, *weights)
        if self._follows_selection(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._for_all_positions(x).node)
            return self._site.call(node.target, *args, **kwargs)
        values = self._site.read(node)
        if not tensors_of(node) or values.rank < -self._axis or _is_one(values.value.shape[self._axis]):
            return values
        spread, count = _spread(values, self._axis, self._site.read(self._mask).reshape(-1))
        given = _as_tensor(self._site, values.size(self._axis))
        # A dynamic size may turn out to be 1, and one value is broadcast.
        _assert(
            count.apply(aten.eq.Tensor, given).apply(aten.logical_or.default, given.apply(aten.eq.Scalar, 1))
        )
        self._has_checked_count = True
        return spread

    def _erase_if_only_asserted(self, selection: Node) -> None:
        """Erases a selection that is left only for what tracing has asserted of its size."""
        dependents = [selection]
        for node in dependents:
            dependents += [user for user in node.users if user not in dependents]
        assertions = [node for node in dependents if not node.users]
        if all(map(self._is_needless, assertions)):
            for assertion in assertions:
                self._site.editor.erase(assertion)

    def _is_needless(self, assertion: Node) -> bool:
        if aten_op(assertion) is not aten._assert_scalar.default:
            return aten_op(assertion) is aten._assert_tensor_metadata.default
        if self._has_checked_count:
            return True
        condition = first_input(assertion)
        if condition.target is operator.eq:
            return all(map(data_symbols, condition.all_input_nodes))
        limit: Any = map_arg(condition.args[-1], lambda node: node.meta["val"])
        if condition.target is operator.le:
            return statically_known_true(limit >= self._mask.meta["val"].numel())
        return condition.target is operator.ge and statically_known_true(limit <= 0)


def _rewrite_masked_scatter(site: Site) -> None:
    """Scatters whole rows where the mask is the same along the last axes, as it is for embeddings."""
    args = site.arguments()
    x, mask, source = args["self"], args["mask"], args["source"]
    if any(_is_empty(operand) or data_symbols(operand) for operand in site.origin.all_input_nodes):
        return
    # Shapes are compared as text, since comparing SymInts would add guards.
    if str(x.value.shape) != str(site.origin.meta["val"].shape):
        return
    while aten_op(mask.node) in _BROADCASTS or (
        aten_op(mask.node) in CASTS and _is_mask(first_input(mask.node))
    ):
        mask = site.read(first_input(mask.node))
    mask = mask.reshape(*[1] * (x.rank - mask.rank), *mask.sizes())
    # The axes from this one on make a row.
    split = x.rank
    while split and _is_one(mask.value.shape[split - 1]):
        if not statically_known_true(source.value.numel() % math.prod(x.value.shape[split - 1 :]) == 0):
            break
        split -= 1
    sizes = x.sizes()
    flags = mask.apply(aten.expand.default, [*sizes[:split], *[1] * (x.rank - split)])
    rows = source.reshape(-1, _product(sizes[split:]))
    spread, count = _spread(rows, 0, flags.reshape(-1))
    _assert(count.apply(aten.le.Tensor, _as_tensor(site, rows.size(0))))
    site.substitute(spread.reshape(*sizes).where(flags, x))
    site.editor.erase(site.origin)


def _is_mask(node: Node) -> bool:
    return node.meta["val"].dtype == torch.bool
