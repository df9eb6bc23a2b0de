"""Orders the calls so that little memory is alive at once."""

from dataclasses import replace

from ptekit.backends.vulkan.ir import Call, Graph
from ptekit.backends.vulkan.passes.memory import live_bytes
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.memory import schedule


def schedule_calls(graph: Graph, _: Target) -> None:
    def peak_bytes(calls: list[Call]) -> int:
        return max(live_bytes(replace(graph, calls=calls)))

    last_writers = {value: call for call in graph.calls for value in call.writes()}
    goals = [last_writers[value] for value in graph.outputs if value in last_writers]
    goals += [call for call in graph.calls if call.written_state()]
    graph.calls = schedule(graph.calls, goals, peak_bytes)
