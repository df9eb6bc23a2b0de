"""Finds the state that a model keeps outside its buffers, where `torch.export` would freeze it.

The model is run on a few different inputs, and each variable that changes is one of three things:

- It is only written, as a log is. That is no state.
- It holds tensors and numbers in a fixed arrangement. Those become buffers for the time of the trace.
- It is set once, as a cache is. The trace takes what a first call would.

Anything else is refused. Whatever is guessed here is then checked, by running the trace beside the model.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph.evaluation import agree
from ptekit.exir_ext.torch_internals import is_fake
from ptekit.frontend.eager.running import Inputs, run_seeded, state_restored, varied
from ptekit.frontend.eager.snapshots import Contents, Snapshot, Variable, is_same

ADVICE = "Keep state in buffers of a fixed shape, from register_buffer, and write to them in place"

_LEAST_CALLS = 4
# A container that is still growing after so many calls is taken to grow for ever.
_MOST_CALLS = 16
_NUMBER_DTYPES = {int: torch.int64, float: torch.float64}


class HiddenState:
    """It is empty until `find` is called. It leaves the model as it was."""

    def __init__(self, module: torch.nn.Module, inputs: Inputs) -> None:
        self._module = module
        self._inputs = inputs
        self._parameters: Container[str] | None = None
        # The variables that calls change, and those of them that calls read too.
        self.changed: list[Variable] = []
        self.read: list[Variable] = []
        self.changed_weights: list[str] = []
        # Those that become buffers, each with its first contents, in which the tensors are the state.
        self.promoted: dict[Variable, Contents] = {}
        # The number of calls after which a value has passed through all of them.
        self.depth = 0

    def find(self, parameters: Container[str] | None) -> None:
        """`parameters` names those that the model writes to, or is None if that is not known.

        Raises a UsageError if the model does not run on its inputs.
        """
        self._parameters = parameters
        with state_restored(self._module, parameters) as changes:
            try:
                first = run_seeded(self._module, self._inputs)
            except UsageError as error:
                # A custom operator may run in the runtime alone.
                if isinstance(error.__cause__, NotImplementedError):
                    return
                raise
            self._try_call(varied(self._inputs, seed=1))
            again = self._try_call(self._inputs)
            self.changed = changes.snapshot.changed()
        self.changed_weights = changes.weights
        self.read = self._those_read(first)
        if self.read:
            self._promote(self._history())
        elif (
            not changes.weights
            and again is not None
            and (any(map(is_fake, first)) or not agree(again, first))
        ):
            raise PtekitError(
                "the model gives different results for the same input, so it keeps state that torch.export "
                f"cannot see, or draws random numbers outside PyTorch. {ADVICE}"
            )

    def refusal(self, cause: str, variables: Sequence[Variable] = ()) -> PtekitError:
        names = ", ".join(map(str, variables or self.read))
        return PtekitError(f"the model keeps state in {names}, which is no buffer, and {cause}. {ADVICE}")

    @contextmanager
    def as_buffers(self) -> Iterator[None]:
        """Within this block, a call takes the state from buffers, and leaves each variable as it was."""
        module = self._module
        snapshot = Snapshot(module)
        # For each variable, the name of the buffer for each leaf that is state.
        names = {
            variable: {
                position: f"hidden_state_{number}_{position}"
                for position, leaf in enumerate(contents.leaves)
                if isinstance(leaf, torch.Tensor)
            }
            for number, (variable, contents) in enumerate(self.promoted.items())
        }

        def load(*_: object) -> None:
            for variable, contents in self.promoted.items():
                leaves = list(contents.leaves)
                for position, name in names[variable].items():
                    leaves[position] = module.get_buffer(name).clone()
                variable.set(tree_unflatten(leaves, contents.structure))

        def store(*_: object) -> None:
            for variable in self.promoted:
                leaves, _structure = tree_flatten(variable.get())
                for position, name in names[variable].items():
                    module.get_buffer(name).copy_(leaves[position])
            snapshot.restore_references(self.changed)

        for variable, contents in self.promoted.items():
            for position, name in names[variable].items():
                module.register_buffer(name, contents.leaves[position].clone())
        try:
            with module.register_forward_pre_hook(load), module.register_forward_hook(store):
                yield
        finally:
            snapshot.restore()

    def _try_call(self, inputs: Inputs) -> list[Any] | None:
        """A model may reject values of ours, and a cache may be full after one call."""
        try:
            return run_seeded(self._module, inputs)
        except UsageError:
            return None

    def _those_read(self, expected: list[Any]) -> list[Variable]:
        """A variable is not read if a first call gives the same results with nothing usable in it."""

        def are_unread(variables: list[Variable]) -> bool:
            with state_restored(self._module, self._parameters):
                for variable in variables:
                    variable.set(_Unreadable())
                results = self._try_call(self._inputs)
            return results is not None and agree(results, expected)

        if not self.changed or are_unread(self.changed):
            return []
        return [variable for variable in self.changed if not are_unread([variable])] or self.changed

    def _history(self) -> dict[Variable, list[Contents]]:
        """Returns each variable's contents at the start and after each call, until their forms settle."""
        history = {variable: [Contents.of(variable.get())] for variable in self.read}
        with state_restored(self._module, self._parameters):
            for number in range(1, _MOST_CALLS + 1):
                if (
                    self._try_call(varied(self._inputs, number)) is None
                    and self._try_call(self._inputs) is None
                ):
                    break
                for variable, contents in history.items():
                    contents.append(Contents.of(variable.get()))
                self.depth = number
                if number >= _LEAST_CALLS and all(_have_one_form(*each[-2:]) for each in history.values()):
                    break
        return history

    def _promote(self, history: dict[Variable, list[Contents]]) -> None:
        for variable, contents in history.items():
            start, *later = contents
            is_set_once = all(_are_same(each, later[0]) for each in later)
            if is_set_once and not (_have_one_form(start, contents[-1]) and _has_tensors(start)):
                continue
            if not _have_one_form(*contents[-2:]):
                raise self.refusal("it keeps growing, or changing its shape", [variable])
            if (first := _first_value(start, later)) is None:
                raise self.refusal("a program can keep only tensors and numbers", [variable])
            self.promoted[variable] = first
            self.depth += len(first.leaves)


