"""Tries a rewrite aside, and keeps it if the calls that it adds cost less than those that it frees."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Operand, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, substituted, tied_weights
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Quirk, Target
from ptekit.backends.vulkan.traffic import price
from ptekit.exir_ext.verdict import Refusal, require

# For tensors of the graph, equal ones that their readers are to get instead.
Replacements = Mapping[Tensor, Operand]
_OPTIONS = VulkanOptions()


def is_plain(call: Call) -> bool:
    """Whether it has fixed sizes and touches no state. Rewrites leave the others as they are."""
    values = (*call.reads(), *call.results)
    return bool(call.results) and all(not isinstance(x, State | SymInt) and x.is_static for x in values)


class Editor:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self._graph, self._tied = target, graph, tied_weights(graph)
        self._makers: dict[Any, Call] = {}
        self._readers: dict[Any, dict[Call, None]] = defaultdict(dict)
        self._dead: set[Call] = set()
        self._fresh: list[Call] = []
        self._successors: dict[Tensor, Operand] = {}
        for call in graph.calls:
            self._enter(call)

    def calls(self, *names: str) -> Iterator[Call]:
        """The plain calls of these kernels, in order, and then those that rewrites have added meanwhile."""
        for calls in (self._graph.calls, self._fresh):
            yield from (
                each for each in calls if each.name in names and each not in self._dead and is_plain(each)
            )

    def maker(self, x: Any) -> Call | None:
        """If that is a plain call."""
        return call if (call := self._makers.get(x)) and is_plain(call) else None

    def readers(self, x: Any) -> list[Call]:
        return list(self._readers[x])

    def is_output(self, x: Any) -> bool:
        return x in self._graph.outputs

    def sole_maker(self, x: Any, *names: str) -> Call:
        """The call, of one of these kernels, that made a tensor which has one reader."""
        if not (call := self.maker(x)) or call.name not in names:
            raise Refusal("another call made it")
        require(len(self._readers[x]) == 1 and not self.is_output(x), "it is shared")
        return call

    def current(self, x: Any, pending: Replacements) -> Any:
        """What stands for a tensor, after the rewrites so far and those that are pending."""
        while x in self._successors:
            x = self._successors[x]
        return pending.get(x, x)

    def own_weight(self, call: Call) -> Weight:
        """A layer's weight, if a changed copy would not be stored beside it."""
        require(not self.is_tied(call), "its weight would be stored twice")
        return call.args["weight"]

    def is_tied(self, layer: Call) -> bool:
        return layer.args["weight"].origin in self._tied

    def attempt(self, rewrite: Callable[["Draft"], Replacements], *, at_any_price: bool = False) -> bool:
        if change := self._drafted(rewrite, at_any_price):
            self._commit(*change)
        return bool(change)

    def could(self, rewrite: Callable[["Draft"], Replacements]) -> bool:
        return bool(self._drafted(rewrite, at_any_price=True))

    def finish(self) -> None:
        """Old calls keep their order, and a new one comes just before its first reader."""
        ends = filter(None, map(self._makers.get, self._graph.outputs))
        self._graph.calls = self._with_ancestors(
            call for call in (*self._graph.calls, *ends) if call not in self._dead
        )

    def in_order(self, calls: Collection[Call]) -> list[Call]:
        """Each after those of them that it reads."""
        return self._with_ancestors(calls, among=calls)

    def _with_ancestors(self, calls: Iterable[Call], among: Collection[Call] | None = None) -> list[Call]:
        ordered: dict[Call, None] = {}
        pending = list(calls)[::-1]
        while pending:
            makers = (self._makers.get(x) for x in pending[-1].reads() if not isinstance(x, State))
            if waiting := [
                call for call in makers if call and call not in ordered and (among is None or call in among)
            ]:
                pending += waiting[::-1]
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def _drafted(
        self, rewrite: Callable[["Draft"], Replacements], at_any_price: bool
    ) -> tuple[Replacements, list[Call], list[Call]] | None:
        """The replacements, the calls that they need, and those that they free."""
        draft = Draft(self)
        try:
            replacements = {old: new for old, new in rewrite(draft).items() if new is not old}
        except Refusal:
            return None
        if not replacements or not all(type(new) is Tensor for new in replacements.values()):
            return None
        added = draft.needed_for(replacements.values())
        freed = self._freed(replacements, added)
        is_wanted = at_any_price or self._price(added) < self._price(freed)
        return (
            (replacements, added, freed) if is_wanted and self._can_make(added, in_place_of=freed) else None
        )

    def _price(self, calls: Iterable[Call]) -> int:
        return sum(price(call, self.target) for call in calls)

    def _can_make(self, added: list[Call], in_place_of: list[Call]) -> bool:
        """A call that would have to be split may only replace one of its kind that would too."""
        if Quirk.UNSTEADY_PRODUCTS in self.target.quirks and _layer_shapes(added) - _layer_shapes(
            in_place_of
        ):
            # The rules chose those shapes to keep clear of the target's faults.
            return False

        def too_large(calls: list[Call]) -> list[Call]:
            return [
                each
                for each in calls
                if not KERNELS[each.name].fits(each.args, each.tensor_results, self.target)
            ]

        new = too_large(added)
        old = too_large(in_place_of) if new else []
        return all(any(_splits_like(call, other) for other in old) for call in new)

    def _freed(self, replacements: Replacements, added: list[Call]) -> list[Call]:
        kept = {*replacements.values(), *(x for call in added for x in call.reads())}
        freed: dict[Call, None] = {}

        def is_needed(x: Any) -> bool:
            is_read = self.is_output(x) or any(call not in freed for call in self._readers[x])
            return x in kept or (x not in replacements and is_read)

        pending: list[Any] = list(replacements)
        while pending:
            call = self.maker(pending.pop())
            if call and call not in freed and not any(map(is_needed, call.results)):
                freed[call] = None
                pending += call.reads()
        return list(freed)

    def _commit(self, replacements: Replacements, added: list[Call], freed: list[Call]) -> None:
        self._dead.update(freed)
        for call in freed:
            for x in call.reads():
                self._readers[x].pop(call, None)
        for old, new in replacements.items():
            for call in self._readers.pop(old, {}):
                call.args = {name: substituted(arg, {old: new}) for name, arg in call.args.items()}
                self._readers[new][call] = None
        self._graph.outputs = substituted(self._graph.outputs, replacements)
        self._fresh += added
        self._successors |= replacements
        for call in added:
            self._enter(call)

    def _enter(self, call: Call) -> None:
        self._makers |= dict.fromkeys(call.results, call)
        for x in call.reads():
            self._readers[x][call] = None


