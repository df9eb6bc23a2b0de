"""Keeps the stages after the first trace from shrinking a size's range, or from specializing on the example.

Those stages trace again, and PyTorch decides each condition on a size from the example's sizes. Here such a
decision is recorded as an assumption and leaves no guard behind. If an assumption is false for other sizes in
the domain, the stage's result is tested at those sizes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.graph.domain import Domain, Guard, Point, empty_at
from ptekit.exir_ext.graph.evaluation import agree, stateful_function
from ptekit.exir_ext.patches.data_sizes import branch_sizes_from_one
from ptekit.exir_ext.patches.guards import guards_diverted
from ptekit.exir_ext.torch_internals import retrace


class AssumedSize(PtekitError):
    """The error for a trace that is valid for only some of the sizes that the program must accept."""


@dataclass
class _AssumptionRecorder:
    """Collects what tracing assumes about the sizes of one program."""

    axes: InputAxes
    domain: Domain
    # Holds, for each stage that is under way, the assumptions that it has made so far, in order.
    stages: list[dict[sympy.Basic, None]] = field(default_factory=list)
    _failing_points: dict[sympy.Basic, list[Point]] = field(default_factory=dict)

    def record(self, assumption: sympy.Basic) -> None:
        for assumptions in self.stages:
            assumptions[assumption] = None

    def failing_points(self, assumption: sympy.Basic) -> list[Point]:
        """Returns the smallest point at which an assumption fails, and one that is a little larger."""
        if assumption not in self._failing_points:
            is_known = assumption.free_symbols and assumption.free_symbols <= self.domain.spans.keys()
            points = self.domain.counterexamples(Guard(assumption)) if is_known else []
            # Different formulas often agree at the very smallest sizes, so one later point is taken too.
            smallest = points[:1]
            larger = points[1:8][-1:]
            self._failing_points[assumption] = smallest + larger
        return self._failing_points[assumption]


# Holds the active recorders, by the `id` of their shape environments.
_recorders: ContextVar[Mapping[int, _AssumptionRecorder]] = ContextVar("recorders")


@contextmanager
def sizes_protected(*methods: ExportedProgram) -> Iterator[None]:
    """Keeps tracing within the block from shrinking these programs' ranges or specializing their sizes."""
    recorders = dict(_recorders.get({}))
    with ExitStack() as stack:
        for program in methods:
            axes = InputAxes(program)
            environment = next((axis.environment for axis in axes), None)
            if environment is not None and id(environment) not in recorders:
                recorder = _AssumptionRecorder(axes, domain_of(program))
                recorders[id(environment)] = recorder
                stack.enter_context(guards_diverted(environment, recorder.record))
        token = _recorders.set(recorders)
        stack.callback(_recorders.reset, token)
        yield


@contextmanager
def assumptions_tested(
    values: Sequence[Any], what: str, is_right_at: Callable[[Point], bool]
) -> Iterator[None]:
    """Raises AssumedSize if what the block traces from these fake values is wrong for other sizes.

    `is_right_at` tests the trace at a point, and `what` names the trace in the error.
    """
    sizes = (size for value in tree_leaves(values) for size in getattr(value, "shape", [value]))
    environment = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    recorder = _recorders.get({}).get(id(environment))
    if recorder is None:
        yield
        return
    assumptions: dict[sympy.Basic, None] = {}
    recorder.stages.append(assumptions)
    try:
        yield
    finally:
        recorder.stages.pop()
    tested: list[Point] = []
    for assumption in assumptions:
        for point in recorder.failing_points(assumption):
            if point not in tested and not is_right_at(point):
                where = recorder.axes.describe(point, Guard(assumption).symbols)
                raise AssumedSize(f"PyTorch's {what} assumes {assumption}, and is wrong where {where}")
            tested.append(point)


def agree_at(
    point: Point, values: Sequence[Any], original: Callable[..., Any], traced: Callable[..., Any]
) -> bool:
    """Says whether two functions agree on random inputs with the shapes that fake values have at a point."""
    generator = torch.Generator().manual_seed(0)

    def random_like(x: torch.Tensor) -> torch.Tensor:
        # Floats in [0, 1) are in the domain of most functions, and the integers 0 and 1 are usually valid
        # indices.
        numbers = torch.rand(x.shape, generator=generator)
        return (numbers if x.is_floating_point() else numbers > 0.5).to(x.dtype)

    def run(function: Callable[..., Any]) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return function(*tree_map_only(torch.Tensor, torch.clone, inputs))

    try:
        inputs = tree_map_only(torch.Tensor, random_like, empty_at(list(values), point))
        expected = run(original)
    except Exception:
        # The point is not a valid input, a size depends on data, or the operator has no CPU kernel.
        return True
    try:
        return agree(run(traced), expected)
    except Exception:
        return False


def retrace_for_all_sizes(program: ExportedProgram, decompositions: Mapping[Any, Any]) -> None:
    """Runs `run_decompositions` in place, and raises AssumedSize if that loses part of the domain."""
    values = [node.meta.get("val") for node in programs.user_inputs(program)]
    before = programs.copy_program(program) if list(InputAxes(program)) else program

    def is_right_at(point: Point) -> bool:
        return agree_at(point, values, stateful_function(before), stateful_function(program))

    with (
        sizes_protected(program),
        assumptions_tested(values, "second trace of the model", is_right_at),
        branch_sizes_from_one(),
    ):
        retrace(program, decompositions)