def _first_value(start: Contents, later: list[Contents]) -> Contents | None:
    """Gives the settled form, with a tensor for each leaf that changes.

    A variable that starts in another form, such as None or an empty list, is taken to start from zeros.
    """
    settled = later[-1]
    alike = [each for each in (start, *later) if each.structure == settled.structure]
    leaves = []
    for position, leaf in enumerate(settled.leaves):
        values = [each.leaves[position] for each in alike]
        if isinstance(leaf, torch.Tensor):
            value = torch.zeros_like(leaf)
        elif all(is_same(each, leaf) for each in values):
            leaves.append(leaf)
            continue
        elif type(leaf) in _NUMBER_DTYPES:
            value = torch.zeros((), dtype=_NUMBER_DTYPES[type(leaf)])
        else:
            return None
        given = start.leaves[position] if start.structure == settled.structure else None
        if isinstance(given, int | float) or _broadcasts(given, value):
            value.copy_(torch.as_tensor(given, dtype=value.dtype))
        leaves.append(value)
    return Contents(settled.structure, leaves)


def _broadcasts(given: Any, value: torch.Tensor) -> bool:
    if not isinstance(given, torch.Tensor) or given.dim() > value.dim():
        return False
    return all(own in (1, size) for own, size in zip(given.shape[::-1], value.shape[::-1], strict=False))


def _have_one_form(one: Contents, other: Contents) -> bool:
    def form(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else type(leaf)

    return one.structure == other.structure and list(map(form, one.leaves)) == list(map(form, other.leaves))


def _are_same(one: Contents, other: Contents) -> bool:
    return one.structure == other.structure and all(map(is_same, one.leaves, other.leaves))


def _has_tensors(contents: Contents) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in contents.leaves)


class _Unreadable:
    """Stands in for a counter or a log. It can be added to, and fails if anything is asked of it."""

    def _ignore(self, *_: object) -> Self:
        return self

    def _refuse(self, *_: object) -> Any:
        raise TypeError("the variable is read")

    __add__ = __sub__ = __setitem__ = append = appendleft = extend = add = update = _ignore
    __bool__ = __eq__ = __ne__ = _refuse
