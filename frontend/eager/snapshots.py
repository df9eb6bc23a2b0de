"""Records and restores everything besides weights in which a model can keep a value between calls.

That covers its modules' attributes, the objects and containers within them, and the class attributes,
globals, closures and default arguments that its own code names.
"""

import copy
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import TreeSpec, tree_flatten

from ptekit.exir_ext.graph.provenance import is_in_pytorch
from ptekit.exir_ext.torch_internals import buffer_table, is_fake, is_traceable_wrapper_subclass

# The value of a variable that does not exist yet.
ABSENT: Any = object()

_BASE_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()
_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic)
_CONTAINERS = (list, dict, set, deque)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True, eq=False)
class Scope:
    """A set of variables, such as the attributes of one object."""

    # The text before a variable's own name in a message.
    prefix: str
    read: Callable[[], dict[str, Any]]
    assign: Callable[[str, Any], None]
    delete: Callable[[str], object]


@dataclass(frozen=True)
class Variable:
    """One name in a scope. Its value is `ABSENT` while it does not exist."""

    scope: Scope
    key: str

    def __str__(self) -> str:
        return f"{self.scope.prefix}{self.key}"

    def get(self) -> Any:
        return self.scope.read().get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            self.scope.assign(self.key, value)
        elif self.key in self.scope.read():
            self.scope.delete(self.key)


@dataclass(frozen=True)
class FlatValue:
    """A variable's value at one time, as a flattened pytree. Its tensors, arrays and sets are copies."""

    structure: TreeSpec
    leaves: list[Any]

    @classmethod
    def of(cls, value: Any) -> "FlatValue":
        leaves, structure = tree_flatten(value)
        return cls(structure, list(map(_copy_of_leaf, leaves)))

    def matches(self, value: Any) -> bool:
        leaves, structure = tree_flatten(value)
        return structure == self.structure and all(map(is_same, leaves, self.leaves))


