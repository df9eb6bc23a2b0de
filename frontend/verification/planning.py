"""Decides how many calls to make, and leaves out those that a simulator would take too long over."""

from collections.abc import Sequence
from typing import Any

from ptekit.exir_ext.channels import announce, forewarn
from ptekit.exir_ext.program.trial_shapes import Shapes
from ptekit.exir_ext.wording import counted
from ptekit.frontend.eager.running import Inputs, describe_inputs, state_restored
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.records.contents import Method
from ptekit.frontend.verification import calls
from ptekit.frontend.verification.oracle import Call, Oracle

_MOST_CALLS_FOR_STATE = 40
# Of eager's own work on all of those together.
_MOST_MULTIPLICATIONS_FOR_STATE = 2e9
_SIMULATOR_SECONDS = 60
_SECONDS_WORTH_A_WARNING = 20


def plan_calls(
    oracle: Oracle,
    example: Inputs,
    method: Method,
    shapes: list[Shapes],
    runner: Runner,
    unchecked: list[str],
) -> list[Call]:
    announce(f"running {method.name} in eager PyTorch")
    proposals = calls.proposals(example, method, shapes)
    state = max((oracle.changed_state(each.candidates[-1]) for each in proposals[:2]), key=len)
    if state:
        # A value may pass through each tensor in turn, or along one, before it reaches an output.
        wanted = len(state) + max(max(tensor.shape, default=1) for tensor in state)
        affordable = _MOST_MULTIPLICATIONS_FOR_STATE // max(1, oracle.work(example).multiplications)
        proposals += calls.further(example, int(min(wanted, affordable, _MOST_CALLS_FOR_STATE)))
    if runner.is_simulated:
        proposals = _affordable(proposals, oracle, runner, unchecked)
    with state_restored(oracle.module):
        accepted = oracle.accepted(proposals, bool(state), unchecked)
    if state:
        unchecked.append(f"state, beyond what it does to the results of {counted(len(accepted), 'call')}")
    return accepted


def scripted_calls(oracle: Oracle, script: Sequence[tuple[str, Any]]) -> list[Call]:
    announce("running the model in eager PyTorch")
    with state_restored(oracle.module, parameters=()):
        return [oracle.call((inputs, {}), purpose) for purpose, inputs in script]


def _affordable(
    proposals: list[calls.Proposal], oracle: Oracle, runner: Runner, unchecked: list[str]
) -> list[calls.Proposal]:
    """The cheapest is kept whatever it costs."""
    labels = [describe_inputs(each.candidates[-1]) for each in proposals]
    examples = dict(zip(labels, proposals, strict=True))
    seconds = {
        label: runner.seconds_for(oracle.work(each.candidates[-1])) for label, each in examples.items()
    }
    # Each size once comes before any size twice.
    order = sorted(
        range(len(labels)), key=lambda index: (labels[:index].count(labels[index]), seconds[labels[index]])
    )
    kept, total = list[int](), 0.0
    for index in order:
        if not kept or total + seconds[labels[index]] <= _SIMULATOR_SECONDS:
            kept.append(index)
            total += seconds[labels[index]]
    skipped = [
        f"{counted(count, 'call')} on {label}, "
        f"which would take the simulator about {seconds[label]:.0f} s each"
        for label in seconds
        if (count := sum(labels[index] == label for index in order if index not in kept))
    ]
    unchecked += skipped
    if skipped or total > _SECONDS_WORTH_A_WARNING:
        forewarn(
            "; skipping ".join([f"simulating {counted(len(kept), 'call')}, in about {total:.0f} s", *skipped])
        )
    return [proposals[index] for index in sorted(kept)]
