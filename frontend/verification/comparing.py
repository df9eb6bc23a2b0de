"""Compares a method's outputs with the reference model's, call by call."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from executorch.exir import schema
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.frontend.eager.running import describe_inputs
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import Difference, Tolerance
from ptekit.frontend.execution.detections import in_order_of
from ptekit.frontend.records.contents import Method
from ptekit.frontend.verification.emulation import EMULATED, coarsest
from ptekit.frontend.verification.findings import Trial
from ptekit.frontend.verification.reference_model import ReferenceCall, ReferenceModel


def declared_approximations(method: Method) -> dict[str, float]:
    """Returns the approximations that a method's delegates declare, each with its error."""
    approximations: dict[str, float] = {}
    for delegate in method.delegates:
        if delegate.facts:
            approximations.update(delegate.facts.approximations)
    return approximations


class Comparator:
    """Compares the calls of one method with their reference results.

    Unless `rtol` is given, the tolerance follows from what rounding does to this model on these calls.
    `approximations` are those that the method's delegates declare, each with its error.
    """

    def __init__(
        self,
        model: ReferenceModel,
        calls: list[ReferenceCall],
        plan: schema.ExecutionPlan,
        approximations: Mapping[str, float],
        *,
        rtol: float | None,
        atol: float,
    ) -> None:
        self.calls = calls
        self._model = model
        self._plan = plan
        self._approximations = approximations
        self._measures_tolerance = rtol is None

        leaves = [*tree_leaves([(call.inputs, call.outputs) for call in calls]), *model.module.parameters()]
        precision = coarsest((leaf.dtype for leaf in leaves if torch.is_tensor(leaf)), approximations)
        self._is_float32 = precision == "float32"
        self.basis = f"for {precision}" if self._measures_tolerance else "as given"

        if rtol is None:
            # An approximation that cannot be emulated is allowed the error that its backend declares.
            declared = [error for name, error in approximations.items() if name not in EMULATED]
            rtol = max([tolerances.FLOAT32, *declared])
        is_16_bit = precision in ("float16", "bfloat16")
        resolution = torch.finfo(getattr(torch, precision)).eps if is_16_bit else 0.0
        self.tolerance = Tolerance(rtol, atol, by_slice=self._measures_tolerance, resolution=resolution)

    def compare(self, number: int, returned: Sequence[Any]) -> Trial:
        """Compares what the file returned for the call with this number against the reference."""
        call = self.calls[number]
        inputs = describe_inputs(call.inputs)
        if len(returned) < len(call.outputs):
            mismatch = f"it returns {len(returned)} values, not {len(call.outputs)}"
            return Trial(inputs, error=None, mismatch=mismatch, method=self._plan.name, values=call.origin)

        by_name = dict(self._differences(call, returned, approximated_calls=[]))
        # Approximated runs are slow, and most float32 programs pass without them.
        has_fault = any(difference.fault for difference in by_name.values())
        if self._measures_tolerance and (has_fault or not self._is_float32):
            by_name = dict(self._differences(call, returned, self._approximated_calls[number]))

        differences = by_name.values()
        errors = [difference.error for difference in differences if difference.error is not None]
        cosines = [difference.cosine for difference in differences if difference.cosine is not None]
        faults = [f"{name} {difference.fault}" for name, difference in by_name.items() if difference.fault]
        return Trial(
            inputs,
            error=max(errors, default=None),
            mismatch=faults[0] if faults else None,
            method=self._plan.name,
            values=call.origin,
            cosine=min(cosines, default=None),
            allowed=max([self.tolerance.rtol, *(difference.allowed for difference in differences)]),
        )

    @cached_property
    def _approximated_calls(self) -> list[list[ReferenceCall]]:
        announce(f"measuring what rounding does to {self._plan.name}")
        return self._model.approximated(self.calls, self._approximations)

    def _differences(
        self, call: ReferenceCall, returned: Sequence[Any], approximated_calls: list[ReferenceCall]
    ) -> Iterator[tuple[str, Difference]]:
        """Yields the difference of each output and of each mutated input, with its name for a message."""
        # A program returns the inputs that it mutates, ahead of its results.
        mutated_count = len(returned) - len(call.outputs)
        comparable = [other for other in approximated_calls if len(other.outputs) == len(call.outputs)]
        results = in_order_of(call.outputs, returned[mutated_count:])
        approximated_results = [in_order_of(call.outputs, other.outputs) for other in comparable]
        for position, expected in enumerate(call.outputs):
            approximated = [other[position] for other in approximated_results]
            difference = self.tolerance.compare(results[position], expected, approximated)
            yield f"output {position}", difference

        mutated = dict(zip(self._plan.outputs[:mutated_count], returned, strict=False))
        if not mutated.keys() <= set(self._plan.inputs):
            yield "it", Difference(fault=f"returns {len(returned)} values, not {len(call.outputs)}")
        inputs = zip(self._plan.inputs, tree_leaves(call.inputs), strict=True)
        for position, (value_index, before) in enumerate(inputs):
            after = call.inputs_after[position]
            if torch.is_tensor(before) and (value_index in mutated or not torch.equal(before, after)):
                approximated = [other.inputs_after[position] for other in comparable]
                difference = self.tolerance.compare(mutated.get(value_index, before), after, approximated)
                yield f"input {position}, after the call,", difference
