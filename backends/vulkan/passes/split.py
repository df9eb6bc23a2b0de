"""Makes each call fit the target, by computing it in pieces. A graph that fits is left as it is."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Joined, Operand, State, SymInt, Value, Weight
from ptekit.backends.vulkan.ir.graph import argument_key, drop_unused_calls, substituted, substituted_args
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kernel import plain_sizes
from ptekit.backends.vulkan.kernels.kv_cache import ROTARY
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, COPY, EMBEDDING, GATHER, SLICE, SPLIT
from ptekit.backends.vulkan.splitting.choice import CutChooser, Split
from ptekit.backends.vulkan.splitting.cut import Cut
from ptekit.backends.vulkan.splitting.decompositions import DECOMPOSITIONS, table_rows_per_piece
from ptekit.backends.vulkan.splitting.limits import fits
from ptekit.backends.vulkan.splitting.pieces import Cutter, joined
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.sizes import Dynamic, Size, bound
from ptekit.exir_ext.verdict import Refusal, require

# An operator is refused if splitting it would take more calls than this.
_MOST_CALLS = 20_000
_UNLIMITED_WORK_GROUPS = 2**32


def split_to_fit(graph: Graph, target: Target) -> None:
    if all(fits(call, target) for call in graph.calls):
        return
    splitter = _Splitter(graph, target)
    for call in graph.calls:
        try:
            splitter.replay(call)
        except Refusal as refusal:
            raise PtekitError(f"cannot fit {call.name} to the target {target.name}: {refusal}") from None
    graph.outputs = splitter.whole(substituted(graph.outputs, splitter.replacements))
    graph.calls = splitter.graph.calls
    drop_unused_calls(graph)


def require_splittable(graph: Graph, target: Target) -> None:
    """Raises a Refusal unless every call fits the target, whole or in pieces."""
    if not all(fits(call, target) for call in graph.calls):
        splitter = _Splitter(graph, target, most_calls=_MOST_CALLS)
        for call in graph.calls:
            splitter.replay(call)


def can_split(call: Call, target: Target) -> bool:
    """Says whether the call fits the target, whole or in pieces."""
    inputs = [value for value in call.reads() if not isinstance(value, Weight)]
    try:
        require_splittable(Graph(inputs, [call]), target)
    except Refusal:
        return False
    return True


class _Splitter(Cutter):
    """Rebuilds a graph from calls that fit. A result stays in pieces until a call needs it whole."""

    def __init__(self, graph: Graph, target: Target, most_calls: float = math.inf) -> None:
        super().__init__(target)
        # The new value for each old value whose call has been replaced.
        self.replacements: dict[Value, Value] = {}
        self._most_calls = most_calls
        tables = (call.args["table"] for call in graph.calls if call.name == EMBEDDING)
        self._split_table_shapes = {
            table.shape for table in tables if table_rows_per_piece(table, target) < table.shape[0]
        }
        for value in graph.inputs:
            self.learn_sizes(value)

    def replay(self, call: Call) -> None:
        args = substituted_args(call, self.replacements)
        reads_pieces = any(isinstance(value, Joined) for value in replace(call, args=args).reads())
        is_unchanged = not reads_pieces and fits(call, self.target) and not self._may_be_tied(call.name, args)
        self.debug_handles = call.debug_handles
        if is_unchanged or call.written_state() or call.name in (ROTARY, SPLIT):
            self.adopt(replace(call, args={name: self.whole(arg) for name, arg in args.items()}))
            return
        old = call.results[0]
        if isinstance(old, SymInt):
            # The call measures a tensor that is now in pieces.
            size = args["x"].shape[args["axis"]]
            self.replacements[old] = self.at_run_time(size)
            self._equate(old.size, size)
            return
        new = self.call(call.name, *map(plain_sizes, args.values()), dtype=old.dtype)
        for old_size, new_size in zip(old.shape, new.shape, strict=True):
            self._equate(old_size, new_size)
        new.shape = old.shape
        self.replacements[old] = new

    def call(self, name: str, *args: Any, dtype: torch.dtype | None = None) -> Any:
        """Calls a kernel, in as many pieces as the target needs. The result may be `Joined`."""
        require(len(self.graph.calls) <= self._most_calls, "it would take too many pieces to fit the target")
        named_args = KERNELS[name].bind(*args)
        result_dtype = dtype or KERNELS[name].result_dtypes(named_args)[0]
        return self._once(
            (name, result_dtype, argument_key([*args])),
            lambda: self.cast(self._call_in_pieces(name, named_args, result_dtype), result_dtype),
        )

    def _equate(self, old_size: Size, new_size: Size) -> None:
        """Makes a size known under its old formula, which is PyTorch's and the one that later calls use."""
        if isinstance(old_size, Dynamic) and not self.knows(old_size):
            self.name_size(old_size, self.at_run_time(new_size))

    def _call_in_pieces(self, name: str, args: dict[str, Any], dtype: torch.dtype) -> Operand:
        chooser = CutChooser(KERNELS[name], dtype, self.target)
        split = self._split_like_table(args) if self._may_be_tied(name, args) else chooser.best_split(args)
        fits_whole = split is not None and split.cut is None
        if (name == SLICE or not fits_whole) and (result := self._without_a_call(name, args)):
            return result
        if split is None:
            if name in DECOMPOSITIONS:
                return DECOMPOSITIONS[name](self, *args.values())
            _require_tolerable(chooser, args)
        if split is None or split.cut is None:
            return self.emit(name, *args.values(), dtype=dtype)
        pieces = []
        for start, stop in pairwise(split.edges):
            piece_args = split.cut.arguments(args, self.cut, start, stop)
            pieces.append(self.call(name, *piece_args.values(), dtype=dtype))
        return split.cut.result(self, pieces, split.edges)

    def _without_a_call(self, name: str, args: dict[str, Any]) -> Operand | None:
        """Slices or concatenates along a static axis by choosing or listing pieces, if that is possible."""
        if name == CAT and all(isinstance(part.shape[args["axis"]], int) for part in args["parts"]):
            # State is copied, because it may change before the parts are read.
            parts = [self.emit(COPY, x, None) if isinstance(x, State) else x for x in args["parts"]]
            return joined(parts, args["axis"])
        if name == SLICE and isinstance(args["x"], Joined):
            x, axis, start, end, step = args.values()
            if step == 1 and all(isinstance(number, int | None) for number in (start, end, x.shape[axis])):
                start, end, _ = slice(start, end).indices(bound(x.shape[axis]))
                return self.cut(x, axis, start, end)
        return None

    def _may_be_tied(self, name: str, args: dict[str, Any]) -> bool:
        """Says whether the call is a linear layer whose weight has the shape of a table that is split."""
        return name == LINEAR and args["weight"].shape in self._split_table_shapes

    def _split_like_table(self, args: dict[str, Any]) -> Split:
        """Cuts a linear layer where an embedding's table is cut, so that a file holds each piece once."""
        rows = args["weight"].shape[0]
        edges = (*range(0, rows, table_rows_per_piece(args["weight"], self.target)), rows)
        cut = Cut(rows, {"weight": 0, "bias": 0}, axis=args["x"].rank - 1)
        return Split(cost=0, cut=cut, edges=edges)


def _require_tolerable(chooser: CutChooser, args: dict[str, Any]) -> None:
    """Refuses a call that cannot be made to fit, apart from two excesses that are only reported.

    Those are too many work groups, and too large a buffer to gather from.
    """
    kernel = chooser.kernel
    target = replace(chooser.target, work_groups=_UNLIMITED_WORK_GROUPS)
    for feature in kernel.features - target.features:
        raise Refusal(f"{kernel.name} needs {feature.value}, which the target lacks")
    if kernel.name != GATHER and replace(chooser, target=target).excess(args):
        shapes = " and ".join(str(list(x.bounds)) for _, x in kernel.operands(args))
        raise Refusal(f"{shapes}: too large for the target, however {kernel.name} is split")
