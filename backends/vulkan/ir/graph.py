"""Calls, what each reads and writes, and what follows from that."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ptekit.backends.vulkan.ir.values import Layout, State, SymInt, Tensor
from ptekit.backends.vulkan.ir.weights import Weight

Operand = Tensor | Weight
Value = Tensor | Weight | SymInt


@dataclass(eq=False)
class Call:
    name: str
    # By parameter, in the runtime's order: values, plain numbers and text, and lists of them.
    args: dict[str, Any]
    results: list[Tensor | SymInt]
    debug_handles: tuple[int, ...] = ()
    # The parameters whose arguments it changes.
    in_place: tuple[str, ...] = ()
    # For its results, if its kernel allows that. Otherwise the layout pass chooses.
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


@dataclass
class Graph:
    inputs: list[Tensor | SymInt] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # They are read after the last call.
    outputs: list[Any] = field(default_factory=list)
    # By debug handle: why `force_fp16` is to leave its calls in float32, or has left some.
    kept_wide: dict[int, str] = field(default_factory=dict)
    # The debug handles of the calls that must round as eager's do, so that their steps keep their order.
    exact: set[int] = field(default_factory=set)
    # By debug handle, for the report.
    notes: dict[int, str] = field(default_factory=dict)


def drop_unused_calls(graph: Graph) -> None:
    """A write to state stays if anything that stays reads that state, since the next run would see it."""
    needed, kept = set(graph.outputs), set[Call]()
    while True:
        for call in reversed(graph.calls):
            if call not in kept and not needed.isdisjoint(call.writes()):
                kept.add(call)
                needed.update(call.reads())
        if all(call in kept or needed.isdisjoint(call.written_state()) for call in graph.calls):
            break
    graph.calls = [call for call in graph.calls if call in kept]


def prerequisites(graph: Graph) -> dict[Call, list[Call]]:
    """What must come before each call: the last to write what it touches, and readers of what it writes."""
    writers: dict[Value, Call] = {}
    readers: dict[Value, list[Call]] = defaultdict(list)
    earlier = {}
    for call in graph.calls:
        earlier[call] = [writers[value] for value in (*call.reads(), *call.writes()) if value in writers]
        for value in call.writes():
            earlier[call] += readers.pop(value, ())
            writers[value] = call
        for read in call.reads():
            readers[read].append(call)
    return earlier


def tied_weights(graph: Graph) -> set[object]:
    """The `origin` of each that several calls read. The pieces of one that two kernels read are tied too."""
    reads = [
        (call.name, x) for call in graph.calls for x in call.args.values() if isinstance(x, Weight) and x.name
    ]
    uses = Counter(weight.origin for _, weight in reads)
    kernels = Counter(name for _, name in {(kernel, weight.name) for kernel, weight in reads})
    return {weight.origin for _, weight in reads if uses[weight.origin] > 1 or kernels[weight.name] > 1}


def identity(value: Any) -> Any:
    """A key under which equal arguments meet. Plain ones go by text: 1, 1.0 and True differ in type."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    return value if isinstance(value, Value) else repr(value)


def substituted(arg: Any, values: Mapping[Any, Any]) -> Any:
    if isinstance(arg, list):
        return [substituted(item, values) for item in arg]
    return values.get(arg, arg) if isinstance(arg, Value) else arg
