"""Decides which calls on data-dependent sizes a delegate may take, given that such a size may be 0.

GPU runtimes get empty tensors wrong, so a delegate never sees one. If a size turns out to be 0, the delegate
runs at size 1, on zeros, and its results are cropped. That is right for each call whose results would have
been empty anyway. A call that makes something out of nothing, such as a sum, stays on the CPU.
"""

from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ptekit.exir_ext.graph.data_sizes import data_symbols, is_source, symbolic_sizes
from ptekit.exir_ext.graph.operators import is_getitem
from ptekit.exir_ext.graph.programs import tensors_around, tensors_of
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.torch_internals import ValueRanges, bound_sympy, environment_of

# A case in which a tensor is empty: the one where all of these symbols are 0.
EmptyCase: TypeAlias = tuple[sympy.Symbol, ...]

_MAY_BE_EMPTY = "a tensor may be empty, and its result then is not (torch._check(n >= 1) avoids it)"


def reason_to_refuse(node: Node) -> str | None:
    """Returns why no delegate may take a call that meets a data-dependent size or number, if none may."""
    if is_source(node):
        return "what it gives depends on the values in a tensor, so the CPU must read them"
    if not tensors_of(node):
        return "the CPU computes the numbers that depend on data"
    for size in (size for value in (node, *node.all_input_nodes) for size in symbolic_sizes(value)):
        if not free_unbacked_symbols(size.node.expr):
            continue
        if not (isinstance(size, torch.SymInt) and is_bounded(size) and _least(size) >= 0):
            return "a number depends on data, and may be negative or has no upper bound"
    for size in _data_sizes(tensors_around(node)):
        if not _is_empty_only_in_its_cases(size):
            return "a tensor may be empty (a larger lower bound in torch._check avoids it)"
    if not all(_gives_nothing(node, case) for case in empty_cases([node])):
        return _MAY_BE_EMPTY
    return None


def empty_cases(nodes: Iterable[Node]) -> list[EmptyCase]:
    """Lists the cases in which any of these calls meets an empty tensor."""
    sizes = (size for node in nodes for size in _data_sizes(tensors_around(node)))
    return list(dict.fromkeys(case for size in sizes for case in _cases_of(size)))


def split_by_emptiness(partition: list[Node], followers: Container[Node]) -> list[list[Node]]:
    """Cuts a partition in which one call needs a size raised from 0 to 1, and another needs it as it is.

    The calls that would give nothing run last, since only calls like them use their results.
    """
    calls = [node for node in partition if not is_getitem(node)]
    for case in empty_cases(calls):
        affected = {node for node in calls if not data_symbols(node, *node.all_input_nodes).isdisjoint(case)}
        last = {node for node in affected if _gives_nothing(node, case)}
        if not last or last == affected:
            continue
        for node in partition:
            if not last.isdisjoint(node.all_input_nodes):
                last.add(node)
        last |= {node for node in partition if node in followers and not last.isdisjoint(node.users)}
        parts = [node for node in partition if node not in last], [node for node in partition if node in last]
        if all(parts):
            return [piece for part in parts for piece in split_by_emptiness(part, followers)]
    return [partition]


def _data_sizes(tensors: Iterable[torch.Tensor]) -> list[Any]:
    sizes: Iterable[Any] = (
        size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)
    )
    return [size for size in sizes if free_unbacked_symbols(size.node.expr)]


def _least(size: Any, raised: Iterable[sympy.Symbol] = ()) -> Any:
    """Returns a lower bound on a size, given that the `raised` symbols are at least 1."""
    known = environment_of(size).var_to_range
    ranges = {symbol: known[symbol] for symbol in size.node.expr.free_symbols}
    ranges |= {symbol: ValueRanges(1, max(ranges[symbol].upper, 1)) for symbol in raised}
    return bound_sympy(size.node.expr, ranges).lower


def _cases_of(size: Any) -> list[EmptyCase]:
    """Returns a case for each symbol of a product such as `n * m`, and just one for a sum, as `n + m`."""
    ranges = environment_of(size).var_to_range
    symbols = sorted(free_unbacked_symbols(size.node.expr), key=str)
    may_be_zero = tuple(symbol for symbol in symbols if ranges[symbol].lower == 0)
    alone: list[EmptyCase] = [(symbol,) for symbol in may_be_zero if _is_zero(size, (symbol,))]
    return alone or ([may_be_zero] if may_be_zero and _is_zero(size, may_be_zero) else [])


def _is_empty_only_in_its_cases(size: Any) -> bool:
    cases = _cases_of(size)
    if len(cases) == 1:
        return all(_least(size, [symbol]) >= 1 for symbol in cases[0])
    return bool(_least(size, [symbol for (symbol,) in cases]) >= 1)


def _is_zero(size: Any, case: EmptyCase) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.xreplace(dict.fromkeys(case, sympy.S.Zero)) == 0


def _gives_nothing(node: Node, case: EmptyCase) -> bool:
    """Says whether all the results of a call that are used are empty in this case."""
    results = [user for user in node.users if is_getitem(user) and user.users] or [node]
    tensors = [tensor for result in results for tensor in tensors_of(result)]
    return bool(tensors) and all(any(_is_zero(size, case) for size in tensor.shape) for tensor in tensors)
