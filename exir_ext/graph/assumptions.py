"""Keeps each stage after the first trace from narrowing a range, or from holding for the example alone.

Those stages trace again, and PyTorch answers each question about a size from the example. Here the answers
leave no guard behind. Where one is false for other sizes in the domain, the stage's result is tried there.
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
from ptekit.exir_ext.torch_internals import guards_diverted, retrace


class AssumedSize(PtekitError):
    """A trace holds for only some of the sizes that the program must take."""


@dataclass
class _Watch:
    axes: InputAxes
    domain: Domain
    # For each stage that is under way, what it has assumed so far.
    stages: list[dict[sympy.Basic, None]] = field(default_factory=list)
    _doubts: dict[sympy.Basic, list[Point]] = field(default_factory=dict)

    def note(self, assumption: sympy.Basic) -> None:
        for assumptions in self.stages:
            assumptions[assumption] = None

    def doubts(self, assumption: sympy.Basic) -> list[Point]:
        """Returns the smallest point at which an assumption fails, and one that is a little larger."""
        if assumption not in self._doubts:
            is_known = assumption.free_symbols and assumption.free_symbols <= self.domain.spans.keys()
            found = self.domain.counterexamples(Guard(assumption)) if is_known else []
            # Different formulas often agree at the very smallest sizes.
            self._doubts[assumption] = found[:1] + found[1:8][-1:]
        return self._doubts[assumption]


# By the identity of the shape environment.
_watches: ContextVar[Mapping[int, _Watch]] = ContextVar("watches")


@contextmanager
def sizes_protected(*methods: ExportedProgram) -> Iterator[None]:
    """Within this block, nothing narrows a range of these programs, or fixes one of their sizes."""
    watches = dict(_watches.get({}))
    with ExitStack() as stack:
        for program in methods:
            axes = InputAxes(program)
            environment = next((axis.environment for axis in axes), None)
            if environment is not None and id(environment) not in watches:
                watches[id(environment)] = watch = _Watch(axes, domain_of(program))
                stack.enter_context(guards_diverted(environment, watch.note))
        stack.callback(_watches.reset, _watches.set(watches))
        yield


@contextmanager
def assumptions_tried(
    values: Sequence[Any], what: str, is_right_at: Callable[[Point], bool]
) -> Iterator[None]:
    """Raises AssumedSize if what the block traces from these fake values is wrong for other sizes."""
    sizes = (size for value in tree_leaves(values) for size in getattr(value, "shape", [value]))
    environment = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if (watch := _watches.get({}).get(id(environment))) is None:
        yield
        return
    assumptions: dict[sympy.Basic, None] = {}
    watch.stages.append(assumptions)
    try:
        yield
    finally:
        watch.stages.pop()
    tried: list[Point] = []
    for assumption in assumptions:
        for point in watch.doubts(assumption):
            if point not in tried and not is_right_at(point):
                where = watch.axes.describe(point, Guard(assumption).symbols)
                raise AssumedSize(f"PyTorch's {what} assumes {assumption}, and is wrong where {where}")
            tried.append(point)


def agree_at(
    point: Point, values: Sequence[Any], original: Callable[..., Any], traced: Callable[..., Any]
) -> bool:
    """Compares two functions on inputs that are shaped as these fake values are at a point."""
    generator = torch.Generator().manual_seed(0)

    def filled(x: torch.Tensor) -> torch.Tensor:
        # Such floats are in the domain of most functions, and such integers are valid as indices.
        numbers = torch.rand(x.shape, generator=generator)
        return (numbers if x.is_floating_point() else numbers > 0.5).to(x.dtype)

    def run(function: Callable[..., Any]) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return function(*tree_map_only(torch.Tensor, torch.clone, inputs))

    try:
        inputs = tree_map_only(torch.Tensor, filled, empty_at(list(values), point))
        expected = run(original)
    except Exception:
        # The point is no valid input, a size depends on data, or the operator has no kernel here.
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

    with sizes_protected(program), assumptions_tried(values, "second trace of the model", is_right_at):
        retrace(program, decompositions)
