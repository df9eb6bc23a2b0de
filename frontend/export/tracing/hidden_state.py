"""Finds the state that a model keeps outside its buffers, where `torch.export` would freeze it.

The model is run on a few different inputs, and each variable that changes is one of three things:

- It is only written, as a log is. That is not state.
- It holds tensors and numbers in a fixed layout. Those become buffers while the model is traced.
- It is set once, as a cache is. The trace takes what a first call would.

Anything else is refused. These guesses are checked later, by comparing the trace with the model.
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
from ptekit.frontend.eager.snapshots import FlatValue, Snapshot, Variable, is_same

ADVICE = "Keep state in buffers of a fixed shape, from register_buffer, and write to them in place"

_LEAST_CALLS = 4
# A container that is still growing after so many calls is taken to grow for ever.
_MOST_CALLS = 16
_NUMBER_DTYPES = {int: torch.int64, float: torch.float64}


class HiddenState:
    """The state that a model keeps outside its buffers.

    The lists are empty until `find` is called. No method leaves the model changed.
    """

    def __init__(self, module: torch.nn.Module, inputs: Inputs) -> None:
        self._module = module
        self._inputs = inputs
        self._parameters: Container[str] | None = None
        # The variables that calls change, and those among them that calls also read.
        self.changed: list[Variable] = []
        self.read: list[Variable] = []
        self.changed_weights: list[str] = []
        # The variables that become buffers, each with its initial value, whose tensors are the state.
        self.promoted: dict[Variable, FlatValue] = {}
        # The number of calls after which a value has passed through all of the state.
        self.depth = 0

    def find(self, parameters: Container[str] | None) -> None:
        """Runs the model to find its hidden state. Raises a UsageError if it does not run on its inputs.

        `parameters` names the parameters that the model writes to, or is None if that is not known.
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
        self.read = self._variables_read(first)
        if self.read:
            self._promote(self._history())
            return
        if changes.weights or again is None:
            return
        if any(map(is_fake, first)) or not agree(again, first):
            raise PtekitError(
                "the model gives different results for the same input, so it keeps state that torch.export "
                f"cannot see, or draws random numbers outside PyTorch. {ADVICE}"
            )

    def refusal(self, cause: str, variables: Sequence[Variable] = ()) -> PtekitError:
        names = ", ".join(map(str, variables or self.read))
        return PtekitError(f"the model keeps state in {names}, which is no buffer, and {cause}. {ADVICE}")

    @contextmanager
    def as_buffers(self) -> Iterator[None]:
        """Makes calls within the block take the state from buffers, and leave each variable as it was."""
        module = self._module
        snapshot = Snapshot(module)
        # For each variable, the name of the buffer for each leaf that is state.
        names: dict[Variable, dict[int, str]] = {}
        for number, (variable, initial) in enumerate(self.promoted.items()):
            names[variable] = {
                position: f"hidden_state_{number}_{position}"
                for position, leaf in enumerate(initial.leaves)
                if isinstance(leaf, torch.Tensor)
            }

        def load(*_: object) -> None:
            for variable, initial in self.promoted.items():
                leaves = list(initial.leaves)
                for position, name in names[variable].items():
                    leaves[position] = module.get_buffer(name).clone()
                variable.set(tree_unflatten(leaves, initial.structure))

        def store(*_: object) -> None:
            for variable in self.promoted:
                leaves, _structure = tree_flatten(variable.get())
                for position, name in names[variable].items():
                    module.get_buffer(name).copy_(leaves[position])
            snapshot.restore_references(self.changed)

        for variable, initial in self.promoted.items():
            for position, name in names[variable].items():
                module.register_buffer(name, initial.leaves[position].clone())
        try:
            with module.register_forward_pre_hook(load), module.register_forward_hook(store):
                yield
        finally:
            snapshot.restore()

    def _try_call(self, inputs: Inputs) -> list[Any] | None:
        """Returns the outputs of a call, or None if it fails.

        A model may reject the varied inputs, and a cache may be full after one call.
        """
        try:
            return run_seeded(self._module, inputs)
        except UsageError:
            return None

    def _variables_read(self, expected: list[Any]) -> list[Variable]:
        """Returns the changed variables that a call reads.

        A variable is unread if a first call gives the `expected` results with an unusable stub in its place.
        """

        def are_unread(variables: list[Variable]) -> bool:
            with state_restored(self._module, self._parameters):
                for variable in variables:
                    variable.set(_Unreadable())
                results = self._try_call(self._inputs)
            return results is not None and agree(results, expected)

        if not self.changed or are_unread(self.changed):
            return []
        return [variable for variable in self.changed if not are_unread([variable])] or self.changed

    def _history(self) -> dict[Variable, list[FlatValue]]:
        """Returns each variable's value at the start and after each call, until the layouts stop changing."""
        history = {variable: [FlatValue.of(variable.get())] for variable in self.read}
        with state_restored(self._module, self._parameters):
            for number in range(1, _MOST_CALLS + 1):
                outputs = self._try_call(varied(self._inputs, number))
                if outputs is None:
                    outputs = self._try_call(self._inputs)
                if outputs is None:
                    break
                for variable, values in history.items():
                    values.append(FlatValue.of(variable.get()))
                self.depth = number
                has_settled = all(_have_same_layout(*values[-2:]) for values in history.values())
                if number >= _LEAST_CALLS and has_settled:
                    break
        return history

    def _promote(self, history: dict[Variable, list[FlatValue]]) -> None:
        """Chooses the variables that become buffers, and refuses those that no buffer could hold."""
        for variable, values in history.items():
            start, *later = values
            is_set_once = all(_are_same(value, later[0]) for value in later)
            if is_set_once and not (_have_same_layout(start, values[-1]) and _has_tensors(start)):
                continue
            if not _have_same_layout(*values[-2:]):
                raise self.refusal("it keeps growing, or changing its shape", [variable])
            initial = _initial_value(start, later)
            if initial is None:
                raise self.refusal("a program can keep only tensors and numbers", [variable])
            self.promoted[variable] = initial
            self.depth += len(initial.leaves)


