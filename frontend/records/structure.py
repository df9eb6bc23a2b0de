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
    # `module:name`, or nothing for a leaf.
    kind: str = ""
    keys: Sequence[str | int] = ()
    children: Sequence["Structure"] = ()

    @classmethod
    def of(cls, spec: TreeSpec) -> Self:
        if spec.is_leaf():
            return cls()
        kind, context, count = spec.type, spec.context, spec.num_children
        if kind is namedtuple:
            kind, context = context, list(context.__match_args__)
        # A dataclass's context starts with its fields' names, and a defaultdict's ends with its keys.
        options = (context, *context) if isinstance(context, list | tuple) else ()
        keys = next((each for each in options if _are_keys(each, count)), range(count))
        return cls(f"{kind.__module__}:{kind.__qualname__}", list(keys), list(map(cls.of, spec.children())))

    @classmethod
    def from_json(cls, data: Any) -> Self:
        if not data:
            return cls()
        kind, keys, children = data
        if not _are_keys(keys, len(children)):
            raise ValueError("the keys do not match the children")
        return cls(str(kind), keys, list(map(cls.from_json, children)))

    def as_json(self) -> Any:
        return [self.kind, self.keys, [each.as_json() for each in self.children]] if self.kind else 0

    def paths(self, name: str) -> list[str]:
        """Of the leaves, as in `x['mask'][0]`."""
        pairs = zip(self.keys, self.children, strict=True)
        return (
            [path for key, each in pairs for path in each.paths(f"{name}[{key!r}]")] if self.kind else [name]
        )

    def leaves(self, value: Any, name: str) -> list[Any]:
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
        pairs = zip(self.keys, self.children, strict=True)
        return [leaf for key, each in pairs for leaf in each.leaves(items[key], f"{name}[{key!r}]")]

    def build(self, leaves: Iterator[Any]) -> Any:
        """A class that this process has not imported becomes a named tuple. No file makes it import one."""
        if not self.kind:
            return next(leaves)
        items = {key: each.build(leaves) for key, each in zip(self.keys, self.children, strict=True)}
        module, _, name = self.kind.partition(":")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if module in ("builtins", "collections") and isinstance(kind, type) and issubclass(kind, dict):
            return items
        if not all(isinstance(key, str) for key in items) or self.kind in _SEQUENCES:
            return _SEQUENCES.get(self.kind, tuple)(items.values())
        if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, tuple | dict)):
            absent = dict.fromkeys(getattr(kind, "__match_args__", ()))
            return kind(**absent | {str(key): item for key, item in items.items()})
        fields: Any = list(items)
        return namedtuple("Record", fields, rename=True)(*items.values())


def _are_keys(keys: Any, count: int) -> bool:
    return isinstance(keys, list) and len(keys) == count and all(isinstance(key, str | int) for key in keys)
