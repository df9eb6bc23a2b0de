"""Input shapes at which to try a dynamic program. They go into its file, whose format records only bounds."""

import json
from collections.abc import Mapping

from torch.export import ExportedProgram

from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged

# Named data, which the runtime ignores: JSON with a list of `Shapes` for each dynamic method.
KEY = "ptekit_trial_shapes_v1"
# A shape for each input, or None for one that is no tensor.
Shapes = list[list[int] | None]
_MOST_MIXED = 4


def trial_shapes(program: ExportedProgram) -> list[Shapes]:
    """At the upper bounds, in the middle, at the lower bounds, and with one size alone at its lowest."""
    axes = InputAxes(program)
    domain = domain_of(program)
    highest, middle, lowest = (
        {symbol: round(low + share * (high - low)) for symbol, (low, high) in domain.spans.items()}
        for share in (1, 0.4, 0)
    )
    mixed = [highest | {symbol: size} for symbol, size in list(lowest.items())[:_MOST_MIXED]]
    trials: list[Shapes] = []
    for point in (highest, middle, lowest, *mixed) if domain.spans else ():
        if (shapes := axes.shapes_at(domain.nearest(point))) not in trials:
            trials.append(shapes)
    return trials


def as_named_data(methods: Mapping[str, ExportedProgram]) -> dict[str, bytes]:
    dynamic = {name: trials for name, program in methods.items() if (trials := trial_shapes(program))}
    return {KEY: json.dumps(dynamic).encode()} if dynamic else {}


def stored_in(file: PteFile, method: str, count: int) -> list[Shapes]:
    """`count` is that of the method's inputs."""
    try:
        trials = json.loads(bytes(file.named_data.get(KEY, b"{}")[: 1 << 20])).get(method, [])
        if all(len(trial) == count for trial in trials):
            return [[None if shape is None else [*map(int, shape)] for shape in trial] for trial in trials]
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
        pass
    raise Damaged("its record of dynamic shapes cannot be read")
