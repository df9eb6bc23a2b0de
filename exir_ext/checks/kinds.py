"""The two kinds of check. Each has a requirement in words, such as "axis 0 of x is from 1 to 16"."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ptekit.exir_ext.checks.terms import FirstElement, Input, Remembered, Source, Term, leaves_of, sources_of


@dataclass(frozen=True)
class Holds:
    """A check that a condition on numbers holds. It needs only the runtime's built-in operators."""

    condition: Term
    requirement: str = field(compare=False)
    # A variable and its value for the next call, which is stored once every check has passed.
    update: tuple[Remembered, Term] | None = None

    @property
    def kernel(self) -> None:
        return None

    @property
    def sources(self) -> set[Source]:
        if self.update is None:
            return sources_of(self.condition)
        _, next_value = self.update
        return sources_of(self.condition) | sources_of(next_value)


@dataclass(frozen=True)
class Indexes:
    """A check that each element of a tensor indexes an axis of this length. It needs one CPU kernel."""

    source: Source
    length: Term
    may_be_negative: bool
    requirement: str = field(compare=False)

    @property
    def kernel(self) -> str:
        return "aten::index.Tensor_out" if self.may_be_negative else "aten::index_select.out"

    @property
    def sources(self) -> set[Source]:
        return {self.source} | sources_of(self.length)


Check: TypeAlias = Holds | Indexes


def inputs_read(checks: Iterable[Check]) -> list[Input]:
    """Lists the inputs whose elements these checks read, as opposed to their sizes."""
    sources: set[Source] = set()
    for check in checks:
        if isinstance(check, Indexes):
            sources.add(check.source)
        else:
            sources |= {leaf.source for leaf in leaves_of(check.condition) if isinstance(leaf, FirstElement)}
    inputs = [source for source in sources if isinstance(source, Input)]
    return sorted(inputs, key=lambda source: source.position)
