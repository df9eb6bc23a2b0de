"""Queries, keys and values that are slices of one tensor become heads together, and are sliced after."""

from dataclasses import replace
from functools import partial

from ptekit.backends.vulkan.ir import Call, Graph, Tensor
from ptekit.backends.vulkan.kernels.movement import PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.passes.rewriting import Context, rewrite_calls
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import require

_HEADS_FIRST = [0, 2, 1, 3]


def split_after_permuting(graph: Graph, target: Target) -> None:
    rewrite_calls(graph, target, partial(_split, {}))


def _split(joint_calls: dict[tuple[Tensor, int], list[Call]], context: Context, call: Call) -> list[Call]:
    """`joint_calls` has those that make heads of a whole tensor, by that tensor and the size of a head."""
    require(call.name == PERMUTE and call.args["axes"] == _HEADS_FIRST, "it is another permute")
    view = context.sole_maker(call.args["x"], VIEW)
    part = context.sole_maker(view.args["x"], SLICE)
    whole, start, end = part.args["x"], part.args["start"], part.args["end"]
    require(type(whole) is Tensor, "it is a weight, or state that may change between the slices")
    require((whole.rank, part.args["axis"], part.args["step"]) == (3, 2, 1), "it is another slice")
    *leading, heads, size = call.args["x"].shape
    width = whole.shape[2]
    require(
        all(isinstance(number, int) and number >= 0 for number in (start, end, width, size)), "it is dynamic"
    )
    require([*whole.shape[:2]] == leading and width % size == start % size == 0, "it cuts through a head")
    require(
        context.count_reads(whole) * (end - start) == width > end - start, "it is not cut into equal parts"
    )

    if (whole, size) not in joint_calls:
        joined = Tensor((*leading, width // size, size), dtype=whole.dtype)
        swapped = replace(joined, shape=tuple(joined.shape[axis] for axis in _HEADS_FIRST))
        sizes = [*view.args["sizes"][:2], width // size, size]
        joint_calls[whole, size] = [
            context.call(VIEW, {"x": whole, "sizes": sizes}, [view], joined),
            context.call(PERMUTE, call.args | {"x": joined}, [call], swapped),
        ]
    *_, permuted = calls = joint_calls[whole, size]
    first = start // size
    taken = part.args | {"x": permuted.results[0], "axis": 1, "start": first, "end": first + heads}
    return [*calls, context.call(SLICE, taken, [part, view, call], call.results[0])]