def _initial_value(start: FlatValue, later: list[FlatValue]) -> FlatValue | None:
    """Returns a variable's initial value in its final layout, with a tensor for each leaf that changes.

    A variable that starts in another layout, such as None or an empty list, is taken to start from zeros. The
    result is None if a leaf that changes is neither a tensor nor a number.
    """
    settled = later[-1]
    same_structure = [flat for flat in (start, *later) if flat.structure == settled.structure]
    leaves = []
    for position, leaf in enumerate(settled.leaves):
        values = [flat.leaves[position] for flat in same_structure]
        if isinstance(leaf, torch.Tensor):
            value = torch.zeros_like(leaf)
        elif all(is_same(earlier, leaf) for earlier in values):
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
    return FlatValue(settled.structure, leaves)


def _broadcasts(given: Any, value: torch.Tensor) -> bool:
    if not isinstance(given, torch.Tensor) or given.dim() > value.dim():
        return False
    return all(
        given_size in (1, size)
        for given_size, size in zip(given.shape[::-1], value.shape[::-1], strict=False)
    )


def _have_same_layout(one: FlatValue, other: FlatValue) -> bool:
    """Says whether two values have one structure, and leaves of the same shapes and types."""

    def layout(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else type(leaf)

    return one.structure == other.structure and list(map(layout, one.leaves)) == list(
        map(layout, other.leaves)
    )


def _are_same(one: FlatValue, other: FlatValue) -> bool:
    return one.structure == other.structure and all(map(is_same, one.leaves, other.leaves))


def _has_tensors(contents: FlatValue) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in contents.leaves)


class _Unreadable:
    """A stub for a counter or a log. It can be added to, and raises an error when it is read."""

    def _ignore(self, *_: object) -> Self:
        return self

    def _refuse(self, *_: object) -> Any:
        raise TypeError("the variable is read")

    __add__ = __sub__ = __setitem__ = append = appendleft = extend = add = update = _ignore
    __bool__ = __eq__ = __ne__ = _refuse
