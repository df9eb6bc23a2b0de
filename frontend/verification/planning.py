"""Decides how many calls to make, and leaves out those that a simulator would take too long over."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from executorch.exir import schema

from ptekit.exir_ext.channels import announce, warn_early
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.program.trial_shapes import Shapes
from ptekit.exir_ext.pte.files import steps
from ptekit.frontend.eager.running import describe_inputs, state_restored
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.verification.branches import calls_for_other_branches
from ptekit.frontend.verification.calls import Proposal, propose_calls, propose_extra_calls
from ptekit.frontend.verification.methods import MethodUnderTest
from ptekit.frontend.verification.reference_model import ReferenceCall, ReferenceModel

# The extra calls that exercise a model's state are limited in number, and in eager's work on all of them.
_MAX_CALLS_FOR_STATE = 40
_MAX_MULTIPLICATIONS_FOR_STATE = 2e9
# The time that a simulator may take over all the calls of one method.
_SIMULATOR_SECONDS = 60
_SECONDS_WORTH_A_WARNING = 20


def plan_calls(
    tested: MethodUnderTest, shapes: list[Shapes], runner: Runner, unchecked: list[str]
) -> list[ReferenceCall]:
    """Chooses the calls that check a method, and makes them on the reference model."""
    announce(f"running {tested.name} in eager PyTorch")
    model = tested.model
    proposals = propose_calls(tested.example, tested.method, shapes)
    if any(isinstance(step, schema.JumpFalseCall) for step in steps(tested.plan)):
        proposals += calls_for_other_branches(model, proposals, unchecked)
    # The example alone may happen to leave the state unchanged, so the first random call is tried too.
    state = max((model.changed_state(proposal.safest) for proposal in proposals[:2]), key=len)
    if state:
        # A value may pass through each state tensor in turn, or along one, before it reaches an output.
        longest_axis = max(max(tensor.shape, default=1) for tensor in state)
        wanted = len(state) + longest_axis
        affordable = _MAX_MULTIPLICATIONS_FOR_STATE // max(1, model.work(tested.example).multiplications)
        proposals += propose_extra_calls(tested.example, int(min(wanted, affordable, _MAX_CALLS_FOR_STATE)))
    if runner.is_simulated:
        proposals = _affordable(proposals, model, runner, unchecked)
    with state_restored(model.module):
        accepted = model.accepted(proposals, has_state=bool(state), unchecked=unchecked)
    if state:
        unchecked.append(f"state, beyond what it does to the results of {counted(len(accepted), 'call')}")
    return accepted


def scripted_calls(model: ReferenceModel, script: Sequence[tuple[str, Any]]) -> list[ReferenceCall]:
    """Makes a task's own calls on the reference model. `script` has each call's purpose and arguments."""
    announce("running the model in eager PyTorch")
    with state_restored(model.module, parameters=()):
        return [model.call((inputs, {}), purpose) for purpose, inputs in script]


def _affordable(
    proposals: list[Proposal], model: ReferenceModel, runner: Runner, unchecked: list[str]
) -> list[Proposal]:
    """Returns the proposals that fit the simulator's time. The cheapest is kept whatever it costs."""
    # A label describes the shapes of a call's inputs, so calls with one label cost the same.
    labels = [describe_inputs(proposal.safest) for proposal in proposals]
    by_label = dict(zip(labels, proposals, strict=True))
    seconds = {label: runner.seconds_for(model.work(proposal.safest)) for label, proposal in by_label.items()}

    def priority(index: int) -> tuple[int, float]:
        """Puts the first call of every shape before the second call of any, and the cheaper first."""
        label = labels[index]
        return labels[:index].count(label), seconds[label]

    kept: list[int] = []
    skipped_counts: Counter[str] = Counter()
    total_seconds = 0.0
    for index in sorted(range(len(labels)), key=priority):
        label = labels[index]
        if not kept or total_seconds + seconds[label] <= _SIMULATOR_SECONDS:
            kept.append(index)
            total_seconds += seconds[label]
        else:
            skipped_counts[label] += 1

    skipped = [
        f"{counted(skipped_counts[label], 'call')} on {label}, "
        f"which would take the simulator about {seconds[label]:.0f} s each"
        for label in seconds
        if skipped_counts[label]
    ]
    unchecked += skipped
    if skipped or total_seconds > _SECONDS_WORTH_A_WARNING:
        summary = f"simulating {counted(len(kept), 'call')}, in about {total_seconds:.0f} s"
        warn_early("; skipping ".join([summary, *skipped]))
    return [proposals[index] for index in sorted(kept)]
