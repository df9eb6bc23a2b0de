"""Orders the calls to keep little alive."""

from dataclasses import replace

from ptekit.backends.vulkan.ir import Call, Graph
from ptekit.backends.vulkan.ir.graph import prerequisites
from ptekit.backends.vulkan.passes.memory import live_bytes
from ptekit.backends.vulkan.target import Target


def schedule_calls(graph: Graph, _: Target) -> None:
    orders = (graph.calls, _on_demand(graph))
    graph.calls = min(orders, key=lambda calls: max(live_bytes(replace(graph, calls=calls))))


def _on_demand(graph: Graph) -> list[Call]:
    """Each call as late as it can be, just before what first needs it."""
    earlier = prerequisites(graph)
    last_writers = {value: call for call in graph.calls for value in call.writes()}
    position = {call: index for index, call in enumerate(graph.calls)}
    goals = [last_writers[value] for value in graph.outputs if value in last_writers]
    goals += [call for call in graph.calls if call.written_state()]
    ordered: dict[Call, None] = {}
    pending = goals[::-1]
    while pending:
        if waiting := [call for call in earlier[pending[-1]] if call not in ordered]:
            # The latest goes first: it tends to end the longest chain, during which the others need not wait.
            pending += sorted(waiting, key=position.__getitem__)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
