"""Compares what a method gave with eager, call by call."""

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
from ptekit.frontend.verification.emulation import EMULATED, coarsest
from ptekit.frontend.verification.findings import Trial
from ptekit.frontend.verification.oracle import Call, Oracle


class Judge:
    def __init__(
        self,
        oracle: Oracle,
        calls: list[Call],
        plan: schema.ExecutionPlan,
        approximations: Mapping[str, float],
        *,
        rtol: float | None,
        atol: float,
    ) -> None:
        self.calls, self._oracle, self._plan, self._approximations = calls, oracle, plan, approximations
        # A backend may name an approximation that cannot be emulated, with its error.
        declared = [error for name, error in approximations.items() if name not in EMULATED]
        self._is_given = rtol is not None
        tensors = tree_leaves([[call.inputs, call.outputs] for call in calls] + [*oracle.module.parameters()])
        cause = coarsest((x.dtype for x in tensors if torch.is_tensor(x)), approximations)
        resolution = torch.finfo(getattr(torch, cause)).eps if cause in ("float16", "bfloat16") else 0.0
        self.tolerance = Tolerance(
            max([tolerances.FLOAT32, *declared]) if rtol is None else rtol, atol, rtol is None, resolution
        )
        self.basis = "as given" if self._is_given else f"for {cause}"
        self._is_exact = cause == "float32"

    def trial(self, number: int, returned: Sequence[Any]) -> Trial:
        call = self.calls[number]
        described = describe_inputs(call.inputs)
        if len(returned) < len(call.outputs):
            mismatch = f"it returns {len(returned)} values, not {len(call.outputs)}"
            return Trial(described, None, mismatch, self._plan.name, call.origin)
        found = dict(self._differences(call, returned, []))
        # Approximated runs are slow, and most float32 programs pass without them.
        if not self._is_given and (not self._is_exact or any(each.fault for each in found.values())):
            found = dict(self._differences(call, returned, self._approximated[number]))
        return Trial(
            described,
            max((each.error for each in found.values() if each.error is not None), default=None),
            next((f"{name} {each.fault}" for name, each in found.items() if each.fault), None),
            self._plan.name,
            call.origin,
            cosine=min((each.cosine for each in found.values() if each.cosine is not None), default=None),
            allowed=max([self.tolerance.rtol, *(each.allowed for each in found.values())]),
        )

    @cached_property
    def _approximated(self) -> list[list[Call]]:
        announce(f"measuring what rounding does to {self._plan.name}")
        return self._oracle.approximated(self.calls, self._approximations)

    def _differences(
        self, call: Call, returned: Sequence[Any], others: list[Call]
    ) -> Iterator[tuple[str, Difference]]:
        """A program returns the inputs that it writes to, ahead of its results."""
        extra = len(returned) - len(call.outputs)
        others = [other for other in others if len(other.outputs) == len(call.outputs)]
        for position, expected in enumerate(call.outputs):
            approximated = [other.outputs[position] for other in others]
            yield (
                f"output {position}",
                self.tolerance.compare(returned[extra + position], expected, approximated),
            )
        written = dict(zip(self._plan.outputs[:extra], returned, strict=False))
        if not written.keys() <= set(self._plan.inputs):
            yield "it", Difference(fault=f"returns {len(returned)} values, not {len(call.outputs)}")
        for position, (index, before) in enumerate(
            zip(self._plan.inputs, tree_leaves(call.inputs), strict=True)
        ):
            after = call.inputs_after[position]
            if torch.is_tensor(before) and (index in written or not torch.equal(before, after)):
                approximated = [other.inputs_after[position] for other in others]
                yield (
                    f"input {position}, after the call,",
                    self.tolerance.compare(written.get(index, before), after, approximated),
                )
