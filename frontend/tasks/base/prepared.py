"""A model as a task has arranged it: modules that are ready to be traced, each with its reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.checks.positions import TokenCount
from ptekit.frontend.execution import tolerances
from ptekit.frontend.records.processing.step import Processing
from ptekit.frontend.records.task import TaskRecord

# A module, or its trace, as a function from its inputs to a tensor or a tuple of them.
Forward = Callable[..., Any]


class TestCall(NamedTuple):
    # What the call tries, in words that can follow "when", such as "decoding".
    purpose: str
    inputs: tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Reference:
    """The oracle of one method, and the calls on which to compare the two."""

    # It takes the method's inputs, and has the model's own library compute the answer.
    module: torch.nn.Module
    # If there are none, `verify` makes its own from the method's example.
    calls: Sequence[TestCall] = ()
    # Whether a call may be left out. A decoder's calls follow from one another.
    has_independent_calls: bool = False

    @torch.no_grad()
    def first_difference(self, forward: Forward) -> str | None:
        """Describes the first call in which `forward` differs from the reference, if there is one."""
        for purpose, inputs in self.calls:
            outputs = tree_leaves(forward(*inputs))
            for actual, expected in zip(outputs, tree_leaves(self.module(*inputs)), strict=True):
                error = float((actual - expected).abs().max())
                largest = float(expected.abs().max())
                # Written so that a NaN counts as a difference.
                if not error <= tolerances.TRACED_TASK * largest:
                    return f"off by {error / (largest or 1):.1e} of the largest when {purpose}"
        return None


class RepeatedLayer(NamedTuple):
    """A layer that does just what an earlier one does, on its own inputs and weights."""

    layer: torch.nn.Module
    original: torch.nn.Module
    # For each parameter and buffer that the original uses, the one that this layer uses in its place.
    weights: Mapping[torch.Tensor, torch.Tensor]
    # Tells the module that the layer has been passed, in place of a call of it.
    skip: Callable[[], None]


@dataclass(frozen=True)
class TaskMethod:
    """One method of a task's program.

    Attributes:
        module: what to trace. If its `forward` has a parameter named `position`, its first holds the new rows
            of a KV cache, and `ptekit.load` follows how full that is. The rows of any other come just before
            their `NAME_position`.
        example: the inputs to trace it on.
        reference: what `verify` and samples files compare it with.
        max_lengths: by position, the inputs whose second axis is dynamic, each with its upper bound.
        dynamic_shapes: for any other dynamic axes, as `torch.export.export` takes them.
        output_names: what each output is, as an app would call it.
        check_decoder: for a method with KV caches. It is given the trace, and raises a `Refusal` if that is
            wrong. It takes the place of the usual checks of a trace, whose calls would leave gaps in a cache.
        has_opaque_cache: whether the model's own code writes its KV cache, in place of ptekit's operators.
            The tokens and their position must then be its first two inputs.
        can_rewind: whether a decoder's call may start within the tokens before it. If not, the tokens and
            their position must be its first two inputs too.
        counter: where a decoder that counts its own tokens keeps the count.
        repeated_layers: a decoder's layers that need not be traced.
    """

    module: torch.nn.Module
    example: tuple[torch.Tensor, ...]
    reference: Reference
    max_lengths: Mapping[int, int] = field(default_factory=dict)
    dynamic_shapes: list[dict[int, object] | None] | None = None
    output_names: Sequence[str] = ("logits",)
    check_decoder: Callable[[Forward], None] | None = None
    has_opaque_cache: bool = False
    can_rewind: bool = True
    counter: TokenCount | None = None
    repeated_layers: Sequence[RepeatedLayer] = ()


@dataclass(frozen=True)
class PreparedTask:
    methods: Mapping[str, TaskMethod]
    record: TaskRecord
    # Values to store as methods that return them.
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    # The inputs of each calibration call, with any text made into tokens.
    calibration: Any = None
    warnings: Sequence[str] = ()
    # How a photo is prepared, as `Preprocessing.as_json` gives it.
    preprocessing: Mapping[str, Any] | None = None
    labels: Sequence[str] | None = None
    # The `forward` of each further program that a runner needs, by the suffix of its file's name.
    companions: Mapping[str, TaskMethod] = field(default_factory=dict)
    # Arranges the model in a less demanding way, if it cannot be traced like this. It is given the cause.
    fallback: Callable[[str], "PreparedTask"] | None = None
    # What else an app does before and after its calls, for the manifest.
    processing: Processing = field(default_factory=Processing)

    @property
    def has_decode_method(self) -> bool:
        """Whether `prefill` and `decode` are to stand beside `forward`, which counts tokens for all three."""
        return "forward" in self.methods and self.methods["forward"].counter is not None
