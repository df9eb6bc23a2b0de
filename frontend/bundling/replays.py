"""Decides whether a bundle also checks and times a method with its calls captured and replayed."""

import math
from dataclasses import dataclass

from ptekit.frontend.discovery import backend_for
from ptekit.frontend.records.contents import Method


@dataclass(frozen=True)
class ReplayPlan:
    """How a bundle's runner gets the runtime to replay a method."""

    # The name by which the backend knows the method's delegates. It is empty if there is nothing to replay.
    name: str
    warm_up_calls: int
    # How often all the samples are run through.
    passes: int


NO_REPLAY = ReplayPlan(name="", warm_up_calls=0, passes=1)


def plan_replay(method: Method, call_count: int, *, can_repeat: bool) -> ReplayPlan:
    """Returns a plan for a method of fixed shape whose delegate has state, such as a decoder's step.

    Args:
        method: the method to replay.
        call_count: the number of its calls among the samples.
        can_repeat: whether the samples give the same outputs when they are run through again.
    """
    if any(value.is_dynamic for value in (*method.inputs, *method.outputs)):
        return NO_REPLAY
    for delegate in method.delegates:
        backend = backend_for(delegate.id)
        has_state = delegate.facts is not None and delegate.facts.has_state
        replay = backend.native_parts().replay if has_state and backend and backend.native_parts else None
        if replay is None or not (name := delegate.compile_specs.get(replay.name_spec)):
            continue
        # Only the calls after the captured one show that a replay follows new inputs.
        calls_to_capture = replay.warm_up_calls + 1
        if can_repeat:
            return ReplayPlan(name, replay.warm_up_calls, passes=math.ceil(calls_to_capture / call_count) + 1)
        if call_count > calls_to_capture:
            return ReplayPlan(name, replay.warm_up_calls, passes=1)
    return NO_REPLAY
