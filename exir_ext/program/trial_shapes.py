"""Input shapes at which to test a dynamic program. They are recorded, since a `.pte` holds only bounds."""

import json
from collections.abc import Mapping

import sympy
from torch.export import ExportedProgram

from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.pte.records import TRIAL_SHAPES

# Holds a shape for each input, or None for an input that is not a tensor.
Shapes = list[list[int] | None]
# At most this many sizes are each tested alone at their lower bound.
_MAX_MIXED = 4
# How far the middle shapes lie from the lower bounds towards the upper ones.
_MIDDLE = 0.4


def trial_shapes(program: ExportedProgram) -> list[Shapes]:
    """Returns shapes at the upper bounds, in the middle, and at the lower bounds.

    Further shapes have one size at its lower bound and the others at their upper bounds.
    """
    axes = InputAxes(program)
    domain = domain_of(program)
    if not domain.spans:
        return []

    def point_at(fraction: float) -> dict[sympy.Symbol, int]:
        return {symbol: round(low + fraction * (high - low)) for symbol, (low, high) in domain.spans.items()}

    highest = point_at(1)
    lowest = point_at(0)
    mixed = [highest | {symbol: size} for symbol, size in list(lowest.items())[:_MAX_MIXED]]
    trials: list[Shapes] = []
    for point in (highest, point_at(_MIDDLE), lowest, *mixed):
        shapes = axes.shapes_at(domain.nearest(point))
        if shapes not in trials:
            trials.append(shapes)
    return trials


def as_named_data(methods: Mapping[str, ExportedProgram]) -> dict[str, bytes]:
    dynamic = {name: trials for name, program in methods.items() if (trials := trial_shapes(program))}
    return {TRIAL_SHAPES: json.dumps(dynamic).encode()} if dynamic else {}
