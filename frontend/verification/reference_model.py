"""Runs the reference model in eager PyTorch, to learn which calls it accepts, their results and work."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.payload_facts import FLOAT16
from ptekit.exir_ext.running import Work
from ptekit.frontend.eager.running import (
    Inputs,
    copied,
    describe_inputs,
    is_plain_tensor,
    run_eagerly,
    state_restored,
)
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.verification.calls import EXAMPLE, Proposal
from ptekit.frontend.verification.emulation import Approximating

_APPROXIMATED_RUNS = 4
_WELL_CONDITIONED = Tolerance(tolerances.WELL_CONDITIONED, 0)


@dataclass
class ReferenceCall:
    """One call of the reference model, with its results."""

    inputs: Inputs
    # Where the inputs' values come from, as the result of a verification says it.
    origin: str
    outputs: list[Any]
    # The leaves of the inputs as the call leaves them, since a model may mutate its inputs.
    inputs_after: list[Any]


class ReferenceModel:
    """The model that a method is compared with. `function` is the module itself, or one of its methods.

    Every method but `call` and `accepted` leaves the module's state as it was.
    """

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        self.module = module
        self._function = function

    def call(self, inputs: Inputs, origin: str = EXAMPLE) -> ReferenceCall:
        """Calls the model on a copy of the inputs. The caller must be within `state_restored`."""
        given = copied(inputs)
        outputs = copied(tree_leaves(run_eagerly(self._function, *given)))
        return ReferenceCall(inputs, origin, outputs, inputs_after=tree_leaves(given))

    def changed_state(self, inputs: Inputs) -> list[torch.Tensor]:
        """Returns the buffers and parameters that a call changes.

        Inputs such as zeros may happen to leave the state as it is, so a caller should try several.
        """

        def weights() -> list[torch.Tensor]:
            return list(filter(is_plain_tensor, (*self.module.buffers(), *self.module.parameters())))

        before = copied(weights())
        with state_restored(self.module), suppress(UsageError):
            self.call(inputs)
            return [old for old, new in zip(before, weights(), strict=False) if not torch.equal(old, new)]
        return []

    def work(self, inputs: Inputs) -> Work:
        """Counts the elements that a call writes, and the multiplications that it makes."""
        given = copied(inputs)
        flop_counter = FlopCounterMode(display=False)
        element_counter = _ElementCounter()
        # An error is ignored: control flow cannot be counted, and rejected inputs are never run on the file.
        with state_restored(self.module), suppress(UsageError), flop_counter, element_counter:
            run_eagerly(self._function, *given)
        return Work(element_counter.elements, multiplications=flop_counter.get_total_flops() // 2)

    def accepted(
        self, proposals: Iterable[Proposal], has_state: bool, unchecked: list[str]
    ) -> list[ReferenceCall]:
        """Makes one call for each proposal, on the first of its candidates that the model accepts.

        A proposal with no such candidate is noted in `unchecked`. The caller must be within `state_restored`.
        """
        calls: list[ReferenceCall] = []
        for proposal in proposals:
            cause = None
            for inputs in proposal.candidates:
                try:
                    if has_state:
                        call = self._call_after(calls, inputs, proposal.origin)
                    else:
                        call = self.call(inputs, proposal.origin)
                except UsageError as error:
                    if not calls and proposal.origin == EXAMPLE:
                        raise
                    cause = str(error)
                    continue
                # GPUs promise nothing for arguments that are outside a function's domain.
                if not calls or _is_finite(call) or not _is_finite(calls[0]):
                    calls.append(call)
                    break
                cause = f"other values of {describe_inputs(inputs)} give infinities or NaNs in eager"
            else:
                unchecked.append(f"a call, since {cause}")
        return calls

    def approximated(
        self, calls: list[ReferenceCall], approximations: Collection[str]
    ) -> list[list[ReferenceCall]]:
        """Returns, for each call, its results in several runs that emulate the approximations."""
        runs_by_call: list[list[ReferenceCall]] = [[] for _ in calls]
        for seed in range(_APPROXIMATED_RUNS):
            rounded_calls = self._repeat_under(Approximating(approximations, seed), calls)
            for runs, rounded in zip(runs_by_call, rounded_calls, strict=False):
                runs.append(rounded)
        if FLOAT16 in approximations:
            # A driver may round toward zero, and such errors add up. If they ruin a result, that run must
            # not widen the tolerance.
            mode = Approximating(approximations, seed=_APPROXIMATED_RUNS, toward_zero=True)
            truncated_calls = self._repeat_under(mode, calls)
            for runs, truncated, exact in zip(runs_by_call, truncated_calls, calls, strict=False):
                if _WELL_CONDITIONED.agree(truncated.outputs, exact.outputs):
                    runs.append(truncated)
        return runs_by_call

    def _call_after(self, earlier_calls: list[ReferenceCall], inputs: Inputs, origin: str) -> ReferenceCall:
        """Replays the earlier calls first, since a rejected call may leave the state half changed."""
        with state_restored(self.module):
            for earlier in earlier_calls:
                self.call(earlier.inputs)
            return self.call(inputs, origin)

    def _repeat_under(self, mode: Approximating, calls: list[ReferenceCall]) -> list[ReferenceCall]:
        """Repeats the calls with rounding. If that makes the model fail, the later calls are left out."""
        repeated = []
        with state_restored(self.module), suppress(UsageError), torch.compiler.set_stance("force_eager"):
            for call in calls:
                inputs = tree_map_only(torch.Tensor, mode.rounded, copied(call.inputs))
                with mode:
                    repeated.append(self.call(inputs))
        return repeated


def _is_finite(call: ReferenceCall) -> bool:
    return all(bool(output.isfinite().all()) for output in call.outputs if torch.is_tensor(output))


class _ElementCounter(TorchFunctionMode):
    """A mode that counts the elements of every result that does not alias an argument."""

    elements = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and storage_of(result) not in set(map(storage_of, args)):
            self.elements += result.numel()
        return result