def _splits_like(call: Call, other: Call) -> bool:
    """Whether it is sure to be split if `other` is. Any shape will do for work on single elements."""
    own, theirs = (each.tensor_results[0].bounds for each in (call, other))
    is_within = len(own) == len(theirs) and all(map(operator.le, own, theirs))
    return call.name == other.name and (is_within or KERNELS[call.name].is_pointwise)


def _layer_shapes(calls: list[Call]) -> set[object]:
    return {call.tensor_results[0].shape for call in calls if KERNELS[call.name].rereads}


class Draft(Builder):
    """A builder for one attempt. The rules' helpers see through the graph's views and permutes too."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(_OPTIONS, editor.target)
        self.editor = editor

    def source(self, x: Operand, name: str) -> dict[str, Any] | None:
        call = self.editor.maker(x)
        return call.args if call and call.name == name else super().source(x, name)

    def works_for(self, *calls: Call) -> None:
        """The next calls stand for these, in a profile and for `force_fp16`."""
        self.debug_handles = tuple(sorted({handle for call in calls for handle in call.debug_handles}))

    def like(self, call: Call, *others: Call, **changes: Any) -> Tensor:
        """The same call with some other arguments. It does the work of `others` too."""
        self.works_for(call, *others)
        dtype: torch.dtype = call.tensor_results[0].dtype
        return self.call(call.name, *(call.args | changes).values(), dtype=dtype)

    def needed_for(self, values: Iterable[Operand]) -> list[Call]:
        needed: set[Any] = set(values)
        calls = []
        for call in reversed(self.graph.calls):
            if not needed.isdisjoint(call.results):
                calls.append(call)
                needed.update(call.reads())
        return calls[::-1]


@contextmanager
def editing(graph: Graph, target: Target) -> Iterator[Editor]:
    yield (editor := Editor(graph, target))
    editor.finish()
    drop_unused_calls(graph)
