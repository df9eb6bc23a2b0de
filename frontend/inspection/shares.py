"""Adds up a method's steps by module, by source line or by operator."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ptekit.frontend.records.contents import Step

UNKNOWN = "(not recorded)"
# Modules that are nested deeper than this get no total of their own.
_MAX_MODULE_DEPTH = 16


@dataclass(frozen=True)
class Share:
    """The totals of a group of steps, which is their share of a method's cost."""

    name: str
    calls: int
    # The bytes of activations that the calls read and write, including their scratch memory.
    moved_bytes: int
    # The bytes that are moved by calls that compute nothing.
    copied_bytes: int
    weight_bytes: int
    operations: int
    # The time is None if no step was timed.
    seconds: float | None

    @classmethod
    def of(cls, name: str, steps: Sequence[Step]) -> "Share":
        loads = [step.load for step in steps if step.load]
        times = [step.seconds for step in steps if step.seconds is not None]
        return cls(
            name,
            calls=len(steps),
            moved_bytes=sum(load.moved_bytes + load.scratch_bytes for load in loads),
            copied_bytes=sum(load.moved_bytes for load in loads if load.is_copy),
            weight_bytes=sum(load.weight_bytes for load in loads),
            operations=sum(load.operations for load in loads),
            seconds=sum(times) if times else None,
        )

    @property
    def total_bytes(self) -> int:
        return self.moved_bytes + self.weight_bytes


def by_call(steps: Sequence[Step]) -> list[Share]:
    shares = []
    for position, step in enumerate(steps):
        module = f" in {step.module}" if step.module else ""
        shares.append(Share.of(f"{position} {step.name}{module}", [step]))
    return _ranked(shares)


def by_operator(steps: Sequence[Step]) -> list[Share]:
    return _grouped(steps, lambda step: [step.name])


def by_line(steps: Sequence[Step]) -> list[Share]:
    return _grouped(steps, lambda step: [step.source or UNKNOWN])


def by_module(steps: Sequence[Step]) -> list[Share]:
    """Returns each module's totals, with its submodules. Numbered modules count as one: `layers.*.mlp`."""

    def enclosing_modules(step: Step) -> list[str]:
        if not step.module:
            return []
        path = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", step.module).split(".")[:_MAX_MODULE_DEPTH]
        return [".".join(path[: depth + 1]) for depth in range(len(path))]

    shares = _grouped(steps, enclosing_modules)
    # A module that has no more calls than one of its children only wraps that child, so it is left out.
    wrappers = {(share.name.rpartition(".")[0], share.calls) for share in shares}
    return [share for share in shares if (share.name, share.calls) not in wrappers]


def _grouped(steps: Sequence[Step], names_of: Callable[[Step], Iterable[str]]) -> list[Share]:
    groups = defaultdict(list)
    for step in steps:
        for name in names_of(step):
            groups[name].append(step)
    return _ranked(Share.of(name, members) for name, members in groups.items())


def _ranked(shares: Iterable[Share]) -> list[Share]:
    """Sorts by time, and then by bytes, with the costliest first."""
    return sorted(shares, key=lambda share: (share.seconds or 0, share.total_bytes), reverse=True)
