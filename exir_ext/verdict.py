"""What a backend says about one node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    reason: str
    approximations: tuple[str, ...] = ()
    # Exact, but worth knowing, such as a slower route.
    notes: tuple[str, ...] = ()


class Refusal(Exception):
    """Ends a lowering that cannot be right. The message becomes the verdict's reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


@dataclass(frozen=True)
class Condition:
    """A requirement with a name, so that documentation can list it."""

    # What is said when it does not hold.
    reason: str

    def require(self, holds: object) -> None:
        require(holds, self.reason)


# (node, the nodes that are constants, options). It may be given fake weights, so it reads none.
VerdictFunction = Callable[[Node, Mapping[Node, torch.Tensor], Any], Verdict]


@dataclass(frozen=True)
class CachingVerdict:
    """A verdict function that remembers its answers. Each export starts its own, and then drops it."""

    start: Callable[[], VerdictFunction]

    def __call__(self, node: Node, constants: Mapping[Node, torch.Tensor], options: Any) -> Verdict:
        return self.start()(node, constants, options)
