"""The record that describes a backend to ptekit, and the other names that a backend's author imports.

A backend's partitioner, its options and its support in each command are all derived from its `Backend`
record.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.built_runtime import find_built_runtime
from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.exir_ext.encodings.int8_costs import Int8Costs
from ptekit.exir_ext.encodings.layers import Layer
from ptekit.exir_ext.encodings.packed import BITS
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.options import Options, boolean, option
from ptekit.exir_ext.payload_facts import DelegateEvent, Load, PayloadCall, PayloadFacts
from ptekit.exir_ext.preprocessor import Compiled, Preprocessor
from ptekit.exir_ext.running import LoadingRunner, NativeParts, PayloadRunner, Replay, Runtime
from ptekit.exir_ext.transforms import Transform
from ptekit.exir_ext.verdict import CachingVerdict, Verdict, VerdictFunction

__all__ = [
    "Backend",
    "CachingVerdict",
    "Compiled",
    "DecoderStyle",
    "DelegateEvent",
    "Int8Costs",
    "Load",
    "LoadingRunner",
    "NativeParts",
    "Options",
    "PayloadCall",
    "PayloadFacts",
    "Precisions",
    "Preprocessor",
    "PtekitError",
    "Replay",
    "Runtime",
    "Targets",
    "UsageError",
    "Verdict",
    "Wrapped",
    "boolean",
    "find_built_runtime",
    "option",
]

# Takes a delegate's payload, the program's named data and the delegate's compile specs, and returns facts
# about the payload. The bytes are views of a file that may be damaged.
PayloadDescriber = Callable[[memoryview, Mapping[str, memoryview], Sequence[CompileSpec]], PayloadFacts]


@dataclass(frozen=True)
class Targets:
    """The functions that serve the `--target` flag of `ptekit inspect` and `ptekit verify`.

    Each function takes a target's name, and raises a UsageError if it does not know that name.
    """

    # Takes a payload and a target's name. Returns a sentence for each way in which the payload exceeds the
    # target's limits or features.
    misfits: Callable[[memoryview, str], Sequence[str]]
    # Returns a runtime, as `Backend.find_runtime` does, that imitates the named target as closely as this
    # machine can.
    runtime_as: Callable[[str], Runtime]


@dataclass(frozen=True)
class Wrapped:
    """One of ExecuTorch's own partitioners, offered as a ptekit backend.

    The backend's `build` is given its partitions in the edge dialect.
    """

    # Creates the partitioner.
    partitioner: Callable[[], Partitioner]
    # Returns a verdict for each call of a program, which is in the edge dialect.
    verdicts: Callable[[ExportedProgram], dict[Node, Verdict]]


@dataclass(frozen=True)
class Backend:
    """Everything that ptekit needs to know about one backend. Only the first five fields are required."""

    # The name by which users choose the backend, as in `--backend NAME`.
    name: str
    # The one-line description that `ptekit backends` prints.
    summary: str
    # The class that compiles partitions. It declares the backend's options, and its name is the delegate's
    # id.
    details: type[Preprocessor]
    # These transforms are applied, in order, to the whole program before it is partitioned. What they produce
    # must also be able to run on the CPU.
    transforms: Sequence[Transform]
    # Decides whether the backend accepts a node. It must accept only what `build` can compile.
    verdict: VerdictFunction
    # Runs a payload in Python, on the CPU, for `ptekit verify` and the conformance tests.
    run_payload: PayloadRunner | None = None
    # Whether constant weights are stored in the delegate. If they are not, they stay in the outer program and
    # reach the delegate as inputs.
    holds_constants: bool = True
    # Whether a mutated buffer that only one partition uses is kept inside that partition's delegate.
    holds_state: bool = False
    # Whether a dynamic size may be an input or an output of a delegate. If it may not, only tensors are.
    passes_sizes: bool = True
    # Returns what ExecuTorch's runtime needs to run this backend on this machine, or None if it cannot.
    find_runtime: Callable[[], Runtime | None] = lambda: None
    # Reads a payload back from a file, for `ptekit inspect` and the commands that build on it.
    describe: PayloadDescriber | None = None
    # Takes a fake tensor and the options. Returns why that tensor cannot be an input or an output of a
    # delegate, even if it could exist inside one, or None if it can.
    reason_not_to_cross: Callable[[torch.Tensor, Any], str | None] | None = None
    # Serves `--target`, for a backend that has named target devices.
    targets: Targets | None = None
    # Returns which of "int4", "int8" and "fp16" quantization may choose for a layer's weight.
    encodings: Callable[[Layer], Container[str]] = lambda _: BITS
    # Takes a transformed program, the options, and the inputs of each calibration call. It may mark the
    # program's nodes. Returns warnings for the report, or None if these options have no use for calibration.
    calibrate: Callable[[ExportedProgram, Any, Sequence[list[Any]]], Sequence[str] | None] = lambda *_: None
    # Applies only with `holds_state`. Takes a mutated buffer's placeholder and the options. Returns why that
    # buffer must stay outside the delegate, or None if it may go inside.
    reason_not_to_hold: Callable[[Node, Any], str | None] = lambda *_: None
    # Applies only with `holds_state`. Says whether the delegates of several methods share the state that they
    # hold.
    shares_state: bool = True
    # Whether a refused call is also offered as a fallback decomposition, from `ptekit.exir_ext.forms` or from
    # PyTorch's reference decompositions. The call is replaced only if the backend accepts the whole
    # decomposition.
    takes_other_forms: bool = False
    # Takes the bytes that enter and leave a partition. Returns the cost of those transfers, counted in
    # multiplications. A partition that does less work than that stays on the CPU.
    crossing_cost: Callable[[int], int] | None = None
    # Is set if the backend wraps one of ExecuTorch's own. Its verdicts then take the place of `verdict`.
    wraps: Wrapped | None = None
    # Takes the name of a delegate's event in an ETDump, and returns what the event timed, for `ptekit
    # profile`. Returns None for an event that only encloses other events.
    read_event: Callable[[str], DelegateEvent | None] = lambda _: None
    # Returns the native code that `ptekit bundle` includes. By default, that is the libraries of the runtime
    # that `find_runtime` returns.
    native_parts: Callable[[], NativeParts] | None = None
    # Takes the options, and says whether the backend downcasts int64 to int32. If it does, it is offered no
    # call whose values may not fit in 32 bits.
    narrows_int64: Callable[[Any], bool] = lambda _: False
    # The names of the options that describe the device and its precision, and not the model. `ptekit tune`
    # exports its candidates with these options of the user's.
    device_options: Container[str] = ()
    # Says which calls have int8 kernels and what those save. `activations=int8` chooses among them by that.
    int8_costs: Int8Costs = field(default_factory=Int8Costs)
    # Takes the options, and says what else `quantize="auto"` must know of the costs and the rounding.
    precisions: Callable[[Any], Precisions] = lambda _: Precisions()
    # Takes a key of the backend's named data, and says whether that is compiled code, which stays in the
    # program when the weights go into a file of their own.
    is_code: Callable[[str], bool] = lambda _: False
    # Takes a partition's nodes, the constants and the options. If the whole partition cannot be built, as
    # when it needs too much memory, returns the calls to leave on the CPU, each with its reason.
    refuse_in_partition: (
        Callable[[Sequence[Node], Mapping[Node, torch.Tensor], Any], Mapping[Node, str]] | None
    ) = None
    # Takes the options, and says how `text-generation` is to arrange a model for this backend.
    decoder_style: Callable[[Any], DecoderStyle] = lambda _: DecoderStyle()

    @property
    def options(self) -> type[Options]:
        """Returns the class of the backend's options."""
        return self.details.options

    @property
    def delegate_id(self) -> str:
        """Returns the name under which the runtime knows the backend."""
        return self.details.__name__
