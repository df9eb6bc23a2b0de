"""Chooses the calls to run in a narrower dtype, where each conversion between the two has a cost."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

CallType = TypeVar("CallType", bound=Hashable)

# The two ends of the flow network whose minimum cut separates the calls.
_NARROW = "narrow"
_WIDE = "wide"


@dataclass(frozen=True)
class Conversion(Generic[CallType]):
    """A tensor that is converted once if the calls that write and read it do not all have one dtype."""

    cost: int
    calls: Sequence[CallType]
    # Whether a call that must stay wide writes or reads it too.
    is_needed_wide: bool
    # What it costs to round the tensor, which is paid if any of its calls is narrow.
    rounding_cost: int = 0


def calls_to_narrow(
    savings: Mapping[CallType, int], conversions: Iterable[Conversion[CallType]]
) -> list[CallType]:
    """Returns the calls whose savings most exceed the conversions that they need, by a minimum cut.

    A call on the wide side forgoes its saving. The calls around a tensor are all joined through one edge,
    which has the cost of its conversion.
    """
    # The import takes a while, and few exports need it.
    import networkx  # type: ignore[import-untyped]

    network = networkx.DiGraph()
    network.add_nodes_from((_WIDE, _NARROW))
    for call, saving in savings.items():
        if saving > 0:
            network.add_edge(call, _NARROW, capacity=saving)
        else:
            network.add_edge(_WIDE, call, capacity=-saving)
    for number, conversion in enumerate(conversions):
        if conversion.rounding_cost:
            rounded = (number, "rounded")
            network.add_edge(_WIDE, rounded, capacity=conversion.rounding_cost)
            network.add_edges_from((rounded, call) for call in conversion.calls)
        ends = [*conversion.calls, _WIDE] if conversion.is_needed_wide else conversion.calls
        entry = (number, "entry")
        exit_ = (number, "exit")
        network.add_edge(entry, exit_, capacity=conversion.cost)
        # An edge without a capacity cannot be cut.
        network.add_edges_from((end, entry) for end in ends)
        network.add_edges_from((exit_, end) for end in ends)
    # Of several minimum cuts, this is the one with the fewest narrow calls.
    _, (_, narrow) = networkx.minimum_cut(network, _WIDE, _NARROW)
    return [call for call in savings if call in narrow]
