"""Applies the user's allowlists and blocklists of operators and of modules."""

from collections.abc import Iterable, Sequence

from torch._ops import OpOverload
from torch.fx import Graph, Node

from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.graph.decompose import decomposition_of
from ptekit.exir_ext.graph.editor import PINNED
from ptekit.exir_ext.graph.operators import aten, aten_op, find_operator, operator_name
from ptekit.exir_ext.graph.programs import depends_on_data
from ptekit.exir_ext.graph.provenance import ancestor_operators, modules
from ptekit.exir_ext.options import Options


def blocked_by_lists(node: Node, options: Options) -> str | None:
    """Returns why the lists keep a call on the CPU, or None if they allow it."""
    if not isinstance(aten_op(node), OpOverload) or is_quantized_weight(node):
        return None
    if listed := listed_module(node, options.nn_module_blocklist):
        return f"nn_module_blocklist has {listed}"
    if options.nn_module_allowlist is not None and not listed_module(node, options.nn_module_allowlist):
        return "its module is not in nn_module_allowlist"
    if not options.operator_blocklist and options.operator_allowlist is None:
        return None

    # Whether a `linear` is intact or already decomposed to `addmm` depends on the flow, so both names count.
    names = _names(node)
    parts = _decomposed_operators(node)
    if listed := _listed_operator([*names, *parts], options.operator_blocklist):
        return f"operator_blocklist has {listed}"
    allowed = options.operator_allowlist
    if allowed is None or _listed_operator(names, allowed):
        return None
    if parts and all(_listed_operator([part], allowed) for part in parts):
        return None
    return "it is not in operator_allowlist"


def pin_listed(graph: Graph, options: Options) -> None:
    """Protects the calls that the lists keep on the CPU from being fused into other calls."""
    for node in graph.nodes:
        if blocked_by_lists(node, options):
            node.meta[PINNED] = True


def unmatched_modules(graphs: Iterable[Graph], options: Options) -> list[str]:
    """Returns the listed modules that the model does not have, which are likely typing mistakes."""
    unmatched = list(options.named_modules)
    for node in (node for graph in graphs for node in graph.nodes):
        unmatched = [entry for entry in unmatched if not listed_module(node, [entry])]
    return unmatched


def _names(node: Node) -> list[str]:
    """Returns the names of a call's operator, and of the operators that it was decomposed from."""
    ancestors = (find_operator(name) for name in ancestor_operators(node))
    return [operator_name(op) for op in (aten_op(node), *ancestors) if op is not None]


def _decomposed_operators(node: Node) -> list[str]:
    """Returns the operators of a call's full decomposition, apart from those that only move data."""
    traced = None if depends_on_data(node) else decomposition_of(node, fully=True)
    ops = [aten_op(part) for part in traced.graph.nodes] if traced else []
    return [
        str(op) for op in ops if isinstance(op, OpOverload) and not (op.is_view or op is aten.clone.default)
    ]


def _listed_operator(names: Sequence[str], entries: Sequence[str]) -> str | None:
    return next((entry for entry in entries for name in names if _is_within(name, entry)), None)


def listed_module(node: Node, entries: Sequence[str]) -> str | None:
    """Returns the first entry that names a module around a call, by its path or by its class."""
    for entry in entries:
        for path, class_name in modules(node):
            if _is_within(path, entry) or class_name == entry or class_name.endswith(f".{entry}"):
                return entry
    return None


def _is_within(dotted: str, prefix: str) -> bool:
    return dotted == prefix or dotted.startswith(f"{prefix}.")
