"""Everything besides weights in which a model can keep a value between calls.

That is its modules' attributes, the objects and containers within them, and the class attributes, globals,
closures and default arguments that its own code names.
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

_MODULES_OWN = vars(torch.nn.Module()).keys()
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic)
_CONTAINERS = (list, dict, set, deque)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True, eq=False)
class Scope:
    """A set of variables, such as the attributes of one object."""

    # What goes before a variable's own name in a message.
    prefix: str
    read: Callable[[], dict[str, Any]]
    assign: Callable[[str, Any], None]
    delete: Callable[[str], object]


@dataclass(frozen=True)
class Variable:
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
class Contents:
    """What a variable held at one time. Tensors, arrays and sets among the leaves are copies."""

    structure: TreeSpec
    leaves: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Contents":
        leaves, structure = tree_flatten(value)
        return cls(structure, list(map(_frozen, leaves)))

    def matches(self, value: Any) -> bool:
        leaves, structure = tree_flatten(value)
        return structure == self.structure and all(map(is_same, leaves, self.leaves))


class Snapshot:
    """A model's variables as they are now."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._values: dict[Scope, dict[str, Any]] = {}
        self._contents: dict[Variable, Contents] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._weights = {id(weight) for weight in (*module.parameters(), *module.buffers())}
        self._seen = {id(each) for each in module.modules()}
        self._pending = deque(
            scope for path, each in module.named_modules() for scope in self._of_module(path, each)
        )
        while self._pending:
            self._record(self._pending.popleft())

    def changed(self) -> list[Variable]:
        """Returns the variables that have changed, appeared or gone since."""
        found = []
        for scope, before in self._values.items():
            now = scope.read()
            for key in {**before, **now}:
                variable = Variable(scope, key)
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                contents = self._contents.get(variable)
                if not (contents.matches(new) if contents else is_same(old, new)):
                    found.append(variable)
        return found

    def restore(self) -> None:
        self.restore_references()
        for array, elements in self._arrays.values():
            if not is_same(array, elements):
                (array.data if isinstance(array, torch.Tensor) else array)[...] = elements

    def restore_references(self, variables: Collection[Variable] | None = None) -> None:
        """Puts back what containers hold, and what these variables do. It touches no tensor's elements."""
        for scope, before in self._values.items():
            now = scope.read()
            for key in {**before, **now}:
                is_wanted = variables is None or Variable(scope, key) in variables
                if is_wanted and now.get(key, ABSENT) is not before.get(key, ABSENT):
                    Variable(scope, key).set(before.get(key, ABSENT))
        for container, items in self._containers:
            if list(map(id, _items(container))) != list(map(id, _items(items))):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)

    def _record(self, scope: Scope) -> None:
        self._values[scope] = values = scope.read()
        for key, value in values.items():
            if not isinstance(value, _PLAIN) and id(value) not in self._weights:
                self._visit(f"{scope.prefix}{key}", value)
                # A container that holds itself has no leaves to compare.
                with suppress(RecursionError):
                    leaves, structure = tree_flatten(value)
                    frozen = [
                        self._arrays[id(x)][1] if id(x) in self._arrays else self._kept(x) for x in leaves
                    ]
                    self._contents[Variable(scope, key)] = Contents(structure, frozen)

    def _kept(self, leaf: Any) -> Any:
        return leaf if id(leaf) in self._weights else _frozen(leaf)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen or id(value) in self._weights:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays[id(value)] = (value, _frozen(value))
        elif isinstance(value, (*_CONTAINERS, tuple)):
            if isinstance(value, _CONTAINERS):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit(f"{name}[{key!r}]", item)
        elif isinstance(value, FunctionType):
            self._pending += _of_function(value)
        elif isinstance(value, MethodType):
            self._visit(name, value.__func__)
            self._visit(name, value.__self__)
        elif isinstance(value, partial):
            self._visit(name, (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, type):
            self._pending += map(_of_class, filter(_is_users_class, value.__mro__))
        elif not isinstance(value, ModuleType | logging.Logger):
            self._visit(name, type(value))
            if isinstance(value, torch.nn.Module) or not type(value).__module__.startswith("torch."):
                self._pending += _of_object(f"{name}.", value)

    def _of_module(self, path: str, module: torch.nn.Module) -> Iterator[Scope]:
        prefix = f"{path}." if path else ""
        yield from _of_object(prefix, module)
        # A buffer that is None, or that a call registers, is not among the weights.
        buffers = buffer_table(module)
        weights = {name for name, buffer in buffers.items() if buffer is not None}
        yield _of_dict(prefix, buffers, lambda key: key not in weights)
        if _is_users_class(type(module)):
            yield _of_dict("", {type(module).__name__: type(module)}, lambda _: True)


def _of_dict(prefix: str, values: dict[str, Any], is_included: Callable[[str], bool]) -> Scope:
    def read() -> dict[str, Any]:
        return {key: value for key, value in values.items() if is_included(key)}

    return Scope(prefix, read, values.__setitem__, values.pop)


def _of_object(prefix: str, owner: Any) -> Iterator[Scope]:
    if isinstance(attributes := getattr(owner, "__dict__", None), dict):
        own = _MODULES_OWN if isinstance(owner, torch.nn.Module) else ()
        yield _of_dict(prefix, attributes, lambda key: key not in own)
    if _is_users_class(type(owner)) and hasattr(owner, "__slots__"):
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
        yield Scope(
            prefix,
            lambda: {name: getattr(owner, name) for name in slots if hasattr(owner, name)},
            partial(object.__setattr__, owner),
            partial(object.__delattr__, owner),
        )


def _of_class(kind: type) -> Scope:
    def read() -> dict[str, Any]:
        members = vars(kind).items()
        return {key: value for key, value in members if not key.startswith("__") or key == "__call__"}

    return Scope(f"{kind.__name__}.", read, partial(setattr, kind), partial(delattr, kind))


def _of_function(function: FunctionType) -> Iterator[Scope]:
    """Gives the variables that a function of the user's names. Of a library's, it gives what that wraps."""
    if not _is_users_file(function.__code__.co_filename):
        if hasattr(function, "__wrapped__"):
            yield _of_dict("", {function.__name__: function.__wrapped__}, lambda _: True)
        return
    names = set(_names_in(function.__code__))
    yield _of_dict("the global ", function.__globals__, names.__contains__)
    yield _of_dict(f"{function.__name__}.", vars(function), lambda _: True)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield _of_dict("a default argument of ", {function.__name__: defaults}, lambda _: True)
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
def _is_users_file(file: str) -> bool:
    return not (file.startswith((*_LIBRARIES, "<frozen")) or is_in_pytorch(file))


def _is_users_class(kind: type) -> bool:
    """A class that was defined in a notebook has no file."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_users_file(file) if file else kind.__module__ not in sys.builtin_module_names


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _frozen(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf if is_traceable_wrapper_subclass(leaf) or is_fake(leaf) else leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | set) else leaf


def is_same(one: Any, other: Any) -> bool:
    """Compares tensors, arrays, sets and plain values by value, and anything else by identity."""
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype, one.device, one.layout) != (
            other.shape,
            other.dtype,
            other.device,
            other.layout,
        ):
            return False
        if is_fake(one) or is_fake(other):
            return False
        if one.is_meta or one.layout != torch.strided:
            return True
        return one.equal(other) or bool(one.isclose(other, 0, 0, equal_nan=True).all())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    return isinstance(one, (*_PLAIN, set)) and type(one) is type(other) and bool(one == other)
