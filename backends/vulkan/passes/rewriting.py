"""Offers each call to a rewrite that can see its makers and its readers, as a rule in `ops/` cannot."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ptekit.backends.vulkan.ir import Call, Graph, State, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls, tied_weights
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import Refusal, require


class Context:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._reads = Counter([*(read for call in graph.calls for read in call.reads()), *graph.outputs])
        self._tied = tied_weights(graph)
        # The calls so far that would give the same result if they were made now.
        self._makers: dict[Any, Call] = {}

    def count_reads(self, value: Tensor) -> int:
        return self._reads[value]

    def is_tied(self, weight: Weight) -> bool:
        """Whether another call reads it too, so that a changed copy would be stored beside it."""
        return weight.origin in self._tied

    def sole_maker(self, value: Any, *names: str) -> Call:
        """The call that made a value which has one reader. It must be one of `names`."""
        require(value in self._makers and self._reads[value] == 1, "it is shared")
        require(self._makers[value].name in names, "another call made it")
        return self._makers[value]

    def call(self, name: str, args: dict[str, Any], replaced: list[Call], result: Any) -> Call:
        """A new call, if the runtime can make it, that does the work of `replaced`."""
        kernel = KERNELS[name]
        kernel.infer(args)
        require(kernel.takes(args, [result], self._target), "it fits no storage")
        handles = sorted({handle for call in replaced for handle in call.debug_handles})
        return kernel.call(args, [result], tuple(handles))

    def pass_by(self, call: Call) -> None:
        for state in call.written_state():
            self._makers = {x: maker for x, maker in self._makers.items() if state not in maker.reads()}
        self._makers |= {result: call for result in call.results if not isinstance(result, State)}


def rewrite_calls(graph: Graph, target: Target, rewrite: Callable[[Context, Call], list[Call]]) -> None:
    """`rewrite` gives calls that end in the same result, or refuses."""
    context, calls = Context(graph, target), []
    for call in graph.calls:
        try:
            replacement = rewrite(context, call)
        except Refusal:
            replacement = [call]
        calls += replacement
        for each in replacement:
            context.pass_by(each)
    graph.calls = list(dict.fromkeys(calls))
    drop_unused_calls(graph)
