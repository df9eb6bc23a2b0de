"""Adds up a method's steps by module, by source line or by operator."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ptekit.frontend.records.contents import Step

UNKNOWN = "(not recorded)"
# Of the modules that are added up.
_DEEPEST = 16


@dataclass(frozen=True)
class Share:
    name: str
    calls: int
    # With what calls keep inside themselves.
    moved_bytes: int
    copied_bytes: int
    weight_bytes: int
    operations: int
    seconds: float | None

    @classmethod
    def of(cls, name: str, steps: Sequence[Step]) -> "Share":
        loads = [step.load for step in steps if step.load]
        times = [step.seconds for step in steps if step.seconds is not None]
        return cls(
            name,
            len(steps),
            sum(load.moved_bytes + load.scratch_bytes for load in loads),
            sum(load.moved_bytes for load in loads if load.is_copy),
            sum(load.weight_bytes for load in loads),
            sum(load.operations for load in loads),
            sum(times) if times else None,
        )

    @property
    def weight(self) -> tuple[float, int]:
        """To rank by: its time, or else all its bytes."""
        return self.seconds or 0, self.moved_bytes + self.weight_bytes


def by_call(steps: Sequence[Step]) -> list[Share]:
    names = (f"{at} {step.name}{f' in {step.module}' * bool(step.module)}" for at, step in enumerate(steps))
    return _ranked(Share.of(name, [step]) for name, step in zip(names, steps, strict=True))


def by_operator(steps: Sequence[Step]) -> list[Share]:
    return _grouped(steps, lambda step: [step.name])


def by_line(steps: Sequence[Step]) -> list[Share]:
    return _grouped(steps, lambda step: [step.source or UNKNOWN])


def by_module(steps: Sequence[Step]) -> list[Share]:
    """Each includes those inside it. Numbered ones count together, as `layers.*.mlp`."""

    def enclosing(step: Step) -> list[str]:
        path = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", step.module).split(".")[:_DEEPEST]
        return [".".join(path[: depth + 1]) for depth in range(len(path)) if step.module]

    shares = _grouped(steps, enclosing)
    # One that only wraps another says nothing.
    wrappers = {(share.name.rpartition(".")[0], share.calls) for share in shares}
    return [share for share in shares if (share.name, share.calls) not in wrappers]


def _grouped(steps: Sequence[Step], names_of: Callable[[Step], Iterable[str]]) -> list[Share]:
    groups = defaultdict(list)
    for step in steps:
        for name in names_of(step):
            groups[name].append(step)
    return _ranked(Share.of(name, members) for name, members in groups.items())


def _ranked(shares: Iterable[Share]) -> list[Share]:
    return sorted(shares, key=lambda share: share.weight, reverse=True)
