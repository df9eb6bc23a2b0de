"""The user's allow and block lists, by operator and by module."""

from collections.abc import Iterable, Sequence

from torch._ops import OpOverload
from torch.fx import Graph, Node

from ptekit.exir_ext.encodings.operators import is_small_weight
from ptekit.exir_ext.graph.decompose import definition
from ptekit.exir_ext.graph.editor import PINNED
from ptekit.exir_ext.graph.operators import aten, aten_op, find_operator, operator_name
from ptekit.exir_ext.graph.programs import depends_on_data
from ptekit.exir_ext.graph.provenance import ancestor_operators, modules
from ptekit.exir_ext.options import Options


def objection(node: Node, options: Options) -> str | None:
    """Why the lists keep a call on the CPU, if they do."""
    if not isinstance(aten_op(node), OpOverload) or is_small_weight(node):
        return None
    if listed := listed_module(node, options.nn_module_blocklist):
        return f"nn_module_blocklist has {listed}"
    if options.nn_module_allowlist is not None and not listed_module(node, options.nn_module_allowlist):
        return "its module is not in nn_module_allowlist"
    if not options.operator_blocklist and options.operator_allowlist is None:
        return None

    # Whether `linear` is still whole or already an `addmm` depends on the flow, so both names count.
    names, pieces = _names(node), _pieces(node)
    if listed := _listed_operator([*names, *pieces], options.operator_blocklist):
        return f"operator_blocklist has {listed}"
    allowed = options.operator_allowlist
    if allowed is None or _listed_operator(names, allowed):
        return None
    if pieces and all(_listed_operator([piece], allowed) for piece in pieces):
        return None
    return "it is not in operator_allowlist"


def pin_listed(graph: Graph, options: Options) -> None:
    """Shields the calls that the lists keep on the CPU from being fused into others."""
    for node in graph.nodes:
        if objection(node, options):
            node.meta[PINNED] = True


def unmatched_modules(graphs: Iterable[Graph], options: Options) -> list[str]:
    """The listed modules that the model does not have, which are likely typing mistakes."""
    unmatched = list(options.named_modules)
    for node in (node for graph in graphs for node in graph.nodes):
        unmatched = [entry for entry in unmatched if not listed_module(node, [entry])]
    return unmatched


def _names(node: Node) -> list[str]:
    ancestors = (find_operator(name) for name in ancestor_operators(node))
    return [operator_name(op) for op in (aten_op(node), *ancestors) if op is not None]


def _pieces(node: Node) -> list[str]:
    """The operators that a call comes down to, apart from those that only move data."""
    traced = None if depends_on_data(node) else definition(node, fully=True)
    ops = [aten_op(piece) for piece in traced.graph.nodes] if traced else []
    return [
        str(op) for op in ops if isinstance(op, OpOverload) and not (op.is_view or op is aten.clone.default)
    ]


def _listed_operator(names: Sequence[str], entries: Sequence[str]) -> str | None:
    return next((entry for entry in entries for name in names if _is_within(name, entry)), None)


def listed_module(node: Node, entries: Sequence[str]) -> str | None:
    for entry in entries:
        for path, kind in modules(node):
            if _is_within(path, entry) or kind == entry or kind.endswith(f".{entry}"):
                return entry
    return None


def _is_within(dotted: str, prefix: str) -> bool:
    return dotted == prefix or dotted.startswith(f"{prefix}.")
