"""Makes each call fit the target, by computing it in pieces. A graph that fits is left as it is."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Joined, Operand, State, SymInt, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, identity, substituted
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kernel import plain_sizes
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, COPY, EMBEDDING, GATHER, SLICE, SPLIT
from ptekit.backends.vulkan.kernels.state import ROTARY
from ptekit.backends.vulkan.splitting.choice import Plan, Sizing
from ptekit.backends.vulkan.splitting.cut import Cut
from ptekit.backends.vulkan.splitting.pieces import Cutter, joined
from ptekit.backends.vulkan.splitting.rewrites import REWRITES, rows_in_a_piece
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.sizes import Dynamic, Size, bound
from ptekit.exir_ext.verdict import Refusal, require

# For one call of the graph.
_MOST_CALLS = 20_000


def split_to_fit(graph: Graph, target: Target) -> None:
    if all(_fits(call, target) for call in graph.calls):
        return
    splitter = _Splitter(graph, target)
    for call in graph.calls:
        try:
            splitter.replay(call)
        except Refusal as refusal:
            raise PtekitError(f"cannot fit {call.name} to the target {target.name}: {refusal}") from None
    graph.outputs = splitter.whole(substituted(graph.outputs, splitter.values))
    graph.calls = splitter.graph.calls
    drop_unused_calls(graph)


def require_splittable(graph: Graph, target: Target) -> None:
    if not all(_fits(call, target) for call in graph.calls):
        splitter = _Splitter(graph, target, most_calls=_MOST_CALLS)
        for call in graph.calls:
            splitter.replay(call)


def can_split(call: Call, target: Target) -> bool:
    inputs = [read for read in call.reads() if not isinstance(read, Weight)]
    try:
        require_splittable(Graph(inputs, [call]), target)
    except Refusal:
        return False
    return True


def _fits(call: Call, target: Target) -> bool:
    return not call.tensor_results or KERNELS[call.name].fits(call.args, call.tensor_results, target)


class _Splitter(Cutter):
    def __init__(self, graph: Graph, target: Target, most_calls: float = math.inf) -> None:
        super().__init__(target)
        # What stands for each value of the old graph that is not kept.
        self.values: dict[Any, Any] = {}
        self._most_calls = most_calls
        tables = (call.args["table"] for call in graph.calls if call.name == EMBEDDING)
        self._table_shapes = {
            table.shape for table in tables if rows_in_a_piece(table, target) < table.shape[0]
        }
        for value in graph.inputs:
            self.learn_sizes(value)

    def replay(self, call: Call) -> None:
        args = {name: substituted(arg, self.values) for name, arg in call.args.items()}
        is_whole = not any(isinstance(read, Joined) for read in replace(call, args=args).reads())
        stays = is_whole and _fits(call, self.target) and not self._is_tied(call.name, args)
        self.debug_handles = call.debug_handles
        if stays or call.written_state() or call.name in (ROTARY, SPLIT):
            self.adopt(replace(call, args={name: self.whole(arg) for name, arg in args.items()}))
        elif isinstance(old := call.results[0], SymInt):
            self.values[old] = self.at_run_time(size := args["x"].shape[args["axis"]])
            self._equate(old.size, size)
        else:
            self.values[old] = new = self.call(call.name, *map(plain_sizes, args.values()), dtype=old.dtype)
            for theirs, ours in zip(old.shape, new.shape, strict=True):
                self._equate(theirs, ours)
            new.shape = old.shape

    def call(self, name: str, *given: Any, dtype: torch.dtype | None = None) -> Any:
        require(len(self.graph.calls) <= self._most_calls, "it would take too many pieces to fit the target")
        args = KERNELS[name].bind(*given)
        wanted = dtype or KERNELS[name].result_dtypes(args)[0]
        return self._once(
            (name, wanted, identity([*given])), lambda: self.cast(self._fitted(name, args, wanted), wanted)
        )

    def _equate(self, theirs: Size, ours: Size) -> None:
        """Later calls know a size by PyTorch's formula."""
        if isinstance(theirs, Dynamic) and not self.knows(theirs):
            self.name_size(theirs, self.at_run_time(ours))

    def _fitted(self, name: str, args: dict[str, Any], dtype: torch.dtype) -> Operand:
        sizing = Sizing(KERNELS[name], dtype, self.target)
        plan = self._as_its_table(args) if self._is_tied(name, args) else sizing.best_plan(args)
        fits_whole = plan and not plan.cut
        if (name == SLICE or not fits_whole) and (free := self._without_a_call(name, args)):
            return free
        if plan and plan.cut:
            stretches = (plan.cut.arguments(args, self.cut, *ends) for ends in pairwise(plan.edges))
            pieces = [self.call(name, *each.values(), dtype=dtype) for each in stretches]
            return plan.cut.result(self, pieces, plan.edges)
        if not plan and name in REWRITES:
            return REWRITES[name](self, *args.values())
        if not plan:
            _require_tolerable(sizing, args)
        return self.emit(name, *args.values(), dtype=dtype)

    def _without_a_call(self, name: str, args: dict[str, Any]) -> Operand | None:
        """Along an axis of fixed size, to slice is to choose parts and to join is to list them."""
        if name == CAT and all(isinstance(part.shape[args["axis"]], int) for part in args["parts"]):
            # State may change before the parts are read.
            parts = [self.emit(COPY, x, None) if isinstance(x, State) else x for x in args["parts"]]
            return joined(parts, args["axis"])
        if name == SLICE and isinstance(x := args["x"], Joined) and args["step"] == 1:
            start, end, size = args["start"], args["end"], x.shape[args["axis"]]
            if all(isinstance(number, int | None) for number in (start, end, size)):
                return self.cut(x, args["axis"], *slice(start, end).indices(bound(size))[:2])
        return None

    def _is_tied(self, name: str, args: dict[str, Any]) -> bool:
        return name == LINEAR and args["weight"].shape in self._table_shapes

    def _as_its_table(self, args: dict[str, Any]) -> Plan:
        """A weight that may also be an embedding's table is cut alike, so a file holds its pieces once."""
        rows = args["weight"].shape[0]
        edges = (*range(0, rows, rows_in_a_piece(args["weight"], self.target)), rows)
        return Plan(0, Cut(rows, {"weight": 0, "bias": 0}, args["x"].rank - 1), edges)


def _require_tolerable(sizing: Sizing, args: dict[str, Any]) -> None:
    """Too many work groups are reported and not refused. So is too large a buffer to gather from."""
    kernel, target = sizing.kernel, replace(sizing.target, work_groups=2**32)
    for feature in kernel.features - target.features:
        raise Refusal(f"{kernel.name} needs {feature.value}, which the target lacks")
    if kernel.name != GATHER and replace(sizing, target=target).measure(args)[0]:
        shapes = " and ".join(str(list(x.bounds)) for _, x in kernel.operands(args))
        raise Refusal(f"{shapes}: too large for the target, however {kernel.name} is split")
