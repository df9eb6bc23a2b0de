"""The tuples, dicts and records around a method's tensors, as JSON can hold them."""

import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, Self

from torch.utils._pytree import TreeSpec

from ptekit.exir_ext.errors import UsageError

_SEQUENCES = {"builtins:tuple": tuple, "builtins:list": list}


@dataclass(frozen=True)
class Structure:
    """A pytree's structure, which can be stored and rebuilt without importing its classes."""

    # The container's class as `module:name`. It is empty for a leaf.
    kind: str = ""
    keys: Sequence[str | int] = ()
    children: Sequence["Structure"] = ()

    @classmethod
    def of(cls, spec: TreeSpec) -> Self:
        if spec.is_leaf():
            return cls()
        kind = spec.type
        context = spec.context
        if kind is namedtuple:
            # A named tuple's context is its class.
            kind = context
            context = list(kind.__match_args__)
        keys = _keys_in(context, spec.num_children)
        children = [cls.of(child) for child in spec.children()]
        return cls(f"{kind.__module__}:{kind.__qualname__}", keys, children)

    @classmethod
    def from_json(cls, data: Any) -> Self:
        if not data:
            return cls()
        kind, keys, children = data
        if not _are_keys(keys, len(children)):
            raise ValueError("the keys do not match the children")
        return cls(str(kind), keys, list(map(cls.from_json, children)))

    def as_json(self) -> Any:
        if not self.kind:
            return 0
        return [self.kind, self.keys, [child.as_json() for child in self.children]]

    def paths(self, name: str) -> list[str]:
        """Returns the path of each leaf of a value called `name`, as in `x['mask'][0]`."""
        if not self.kind:
            return [name]
        paths = []
        for key, child in zip(self.keys, self.children, strict=True):
            paths += child.paths(f"{name}[{key!r}]")
        return paths

    def leaves(self, value: Any, name: str) -> list[Any]:
        """Flattens the input `name`. Raises a UsageError if it does not have this structure."""
        if not self.kind:
            return [value]
        if isinstance(value, Mapping):
            items = dict(value)
        elif isinstance(value, tuple | list) and len(value) == len(self.keys):
            items = dict(zip(self.keys, value, strict=True))
        else:
            items = {
                key: getattr(value, key) for key in self.keys if isinstance(key, str) and hasattr(value, key)
            }
        if items.keys() != set(self.keys):
            expected = f"{len(self.keys)} items" if self.kind in _SEQUENCES else f"the keys {list(self.keys)}"
            raise UsageError(f"input {name} must be a {self.kind.partition(':')[2]} with {expected}")
        leaves = []
        for key, child in zip(self.keys, self.children, strict=True):
            leaves += child.leaves(items[key], f"{name}[{key!r}]")
        return leaves

    def build(self, leaves: Iterator[Any]) -> Any:
        """Rebuilds a value from its leaves.

        A class that this process has not imported becomes a named tuple, so no file can cause an import.
        """
        if not self.kind:
            return next(leaves)
        items = {key: child.build(leaves) for key, child in zip(self.keys, self.children, strict=True)}
        module, _, name = self.kind.partition(":")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if module in ("builtins", "collections") and isinstance(kind, type) and issubclass(kind, dict):
            return items
        if not all(isinstance(key, str) for key in items) or self.kind in _SEQUENCES:
            return _SEQUENCES.get(self.kind, tuple)(items.values())
        if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, tuple | dict)):
            defaults = dict.fromkeys(getattr(kind, "__match_args__", ()))
            return kind(**defaults | {str(key): item for key, item in items.items()})
        fields: Any = list(items)
        return namedtuple("Record", fields, rename=True)(*items.values())


def _keys_in(context: Any, count: int) -> list[str | int]:
    """Finds the keys of `count` children in a pytree's context. If it has none, they are the positions."""
    if isinstance(context, list | tuple):
        # A dataclass's context starts with its fields' names, and a defaultdict's ends with its keys.
        for candidate in (context, *context):
            if _are_keys(candidate, count):
                return list(candidate)
    return list(range(count))


def _are_keys(keys: Any, count: int) -> bool:
    return isinstance(keys, list) and len(keys) == count and all(isinstance(key, str | int) for key in keys)
