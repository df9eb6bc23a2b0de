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
    method: str
    tensor: str
    source: str
    destination: str
    # With dynamic shapes, the most that it can be.
    bytes: int
    cause: str


def list_transfers(program: ExecutorchProgramManager) -> list[Transfer]:
    """In the order in which they run. The program must come from `executorch_config`."""
    return [
        Transfer(method, bytes=node.meta["spec"].nbytes(), **node.meta[TRANSFER])
        for method in sorted(program.methods)
        for node in program.exported_program(method).graph.nodes
        if TRANSFER in node.meta
    ]
