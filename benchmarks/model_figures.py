"""Measures a whole model on Vulkan, as a row of a table: its calls, bytes moved, error and lowering time."""

import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.frontend.execution.detections import in_order_of
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

_COLUMNS = (
    "Model",
    "Partitions",
    "CPU calls",
    "GPU calls",
    "MB moved",
    "File, MB",
    "Error",
    "Lowering, CPU s",
)


@dataclass(frozen=True)
class Workload:
    """A model, and the calls to make on it in order. The first is the example for tracing."""

    name: str
    model: torch.nn.Module
    calls: Sequence[tuple[torch.Tensor, ...]]
    dynamic_shapes: Any = None


def print_table(workloads: Iterable[Workload], **settings: Any) -> None:
    """Lowers each model with these arguments of `ptekit.lower`, and runs it on the real runtime."""
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    print(f"| {' | '.join(_COLUMNS)} |")
    print("|" + "---|" * len(_COLUMNS))
    for workload in workloads:
        print(f"| {' | '.join(_cells(workload, settings))} |", flush=True)


def _cells(workload: Workload, settings: dict[str, Any]) -> list[str]:
    start = time.process_time()
    lowered = ptekit.lower(
        workload.model, workload.calls[0], dynamic_shapes=workload.dynamic_shapes, **settings
    )
    buffer = lowered.buffer
    seconds = time.process_time() - start
    moved = _bytes_moved_by_call(buffer)
    return [
        workload.name,
        str(len(lowered.report.partitions)),
        str(len(lowered.report.cpu_operators)),
        f"{len(moved):,}",
        f"{sum(moved) / 1e6:,.1f}",
        f"{len(buffer) / 1e6:.1f}",
        f"{_error(workload, buffer):.0e}",
        f"{seconds:.1f}",
    ]


def _bytes_moved_by_call(buffer: bytes) -> list[int]:
    """Returns the activation bytes that each GPU call reads and writes, at the largest sizes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        path.write_bytes(buffer)
        delegates = ptekit.inspect(path).methods[0].delegates
    return [
        call.load.moved_bytes for each in delegates if each.facts for call in each.facts.calls if call.load
    ]


@torch.no_grad()
def _error(workload: Workload, buffer: bytes) -> float:
    """Returns the largest difference from eager in any output, over that output's largest value."""
    actual = real_runtime(buffer, workload.calls)
    expected = [tree_leaves(workload.model(*inputs)) for inputs in workload.calls]
    actual = list(map(in_order_of, expected, actual))

    def over_all_calls(results: Sequence[Sequence[torch.Tensor]], output: int) -> torch.Tensor:
        return torch.cat([outputs[output].flatten().double() for outputs in results])

    errors = []
    for output in range(len(expected[0])):
        wanted = over_all_calls(expected, output)
        errors.append((over_all_calls(actual, output) - wanted).abs().max() / (wanted.abs().max() or 1))
    return float(torch.stack(errors).max())
