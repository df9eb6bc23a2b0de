"""The model on which the contract is checked, and the flows that export it.

Run as a program, this is the other process with which the contract compares its bytes.
"""

import pickle
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, to_edge, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import nn
from torch.export import ExportedProgram

import ptekit.backends
from ptekit.exir_ext.device import executorch_config
from ptekit.exir_ext.encodings.on_cpu import use_quantized_kernels
from ptekit.exir_ext.options import items
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.exporting import Export, export
from ptekit.frontend.conformance.outcomes import Fault, NotRight, Status, refused, skipped, wrong
from ptekit.frontend.conformance.seeding import randn, seeded
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.stages import Pipeline

FLOWS = ("lower", "to_edge_transform_and_lower", "to_backend")
BLOCKED_OPERATOR = "aten.cumsum"
_TAKES_NOTHING = (
    "the backend must take one of conv2d, linear, mm, add, mul, relu, sin and sigmoid, and takes none"
)


class _Model(nn.Module):
    """Common operators, so that any backend takes some, around one that is kept on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.linear = nn.Linear(16, 5)
        self.mixer = nn.Parameter(torch.empty(5, 5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.linear(self.conv(x).relu().view(4, 16)).cumsum(0)
        return (y.mm(self.mixer).sin() + y) * y.sigmoid()


class Probe:
    """A fresh copy of the model, to be exported with these settings."""

    def __init__(self, settings: Settings, dtype: torch.dtype = torch.float32) -> None:
        blocklist = [*items(settings.options.get("operator_blocklist", ())), BLOCKED_OPERATOR]
        self._settings = replace(settings, options={**settings.options, "operator_blocklist": blocklist})
        self.case = Case(seeded(_Model()).to(dtype), [(randn(1, 3, 6, 6).to(dtype),)])
        self.program = torch.export.export(self.case.model, self.case.calls[0])
        self._pipeline = Pipeline.of(self._settings.request(self.program))

    def program_for(self, flow: str) -> ExportedProgram:
        """Returns the program that a flow is given. ExecuTorch's flows take one that is quantized already."""
        return self.program if flow == "lower" else self._quantized or self.program

    def export(self, flow: str) -> Export:
        if flow != "lower":
            program = self._to_edge(flow).to_executorch(executorch_config())
            return Export(Lowered(program, Report()), self._quantized)
        try:
            exported = export(self.program, self.case.calls, self._settings)
        except NotRight as ending:
            # A backend that refused this model would pass the contract with nothing checked.
            raise wrong(ending.outcome.fault or Fault.EXPORT, ending.outcome.detail) from ending
        if not exported.lowered.report.partitions:
            hint = "" if self._pipeline.recipe else ". If it computes in integers only, give --quantize"
            raise wrong(Fault.CONTRACT, _TAKES_NOTHING + hint)
        return exported

    def first_delegate(self) -> Any:
        """Returns the first LoweredBackendModule that `to_backend` makes."""
        _name, delegate, _call = _delegates(self._to_edge("to_backend"))[0]
        return delegate

    @cached_property
    def _quantized(self) -> ExportedProgram | None:
        return self.export("lower").quantized if self._pipeline.recipe else None

    def _to_edge(self, flow: str) -> EdgeProgramManager:
        (stage,) = self._pipeline.backends
        if stage.backend.wraps:
            raise skipped("in ExecuTorch's flows, this backend is ExecuTorch's own")
        partitioner = SharedPartitioner.of(stage.backend, stage.options)
        program = self.program_for(flow)
        if flow == "to_backend":
            edge = to_edge(program).to_backend(partitioner)
            # This flow has no hook that gives CPU kernels to the quantized calls that the backend leaves.
            use_quantized_kernels(edge.exported_program(), lambda _: True)
        else:
            edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
        if _delegates(edge):
            return edge
        if self._quantized:
            raise refused(f"the backend takes nothing of a quantized program through {flow}")
        raise wrong(Fault.CONTRACT, _TAKES_NOTHING)


def _delegates(edge: EdgeProgramManager) -> list[Any]:
    return get_lowered_submodules(edge.exported_program().graph_module)


def digests(settings: Settings) -> dict[str, str]:
    """Returns the digest of the file from each flow, but for those that are refused or skipped."""
    found = {}
    for flow in FLOWS:
        try:
            found[flow] = Probe(settings).export(flow).lowered.sha256()
        except NotRight as ending:
            if ending.outcome.status is Status.WRONG:
                raise
    return found


def main(request: Path, reply: Path) -> None:
    backend_folders, settings = pickle.loads(request.read_bytes())
    # The parent may have found the backend in a folder that it added.
    ptekit.backends.__path__[:] = backend_folders
    reply.write_bytes(pickle.dumps(digests(settings)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
