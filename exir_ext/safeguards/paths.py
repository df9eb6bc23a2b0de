"""Runs a model on symbolic sizes, and lists the conditions on those sizes that its own code tests.

Tracing answers `size == 1` by itself and records no guard, so it shows neither that test nor the tests
that would follow it. A run here assumes nothing of a size, and may be made at a point where some size is 1.
"""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental import sym_node, symbolic_shapes

from ptekit.exir_ext.graph.axes import InputAxes, model_source_line
from ptekit.exir_ext.graph.domain import Guard, Point, Span, value_at
from ptekit.exir_ext.graph.provenance import is_in_pytorch
from ptekit.exir_ext.torch_internals import FakeTensorMode, ValueRanges, computing_shapes

# Where Python code enters PyTorch to get a plain value for a size: `bool()`, `int()`, `guard_or_false`.
_ENTRY_FILES = (torch.__file__, symbolic_shapes.__file__)
_SYMBOLIC_FILES = (*_ENTRY_FILES, sym_node.__file__)


@dataclass(frozen=True)
class ModelPath:
    """The path that a model's own code takes at one point."""

    # The conditions that the code tested, in order, each stated so that it holds at the point.
    # They begin with `size == 1` for each size that is 1, since an operator may give such an axis as static.
    conditions: tuple[Guard, ...] = ()
    # The symbols that the path may depend on in ways that `conditions` omits, as after `int(size)`.
    untracked: frozenset[sympy.Symbol] = frozenset()
    # Whether the path ends in a `raise` or a failed `assert` of the model's own.
    rejects_input: bool = False


def path_at(
    run: Callable[[list[Any]], object],
    inputs: Sequence[Any],
    axes: InputAxes,
    spans: Mapping[sympy.Symbol, Span],
    point: Point,
) -> ModelPath:
    """Calls `run` on the flat `inputs`, with fake tensors of this point's sizes for the dynamic ones."""
    environment = _RecordingShapeEnv(spans, point)
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    try:
        # Dynamo, which `torch.cond` would start, takes sizes for 2 or more.
        with torch.compiler.set_stance("force_eager"), computing_shapes(mode):
            run(_symbolic_inputs(inputs, axes, environment, point))
    except Exception as error:
        conditions = tuple(environment.conditions.values())
        if not environment.untracked and _is_raised_by_model(error):
            return ModelPath(conditions, rejects_input=True)
        return ModelPath(conditions, untracked=frozenset(spans))
    return ModelPath(tuple(environment.conditions.values()), frozenset(environment.untracked))


class _RecordingShapeEnv(symbolic_shapes.ShapeEnv):
    """Answers each question about sizes by their values at one point, and records those of the model."""

    def __init__(self, spans: Mapping[sympy.Symbol, Span], point: Point) -> None:
        super().__init__(specialize_zero_one=False)
        self.conditions: dict[sympy.Basic, Guard] = {}
        self.untracked: set[sympy.Symbol] = set()
        for symbol, span in spans.items():
            self.var_to_range[symbol] = ValueRanges(*span)
            self.backed_var_to_val[symbol] = sympy.Integer(point[symbol])
            if point[symbol] == 1:
                self.conditions[sympy.Eq(symbol, 1)] = Guard(sympy.Eq(symbol, 1))

    def evaluate_expr(self, orig_expr: sympy.Basic, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        formula = orig_expr
        if not formula.free_symbols <= self.backed_var_to_val.keys():
            # The answer depends on data.
            return super().evaluate_expr(formula, hint, *args, **kwargs)
        answer = formula.xreplace(self.backed_var_to_val) if hint is None else sympy.sympify(hint)
        caller = _calling_model_frame()
        if caller is not None and formula.free_symbols:
            self._record(formula, answer, caller)
        return answer

    def _record(self, formula: sympy.Basic, answer: sympy.Basic, caller: FrameType) -> None:
        if answer.is_Number:
            self.untracked |= formula.free_symbols
            return
        condition = formula if answer else sympy.Not(formula)
        if condition not in self.conditions or not self.conditions[condition].source:
            (line,) = traceback.extract_stack(caller, limit=1)
            self.conditions[condition] = Guard(condition, model_source_line(line))


def _calling_model_frame() -> FrameType | None:
    """Returns the frame of the model's code that asks for a size's value, or None if an operator asks."""
    frame = inspect.currentframe()
    entry_file = ""
    while frame is not None and frame.f_code.co_filename in (__file__, *_SYMBOLIC_FILES):
        entry_file = frame.f_code.co_filename
        frame = frame.f_back
    # An operator in C++ has no frame of its own, but it enters by `sym_node`.
    if frame is None or entry_file not in _ENTRY_FILES or is_in_pytorch(frame.f_code.co_filename):
        return None
    return frame


def _symbolic_inputs(
    inputs: Sequence[Any], axes: InputAxes, environment: symbolic_shapes.ShapeEnv, point: Point
) -> list[Any]:
    shapes = axes.shapes_at(point)
    symbolic = list(inputs)
    for axis in axes:
        shape: Any = shapes[axis.position]
        shape[axis.number] = environment.create_symintnode(axis.formula, hint=value_at(axis.size, point))
        symbolic[axis.position] = torch.empty(shape, dtype=inputs[axis.position].dtype)
    return symbolic


def _is_raised_by_model(error: Exception) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return not is_in_pytorch(last.filename) and (last.line or "").startswith(("raise ", "assert "))
