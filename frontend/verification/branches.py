"""Looks for inputs that take the branches of `torch.cond` which the other calls leave out."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.provenance import is_in_ptekit, is_in_pytorch
from ptekit.frontend.eager.running import Inputs, state_restored, with_integers
from ptekit.frontend.verification.calls import RANDOM, Proposal
from ptekit.frontend.verification.reference_model import ReferenceModel


class _Branch(NamedTuple):
    # The file and the line of the call to `torch.cond`.
    place: str
    predicate: bool


def calls_for_other_branches(
    model: ReferenceModel, planned: list[Proposal], unchecked: list[str]
) -> list[Proposal]:
    """Returns further calls, each of which takes a new branch. It notes the branches that none takes."""
    example = planned[0].safest
    taken = _branches_taken(model, [example])
    if not taken:
        return []
    for proposal in planned[1:]:
        taken |= _branches_taken(model, proposal.candidates)
    further = []
    for inputs in _unlike(example):
        if _left_out(taken) and (new := _branches_taken(model, [inputs]) - taken):
            taken |= new
            further.append(Proposal(RANDOM, [inputs]))
    for branch in _left_out(taken):
        side = "true" if branch.predicate else "false"
        unchecked.append(f"the {side} branch of torch.cond at {branch.place}, which no call took")
    return further


def _left_out(taken: set[_Branch]) -> list[_Branch]:
    return sorted({_Branch(branch.place, not branch.predicate) for branch in taken} - taken)


def _unlike(example: Inputs) -> Iterator[Inputs]:
    """Yields inputs with other signs and magnitudes than the example has."""

    def scaled(factor: float) -> Inputs:
        return tree_map_only(torch.Tensor, lambda x: x * factor if x.is_floating_point() else x, example)

    yield from map(scaled, (-1, 0.01, 100, -100))
    yield tree_map_only(torch.Tensor, lambda x: ~x if x.dtype == torch.bool else x, example)
    yield from (with_integers(example, value) for value in (0, 1, -1))


def _branches_taken(model: ReferenceModel, candidates: list[Inputs]) -> set[_Branch]:
    """Returns the branches that the model takes for the first of these inputs that it accepts."""
    for inputs in candidates:
        with (
            suppress(UsageError),
            state_restored(model.module),
            torch.compiler.set_stance("force_eager"),
            _Watcher() as watcher,
        ):
            model.call(inputs)
            return watcher.taken
    return set()


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.taken: set[_Branch] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.ops.higher_order.cond:
            return func(*args, **(kwargs or {}))
        predicate, if_true, if_false, operands = args
        self.taken.add(_Branch(_caller(), bool(predicate)))
        # The mode is off while it handles a call, and must see the branches inside this one.
        with self:
            return (if_true if predicate else if_false)(*operands)


def _caller() -> str:
    """Returns the innermost line of the model. For a traced model, that is a line of generated code."""
    frames = reversed(traceback.extract_stack())
    frame = next(
        frame
        for frame in frames
        if frame.filename.startswith("<")
        or not (is_in_pytorch(frame.filename) or is_in_ptekit(frame.filename))
    )
    return f"{PurePath(frame.filename).name}:{frame.lineno}"
