"""Edits a typed graph, and keeps track of each value's producer and users meanwhile."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ptekit.backends.vulkan.ir import Call, Graph, Operand, State, Tensor, Value, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, substituted, substituted_args, tied_weights
from ptekit.backends.vulkan.rewrites.support import Support, required_support
from ptekit.backends.vulkan.target import Target

# Maps tensors of the graph to the equal tensors that their users are to read instead.
Replacements = Mapping[Tensor, Operand]


@dataclass(frozen=True)
class Change:
    """One application of a rule, which has not been committed yet."""

    root: Call
    replacements: Replacements
    # The new calls, each after those whose results it reads.
    added: list[Call]
    # The calls of the graph that are no longer needed after the change.
    removed: list[Call]
    # Whether the new calls take the root's position. Otherwise each goes just before its first user.
    is_in_place: bool


class Editor:
    """A graph that is being rewritten. The graph's list of calls is out of date until `finish`."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target
        # The original calls followed by the added ones. Removed calls stay in this list.
        self.calls: list[Call] = []
        self._removed: set[Call] = set()
        self._added: set[Call] = set()
        self._positions: dict[Call, int] = {}
        # The calls that were added in place, by position.
        self._inserted: dict[int, list[Call]] = defaultdict(list)
        self._producers: dict[Value, Call] = {}
        self._users: dict[Value, dict[Call, None]] = defaultdict(dict)
        self._replaced: dict[Operand, Operand] = {}
        self._required_support: dict[Call, Support] = {}
        for position, call in enumerate(graph.calls):
            self._index(call, position)

    def producer(self, value: Value) -> Call | None:
        """Returns the call that computes a value. Inputs, weights and state have no producer."""
        return self._producers.get(value)

    def users(self, value: Value) -> list[Call]:
        """Returns the calls that read a tensor or a size. The users of state include its writers."""
        return list(self._users.get(value, ()))

    def latest(self, x: Operand) -> Operand:
        """Returns the tensor that has replaced `x`, or `x` itself if none has."""
        while x in self._replaced:
            x = self._replaced[x]
        return x

    def is_removed(self, call: Call) -> bool:
        return call in self._removed

    def is_added(self, call: Call) -> bool:
        return call in self._added

    def is_tied(self, weight: Weight) -> bool:
        return weight.origin in self._tied_origins

    def required_support(self, call: Call) -> Support:
        if call not in self._required_support:
            self._required_support[call] = required_support(call)
        return self._required_support[call]

    def position(self, call: Call) -> int:
        """Returns an original call's index. An added call has the index of the call that it must follow."""
        return self._positions[call]

    def earliest_positions(self, new_calls: Iterable[Call]) -> dict[Value, int]:
        """Returns, for each result of the new calls, the first position at which its operands exist."""
        earliest: dict[Value, int] = {}

        def position_of(value: Value) -> int:
            producer = self.producer(value)
            return self.position(producer) if producer else earliest.get(value, 0)

        for call in new_calls:
            earliest |= dict.fromkeys(call.results, max(map(position_of, call.reads()), default=0))
        return earliest

    def is_state_written_between(self, first: int, last: int) -> bool:
        """Says whether any call writes to state at a position from `first` to `last`, inclusive."""
        return any(first <= self.position(call) <= last and call.written_state() for call in self.calls)

    def in_dependency_order(self, calls: Iterable[Call], among: Collection[Call] | None = None) -> list[Call]:
        """Returns the calls with their ancestors, each after its producers. `among` limits the ancestors."""
        ordered: dict[Call, None] = {}
        stack = list(calls)[::-1]
        while stack:
            producers = filter(None, map(self._producers.get, stack[-1].reads()))
            missing = [call for call in producers if call not in ordered and (among is None or call in among)]
            if missing:
                stack += reversed(missing)
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    def commit(self, change: Change) -> None:
        earliest = self.earliest_positions(change.added)
        self._removed.update(change.removed)
        for call in change.removed:
            for value in (*call.reads(), *call.results):
                self._users[value].pop(call, None)

        for old, new in change.replacements.items():
            for user in self._users.pop(old, {}):
                user.args = substituted_args(user, {old: new})
                self._users[new][user] = None
            self._replaced[old] = new
        self.graph.outputs = substituted(self.graph.outputs, change.replacements)

        self._added.update(change.added)
        for call in change.added:
            if change.is_in_place:
                position = self.position(change.root)
                self._inserted[position].append(call)
            else:
                position = earliest[call.results[0]]
            self._index(call, position)

    def finish(self) -> None:
        """Writes the new list of calls to the graph. The original calls keep their order."""
        if not self._added and not self._replaced:
            return
        placed: list[Call] = []
        for position, call in enumerate(self.graph.calls):
            placed += [call, *self._inserted.get(position, ())]
        placed += filter(None, map(self.producer, self.graph.outputs))
        self.graph.calls = self.in_dependency_order(call for call in placed if call not in self._removed)
        drop_unused_calls(self.graph)

    @cached_property
    def _tied_origins(self) -> set[object]:
        return tied_weights(self.graph)

    def _index(self, call: Call, position: int) -> None:
        self.calls.append(call)
        self._positions[call] = position
        for value in call.reads():
            if not isinstance(value, Weight):
                self._users[value][call] = None
        for result in call.results:
            if isinstance(result, State):
                self._users[result][call] = None
            else:
                self._producers[result] = call
