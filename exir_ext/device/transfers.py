"""The copies between host and device that a finished program makes on each call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager

# The meta key under which a copy's node holds its source, destination and cause.
TRANSFER = "ptekit_transfer"


@dataclass(frozen=True)
class Transfer:
    """One copy of a tensor between the host and a device."""

    # The name of the method that makes the copy.
    method: str
    # The name of the copied tensor's node.
    tensor: str
    # The devices that the tensor is copied from and to, by names such as "cpu" and "cuda:0".
    source: str
    destination: str
    # The size of the copy. With dynamic shapes, this is its upper bound.
    bytes: int
    # Says what produced the tensor and what uses it.
    cause: str


def list_transfers(program: ExecutorchProgramManager) -> list[Transfer]:
    """Returns a program's copies, in the order in which each method runs them.

    The program must have been emitted with `executorch_config`.
    """
    return [
        Transfer(method, bytes=node.meta["spec"].nbytes(), **node.meta[TRANSFER])
        for method in sorted(program.methods)
        for node in program.exported_program(method).graph.nodes
        if TRANSFER in node.meta
    ]
