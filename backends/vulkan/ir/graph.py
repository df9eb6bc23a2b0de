"""The calls of a typed graph, and what each reads and writes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ptekit.backends.vulkan.ir.values import Layout, State, SymInt, Tensor
from ptekit.backends.vulkan.ir.weights import Weight

Operand = Tensor | Weight
Value = Tensor | Weight | SymInt


@dataclass(eq=False)
class Call:
    """One call of a kernel of the runtime."""

    name: str
    # The arguments by parameter, in the runtime's order: values, plain numbers and text, and lists of them.
    args: dict[str, Any]
    results: list[Tensor | SymInt]
    debug_handles: tuple[int, ...] = ()
    # The parameters whose arguments the call changes.
    in_place: tuple[str, ...] = ()
    # The layout that the results get if the kernel allows it. Otherwise the layout pass chooses.
    layout: Layout | None = None

    def reads(self) -> Iterator[Value]:
        for arg in self.args.values():
            for item in arg if isinstance(arg, list) else (arg,):
                if isinstance(item, Value):
                    yield item

    def writes(self) -> list[Tensor | SymInt]:
        changed = (self.args[name] for name in self.in_place)
        return [*self.results, *(value for value in changed if isinstance(value, Tensor))]

    def written_state(self) -> list[State]:
        return [value for value in self.writes() if isinstance(value, State)]

    @property
    def tensor_results(self) -> list[Tensor]:
        return [result for result in self.results if isinstance(result, Tensor)]

    @property
    def result(self) -> Tensor:
        """Returns the first tensor among the results, which for most kernels is the only result."""
        return self.tensor_results[0]


@dataclass
class Graph:
    """The calls of one delegate, in the order in which they run."""

    inputs: list[Tensor | SymInt] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # The outputs are read after the last call.
    outputs: list[Any] = field(default_factory=list)
    # The reasons why `force_fp16` must leave calls in float32, or has left them, by debug handle.
    float32_reasons: dict[int, str] = field(default_factory=dict)
    # The debug handles of the calls that must round as eager does, so that their steps keep their order.
    exact: set[int] = field(default_factory=set)
    # The debug handles among those reasons whose calls need float32 for its digits, and not for its range.
    kept_for_digits: set[int] = field(default_factory=set)
    # The debug handles of lookups in quantized tables. Their steps need float32, and their results do not.
    lookups: set[int] = field(default_factory=set)
    # The notes for the export's report, by debug handle.
    notes: dict[int, str] = field(default_factory=dict)


def drop_unused_calls(graph: Graph) -> None:
    """Removes the calls that no output depends on.

    A write to state stays if any remaining call reads that state, since the next run would see the write.
    """
    needed = set(graph.outputs)
    kept: set[Call] = set()
    while True:
        for call in reversed(graph.calls):
            if call not in kept and not needed.isdisjoint(call.writes()):
                kept.add(call)
                needed.update(call.reads())
        if all(call in kept or needed.isdisjoint(call.written_state()) for call in graph.calls):
            break
    graph.calls = [call for call in graph.calls if call in kept]


def tied_weights(graph: Graph) -> set[object]:
    """Returns the `origin` of each weight that several calls read.

    If different kernels read pieces of the same named weight, all of those pieces count as tied too.
    """
    uses: Counter[object] = Counter()
    kernels_by_name: dict[str, set[str]] = defaultdict(set)
    weights = []
    for call in graph.calls:
        for arg in call.args.values():
            if isinstance(arg, Weight) and arg.name:
                uses[arg.origin] += 1
                kernels_by_name[arg.name].add(call.name)
                weights.append(arg)
    return {
        weight.origin
        for weight in weights
        if uses[weight.origin] > 1 or len(kernels_by_name[weight.name]) > 1
    }


def merged_debug_handles(calls: Iterable[Call]) -> tuple[int, ...]:
    return tuple(sorted({handle for call in calls for handle in call.debug_handles}))


def argument_key(value: Any) -> Any:
    """Returns a hashable key that is equal for equal arguments.

    Plain arguments are compared by their text, because 1, 1.0 and True are different arguments.
    """
    if isinstance(value, list):
        return tuple(map(argument_key, value))
    return value if isinstance(value, Value) else repr(value)


def substituted(arg: Any, values: Mapping[Any, Any]) -> Any:
    """Returns an argument in which each value that is a key of `values` has been replaced."""
    if isinstance(arg, list):
        return [substituted(item, values) for item in arg]
    return values.get(arg, arg) if isinstance(arg, Value) else arg


def substituted_args(call: Call, values: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the call's arguments, with each value that is a key of `values` replaced."""
    return {name: substituted(arg, values) for name, arg in call.args.items()}
