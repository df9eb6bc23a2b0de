"""Input shapes at which to try a dynamic program. They go into its file, whose format records only bounds."""

import json
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged

# Named data, which the runtime ignores: JSON with a list of `Shapes` for each dynamic method.
KEY = "ptekit_trial_shapes_v1"
# A shape for each input, or None for one that is no tensor.
Shapes = list[list[int] | None]


def trial_shapes(program: ExportedProgram) -> list[Shapes]:
    """At the upper bounds, in the middle, and at the lower bounds: those that meet the program's guards."""
    specs = programs.input_specs(program)
    inputs = [node.meta.get("val") for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    shapes = [value.shape if isinstance(value, torch.Tensor) else None for value in inputs]
    sizes: list[Any] = [size for shape in shapes for size in shape or () if isinstance(size, torch.SymInt)]
    symbols = {symbol for size in sizes for symbol in size.node.expr.free_symbols}
    if not symbols or not all(map(is_bounded, sizes)):
        return []
    environment: Any = sizes[0].node.shape_env
    # Tracing takes every dynamic size for 2 or more, and says so in guards.
    guards = [guard.expr for guard in environment.guards if not _only_excludes_one(guard.expr)]
    ranges = {
        symbol: program.range_constraints.get(symbol, environment.var_to_range[symbol]) for symbol in symbols
    }

    trials: list[Shapes] = []
    for share in (1, 0.4, 0):
        point = {
            symbol: sympy.Integer(max(1, round(int(span.lower) + share * int(span.upper - span.lower))))
            for symbol, span in ranges.items()
        }
        trial: Shapes = [None if shape is None else [_at(size, point) for size in shape] for shape in shapes]
        if trial not in trials and all(guard.xreplace(point) != sympy.false for guard in guards):
            trials.append(trial)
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


def _at(size: int | torch.SymInt, point: Mapping[sympy.Symbol, Any]) -> int:
    return size if isinstance(size, int) else int(size.node.expr.xreplace(point))


def _only_excludes_one(guard: Any) -> bool:
    return isinstance(guard, sympy.Ne) and guard.lhs.is_Symbol and guard.rhs == 1
