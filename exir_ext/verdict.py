"""A backend's decision on whether it accepts a node, and the helpers with which a backend refuses one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node


@dataclass(frozen=True)
class Verdict:
    """A backend's decision about one node."""

    # Whether the backend can compile the node.
    accepted: bool
    # Why the node is accepted or refused. The user sees this beside the node's source line.
    reason: str
    # A description of each way in which the backend's result only approximates PyTorch's.
    approximations: tuple[str, ...] = ()
    # Facts that do not affect the result but are worth reporting, such as a slow implementation.
    notes: tuple[str, ...] = ()


class Refusal(Exception):
    """Stops the lowering of a node that would not be correct. The message becomes the verdict's reason."""


def require(condition: object, reason: str) -> None:
    """Raises a Refusal with this reason unless the condition is true."""
    if not condition:
        raise Refusal(reason)


@dataclass(frozen=True)
class Condition:
    """A requirement that is declared as an object, so that the documentation can list it."""

    # The reason that a refusal gives if the requirement is not met.
    reason: str

    def require(self, holds: object) -> None:
        require(holds, self.reason)


# Takes a node, the values of the constant nodes, and the options. The constants may be fake tensors, so the
# function must not read their elements.
VerdictFunction = Callable[[Node, Mapping[Node, torch.Tensor], Any], Verdict]


@dataclass(frozen=True)
class CachingVerdict:
    """A verdict function that caches its answers for the length of one export."""

    # Returns a verdict function with an empty cache. Each export calls this, and drops the result when it
    # ends.
    start: Callable[[], VerdictFunction]

    def __call__(self, node: Node, constants: Mapping[Node, torch.Tensor], options: Any) -> Verdict:
        return self.start()(node, constants, options)
