"""Orders the calls so that little memory is alive at once."""

from dataclasses import replace

from ptekit.backends.vulkan.ir import Call, Graph
from ptekit.backends.vulkan.ir.graph import prerequisites
from ptekit.backends.vulkan.passes.memory import live_bytes
from ptekit.backends.vulkan.target import Target


def schedule_calls(graph: Graph, _: Target) -> None:
    """Keeps the calls' order, unless running each as late as possible lowers the peak of live memory."""

    def peak_bytes(calls: list[Call]) -> int:
        return max(live_bytes(replace(graph, calls=calls)))

    graph.calls = min(graph.calls, _as_late_as_possible(graph), key=peak_bytes)


def _as_late_as_possible(graph: Graph) -> list[Call]:
    """Returns an order in which each call comes just before the first call that needs it."""
    earlier = prerequisites(graph)
    last_writers = {value: call for call in graph.calls for value in call.writes()}
    positions = {call: index for index, call in enumerate(graph.calls)}
    goals = [last_writers[value] for value in graph.outputs if value in last_writers]
    goals += [call for call in graph.calls if call.written_state()]
    ordered: dict[Call, None] = {}
    stack = goals[::-1]
    while stack:
        if missing := [call for call in earlier[stack[-1]] if call not in ordered]:
            # The latest goes first. It tends to end the longest chain, so the others' results wait less.
            stack += sorted(missing, key=positions.__getitem__)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
