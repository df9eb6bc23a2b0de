"""A case as straight-line code, with one ATen call to a line, and the ways of making that shorter."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self
from uuid import uuid4

import torch


@dataclass(frozen=True, eq=False)
class Value:
    """A weight or an input."""

    recorded: torch.Tensor
    # An expression that gives a tensor like the recorded one, and takes its place.
    code: str | None = None
    # The key under which a script finds the recorded tensor, until that is written out.
    key: str = field(default_factory=lambda: uuid4().hex)


@dataclass(frozen=True)
class Line:
    """One call, whose result has a name."""

    name: str
    # The call, in which each name that it reads stands in braces.
    template: str
    reads: tuple[str, ...]
    # Whether the result is one tensor, and not a size or a tuple.
    is_tensor: bool


@dataclass(frozen=True)
class Listing:
    """A functional program with its calls. Weights, inputs and lines have names, by which lines read them."""

    weights: Mapping[str, Value]
    # The inputs of each call.
    calls: Sequence[Mapping[str, Value]]
    lines: Sequence[Line]
    # The name of the next value of each weight or input that the program writes to.
    updates: Mapping[str, str]
    outputs: Sequence[str]

    @property
    def values(self) -> list[Value]:
        return [*self.weights.values(), *(value for call in self.calls for value in call.values())]

    @property
    def is_empty(self) -> bool:
        return not (self.calls and self.calls[0] and self.lines and self.outputs)

    def without_calls(self, positions: Collection[int]) -> Self:
        return replace(self, calls=[call for index, call in enumerate(self.calls) if index not in positions])

    def without_outputs(self, names: Collection[str]) -> Self:
        return replace(self, outputs=[name for name in self.outputs if name not in names]).pruned()

    def without_updates(self, targets: Collection[str]) -> Self:
        updates = {target: name for target, name in self.updates.items() if target not in targets}
        return replace(self, updates=updates).pruned()

    def without_lines(self, names: Collection[str], results: Sequence[Mapping[str, torch.Tensor]]) -> Self:
        """Cuts lines out. What they computed is given instead, and what they read is returned.

        `results` has the result of each line in each call.
        """
        removed = set(names)
        other_than_tensors = {line.name for line in self.lines if not line.is_tensor}
        for line in reversed(self.lines):
            if line.name not in removed:
                # Only a tensor can be given, so the line that computes a size stays while that is read.
                removed -= other_than_tensors.intersection(line.reads)
        kept = [line for line in self.lines if line.name not in removed]
        read_by_removed = _reads(line for line in self.lines if line.name in removed)
        exposed = [line.name for line in kept if line.is_tensor and line.name in read_by_removed]

        given = [name for name in _reads(kept) if name in removed]
        varying = self._varying()
        weights = {name: Value(results[0][name]) for name in given if name not in varying}
        calls = [
            {**call, **{name: Value(computed[name]) for name in given if name in varying}}
            for call, computed in zip(self.calls, results, strict=True)
        ]
        return replace(
            self,
            weights={**self.weights, **weights},
            calls=calls,
            lines=kept,
            updates={target: name for target, name in self.updates.items() if name not in removed},
            outputs=[name for name in dict.fromkeys([*self.outputs, *exposed]) if name not in removed],
        ).pruned()

    def with_code(self, codes: Mapping[Value, str]) -> Self:
        """Returns the listing with these values replaced by expressions."""

        def replaced(values: Mapping[str, Value]) -> dict[str, Value]:
            return {name: replace(value, code=codes.get(value, value.code)) for name, value in values.items()}

        return replace(self, weights=replaced(self.weights), calls=list(map(replaced, self.calls)))

    def pruned(self) -> Self:
        """Drops all that affects neither an output nor an input that is written to."""
        reads = {line.name: line.reads for line in self.lines}
        reads |= {target: (name,) for target, name in self.updates.items()}
        live = set()
        pending = [*self.outputs, *(target for target in self.updates if target not in self.weights)]
        while pending:
            name = pending.pop()
            if name not in live:
                live.add(name)
                pending += reads.get(name, ())
        return replace(
            self,
            weights={name: value for name, value in self.weights.items() if name in live},
            calls=[{name: value for name, value in call.items() if name in live} for call in self.calls],
            lines=[line for line in self.lines if line.name in live],
            updates={target: name for target, name in self.updates.items() if target in live},
        )

    def _varying(self) -> set[str]:
        """Returns the inputs, the state, and all that is computed from them."""
        varying = {*self.calls[0], *self.updates}
        for line in self.lines:
            if varying.intersection(line.reads):
                varying.add(line.name)
        return varying


def _reads(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(name for line in lines for name in line.reads))
