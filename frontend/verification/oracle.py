"""Eager PyTorch's side: which calls the model accepts, what they give, and how much work they are."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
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
    is_plain,
    run_eagerly,
    state_restored,
)
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.verification.calls import EXAMPLE, Proposal
from ptekit.frontend.verification.emulation import Approximating

_APPROXIMATED_RUNS = 4
_STILL_USEFUL = Tolerance(tolerances.WELL_CONDITIONED, 0)


@dataclass
class Call:
    inputs: Inputs
    origin: str
    outputs: list[Any]
    # The inputs as the call leaves them.
    inputs_after: list[Any]


class Oracle:
    """It leaves the model as it was."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        self.module, self._function = module, function

    def call(self, inputs: Inputs, origin: str = EXAMPLE) -> Call:
        """Within `state_restored`."""
        given = copied(inputs)
        outputs = copied(tree_leaves(run_eagerly(self._function, *given)))
        return Call(inputs, origin, outputs, tree_leaves(given))

    def changed_state(self, inputs: Inputs) -> list[torch.Tensor]:
        """The weights that calls change. Zeros, say, may leave them as they are, so give other inputs too."""

        def weights() -> list[torch.Tensor]:
            return list(filter(is_plain, (*self.module.buffers(), *self.module.parameters())))

        before = copied(weights())
        with state_restored(self.module), suppress(UsageError):
            self.call(inputs)
            return [old for old, new in zip(before, weights(), strict=False) if not torch.equal(old, new)]
        return []

    def work(self, inputs: Inputs) -> Work:
        given, flops, counting = copied(inputs), FlopCounterMode(display=False), _Counting()
        # Control flow cannot be counted, and rejected inputs are never run.
        with state_restored(self.module), suppress(UsageError), flops, counting:
            run_eagerly(self._function, *given)
        return Work(counting.elements, flops.get_total_flops() // 2)

    def accepted(self, proposals: Iterable[Proposal], has_state: bool, unchecked: list[str]) -> list[Call]:
        """One call for each proposal, in turn, as far as the model takes any of its candidates."""
        calls: list[Call] = []
        for proposal in proposals:
            cause = None
            for inputs in proposal.candidates:
                try:
                    # A call that fails may have changed the state half way, so each attempt starts afresh.
                    with state_restored(self.module) if has_state else nullcontext():
                        for earlier in calls if has_state else ():
                            self.call(earlier.inputs)
                        call = self.call(inputs, proposal.origin)
                except UsageError as error:
                    if not calls and proposal.origin == EXAMPLE:
                        raise
                    cause = str(error)
                    continue
                # GPUs promise nothing for what is outside a function's domain.
                if not calls or _is_finite(call) or not _is_finite(calls[0]):
                    calls.append(call)
                    break
                cause = f"other values of {describe_inputs(inputs)} give infinities or NaNs in eager"
            else:
                unchecked.append(f"a call, since {cause}")
        return calls

    def approximated(self, calls: list[Call], approximations: Collection[str]) -> list[list[Call]]:
        """For each call, what it gives in several runs with the approximations."""
        runs: list[list[Call]] = [[] for _ in calls]
        for seed in range(_APPROXIMATED_RUNS):
            for found, call in zip(
                runs, self._under(Approximating(approximations, seed), calls), strict=False
            ):
                found.append(call)
        if FLOAT16 in approximations:
            # A driver may round so, and those errors add up. Where they ruin a result, they excuse nothing.
            shrunk = self._under(Approximating(approximations, _APPROXIMATED_RUNS, toward_zero=True), calls)
            for found, call, exact in zip(runs, shrunk, calls, strict=False):
                found += [call] * _STILL_USEFUL.agree(call.outputs, exact.outputs)
        return runs

    def _under(self, mode: Approximating, calls: list[Call]) -> list[Call]:
        """If rounding makes the model fail, the tolerance is left without the rest of the run."""
        made = []
        with state_restored(self.module), suppress(UsageError), torch.compiler.set_stance("force_eager"):
            for call in calls:
                inputs = tree_map_only(torch.Tensor, mode.rounded, copied(call.inputs))
                with mode:
                    made.append(self.call(inputs))
        return made


def _is_finite(call: Call) -> bool:
    return all(bool(x.isfinite().all()) for x in call.outputs if torch.is_tensor(x))


class _Counting(TorchFunctionMode):
    elements = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and storage_of(result) not in set(map(storage_of, args)):
            self.elements += result.numel()
        return result
