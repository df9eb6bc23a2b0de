"""The record that describes a backend. Its partitioner, options and commands derive from it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import Layer
from ptekit.exir_ext.encodings.packed import BITS
from ptekit.exir_ext.options import Options, boolean, option
from ptekit.exir_ext.payload_facts import DelegateEvent, Load, PayloadCall, PayloadFacts
from ptekit.exir_ext.preprocessor import Compiled, Preprocessor
from ptekit.exir_ext.running import LoadingRunner, NativeParts, PayloadRunner, Runtime
from ptekit.exir_ext.transforms import Transform
from ptekit.exir_ext.verdict import CachingVerdict, Verdict, VerdictFunction

__all__ = [
    "Backend",
    "CachingVerdict",
    "Compiled",
    "DelegateEvent",
    "Load",
    "LoadingRunner",
    "NativeParts",
    "Options",
    "PayloadCall",
    "PayloadFacts",
    "Preprocessor",
    "Runtime",
    "Targets",
    "Verdict",
    "Wrapped",
    "boolean",
    "option",
]

# (payload, the program's named data, compile specs). The bytes are views of a file that may be damaged.
PayloadDescriber = Callable[[memoryview, Mapping[str, memoryview], Sequence[CompileSpec]], PayloadFacts]


@dataclass(frozen=True)
class Targets:
    """For `--target`. Each function takes a target's name, and raises a UsageError on an unknown one."""

    # Where a payload, which comes first, is beyond the target.
    misfits: Callable[[memoryview, str], Sequence[str]]
    # Like `Backend.find_runtime`, but as near to that device as this machine can come.
    runtime_as: Callable[[str], Runtime]


@dataclass(frozen=True)
class Wrapped:
    """One of ExecuTorch's partitioners. Its backend's `build` is given the edge dialect."""

    partitioner: Callable[[], Partitioner]
    # A verdict for each call of a program in the edge dialect.
    verdicts: Callable[[ExportedProgram], dict[Node, Verdict]]


@dataclass(frozen=True)
class Backend:
    name: str
    summary: str
    details: type[Preprocessor]
    # Applied to the whole program before it is partitioned.
    transforms: Sequence[Transform]
    verdict: VerdictFunction
    # Runs a delegate on the CPU.
    run_payload: PayloadRunner | None = None
    # If not, weights stay in the outer program and reach the delegate as inputs.
    holds_constants: bool = True
    # If so, a mutated buffer that only one partition touches stays inside its delegate.
    holds_state: bool = False
    # If not, only tensors enter and leave a delegate.
    passes_sizes: bool = True
    # What ExecuTorch's runtime needs to run this backend here, or None if it cannot.
    find_runtime: Callable[[], Runtime | None] = lambda: None
    describe: PayloadDescriber | None = None
    # (a fake tensor, options) -> why it could not enter or leave a delegate, though it may live inside one.
    reason_not_to_cross: Callable[[torch.Tensor, Any], str | None] | None = None
    targets: Targets | None = None
    # Those of "int4", "int8" and "fp16" that `quantize` may give a layer's weight.
    encodings: Callable[[Layer], Container[str]] = lambda _: BITS
    # (a transformed program, options, each calibration call's inputs). It may mark nodes.
    # Returns warnings, or None if these options have no use for calibration.
    calibrate: Callable[[ExportedProgram, Any, Sequence[list[Any]]], Sequence[str] | None] = lambda *_: None
    # With `holds_state`: (a mutated buffer's placeholder, options) -> why it must stay outside all the same.
    reason_not_to_hold: Callable[[Node, Any], str | None] = lambda *_: None
    # With `holds_state`: whether the delegates of several methods share what they hold.
    shares_state: bool = True
    # If so, a refused call is replaced by one of its `other_forms`, provided that all of that is accepted.
    takes_other_forms: bool = False
    # (bytes in and out) -> the multiplications below which a partition is not worth its crossing.
    crossing_cost: Callable[[int], int] | None = None
    # For a backend that is another's under a name. It then decides in place of `verdict`.
    wraps: Wrapped | None = None
    # Takes an event's name. None for one that only spans others.
    read_event: Callable[[str], DelegateEvent | None] = lambda _: None
    # For `ptekit bundle`. By default, the libraries of what `find_runtime` gives.
    native_parts: Callable[[], NativeParts] | None = None
    # (options) -> whether it computes int64 in 32 bits. It is then given no call whose values may not fit.
    narrows_int64: Callable[[Any], bool] = lambda _: False

    @property
    def options(self) -> type[Options]:
        return self.details.options

    @property
    def delegate_id(self) -> str:
        """The name under which the runtime knows the backend."""
        return self.details.__name__