class Snapshot:
    """A model's variables at the time that the snapshot is made."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._values: dict[Scope, dict[str, Any]] = {}
        self._flat_values: dict[Variable, FlatValue] = {}
        # Each mutable container, with a shallow copy of it.
        self._containers: list[tuple[Any, Any]] = []
        # Each tensor or array, with a copy of its elements, by its `id`.
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._weights = {id(weight) for weight in (*module.parameters(), *module.buffers())}
        self._seen = {id(submodule) for submodule in module.modules()}
        self._pending: deque[Scope] = deque()
        for path, submodule in module.named_modules():
            self._pending += self._module_scopes(path, submodule)
        while self._pending:
            self._record(self._pending.popleft())

    def changed(self) -> list[Variable]:
        """Returns the variables that have changed, appeared or been deleted since the snapshot."""
        changed = []
        for scope, before in self._values.items():
            now = scope.read()
            for key in {**before, **now}:
                variable = Variable(scope, key)
                value = now.get(key, ABSENT)
                if recorded := self._flat_values.get(variable):
                    is_unchanged = recorded.matches(value)
                else:
                    is_unchanged = is_same(before.get(key, ABSENT), value)
                if not is_unchanged:
                    changed.append(variable)
        return changed

    def restore(self) -> None:
        """Restores every variable and container, and the elements of tensors and arrays."""
        self.restore_references()
        for array, elements in self._arrays.values():
            if not is_same(array, elements):
                target = array.data if isinstance(array, torch.Tensor) else array
                target[...] = elements

    def restore_references(self, variables: Collection[Variable] | None = None) -> None:
        """Restores every container, and these variables or else all.

        It leaves tensors' elements as they are.
        """
        for scope, before in self._values.items():
            now = scope.read()
            for key in {**before, **now}:
                is_wanted = variables is None or Variable(scope, key) in variables
                if is_wanted and now.get(key, ABSENT) is not before.get(key, ABSENT):
                    Variable(scope, key).set(before.get(key, ABSENT))
        for container, items in self._containers:
            if list(map(id, _items(container))) != list(map(id, _items(items))):
                container.clear()
                if isinstance(container, dict | set):
                    container.update(items)
                else:
                    container.extend(items)

    def _record(self, scope: Scope) -> None:
        values = scope.read()
        self._values[scope] = values
        for key, value in values.items():
            if not isinstance(value, _SCALARS) and id(value) not in self._weights:
                self._visit(f"{scope.prefix}{key}", value)
                # A container that holds itself has no leaves to compare.
                with suppress(RecursionError):
                    leaves, structure = tree_flatten(value)
                    recorded = [self._recorded_leaf(leaf) for leaf in leaves]
                    self._flat_values[Variable(scope, key)] = FlatValue(structure, recorded)

    def _recorded_leaf(self, leaf: Any) -> Any:
        """Returns a copy of a leaf to compare with later. No array is copied twice, and no weight at all."""
        if id(leaf) in self._arrays:
            _, elements = self._arrays[id(leaf)]
            return elements
        return leaf if id(leaf) in self._weights else _copy_of_leaf(leaf)

    def _visit(self, name: str, value: Any) -> None:
        """Records the arrays and containers within a value, and queues the scopes that it leads to."""
        if isinstance(value, _SCALARS) or id(value) in self._seen or id(value) in self._weights:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays[id(value)] = (value, _copy_of_leaf(value))
        elif isinstance(value, (*_CONTAINERS, tuple)):
            if isinstance(value, _CONTAINERS):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items:
                self._visit(f"{name}[{key!r}]", item)
        elif isinstance(value, FunctionType):
            self._pending += _function_scopes(value)
        elif isinstance(value, MethodType):
            self._visit(name, value.__func__)
            self._visit(name, value.__self__)
        elif isinstance(value, partial):
            self._visit(name, (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, type):
            self._pending += map(_class_scope, filter(_is_user_class, value.__mro__))
        elif not isinstance(value, ModuleType | logging.Logger):
            self._visit(name, type(value))
            if isinstance(value, torch.nn.Module) or not type(value).__module__.startswith("torch."):
                self._pending += _object_scopes(f"{name}.", value)

    def _module_scopes(self, path: str, module: torch.nn.Module) -> Iterator[Scope]:
        prefix = f"{path}." if path else ""
        yield from _object_scopes(prefix, module)
        # A buffer that is None, or that a call registers, is not among the weights.
        buffers = buffer_table(module)
        weights = {name for name, buffer in buffers.items() if buffer is not None}
        yield _dict_scope(prefix, buffers, lambda key: key not in weights)
        if _is_user_class(type(module)):
            yield _dict_scope("", {type(module).__name__: type(module)})


def _dict_scope(
    prefix: str, values: dict[str, Any], is_included: Callable[[str], bool] = lambda _: True
) -> Scope:
    def read() -> dict[str, Any]:
        return {key: value for key, value in values.items() if is_included(key)}

    return Scope(prefix, read, values.__setitem__, values.pop)


def _object_scopes(prefix: str, owner: Any) -> Iterator[Scope]:
    if isinstance(attributes := getattr(owner, "__dict__", None), dict):
        excluded = _BASE_MODULE_ATTRIBUTES if isinstance(owner, torch.nn.Module) else ()
        yield _dict_scope(prefix, attributes, lambda key: key not in excluded)
    if _is_user_class(type(owner)) and hasattr(owner, "__slots__"):
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
        yield Scope(
            prefix,
            lambda: {name: getattr(owner, name) for name in slots if hasattr(owner, name)},
            partial(object.__setattr__, owner),
            partial(object.__delattr__, owner),
        )


def _class_scope(kind: type) -> Scope:
    def read() -> dict[str, Any]:
        members = vars(kind).items()
        return {key: value for key, value in members if not key.startswith("__") or key == "__call__"}

    return Scope(f"{kind.__name__}.", read, partial(setattr, kind), partial(delattr, kind))


def _function_scopes(function: FunctionType) -> Iterator[Scope]:
    """Yields the scopes of the variables that a user's function names.

    For a library's function, it yields only the function that it wraps, if any.
    """
    if not _is_user_file(function.__code__.co_filename):
        if hasattr(function, "__wrapped__"):
            yield _dict_scope("", {function.__name__: function.__wrapped__})
        return
    names = set(_names_in(function.__code__))
    yield _dict_scope("the global ", function.__globals__, names.__contains__)
    yield _dict_scope(f"{function.__name__}.", vars(function))
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield _dict_scope("a default argument of ", {function.__name__: defaults})
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    yield Scope(
        "the variable ",
        lambda: {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()},
        lambda name, value: setattr(cells[name], "cell_contents", value),
        lambda name: delattr(cells[name], "cell_contents"),
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def _is_user_file(file: str) -> bool:
    return not (file.startswith((*_LIBRARY_FOLDERS, "<frozen")) or is_in_pytorch(file))


def _is_user_class(kind: type) -> bool:
    """Says whether a class is the user's and no library's. One that was defined in a notebook has no file."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_user_file(file) if file else kind.__module__ not in sys.builtin_module_names


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _copy_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf if is_traceable_wrapper_subclass(leaf) or is_fake(leaf) else leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | set) else leaf


def _metadata(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def is_same(one: Any, other: Any) -> bool:
    """Compares tensors, arrays, sets and plain values by value, and anything else by identity."""
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if _metadata(one) != _metadata(other):
            return False
        if is_fake(one) or is_fake(other):
            return False
        if one.is_meta or one.layout != torch.strided:
            return True
        return one.equal(other) or bool(one.isclose(other, rtol=0, atol=0, equal_nan=True).all())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    return isinstance(one, (*_SCALARS, set)) and type(one) is type(other) and bool(one == other)
