"""Gives each step of a method the module and the source line that the file records for it."""

from collections import Counter
from dataclasses import replace
from typing import Any

from ptekit.frontend.records.contents import Method, Step

# A damaged or hostile file could hold names of any length.
_LONGEST_NAME = 300

# A module's path, and a source line as `file.py:line`.
_Origin = tuple[str, str]


def annotate(methods: list[Method], record: Any) -> list[Method]:
    """Returns the methods with their steps' origins filled in from the parsed JSON of the record."""
    origins = [
        (str(module)[:_LONGEST_NAME], str(source)[:_LONGEST_NAME]) for module, source in record["places"]
    ]
    annotated = []
    for method in methods:
        if method.name in record["methods"]:
            steps = _annotated_steps(method.steps, record["methods"][method.name], origins)
            method = replace(method, steps=steps)
        annotated.append(method)
    return annotated


def _annotated_steps(steps: list[Step], recorded: Any, origins: list[_Origin]) -> list[Step]:
    """Matches CPU calls by their order among the calls of one operator, and delegates by their order.

    Where emitting has added or removed any, the order means nothing, and the steps get the empty origin 0.
    """
    counts = Counter(_operator_of(step) for step in steps if step.place == "CPU")
    by_operator = {
        name: iter(numbers) for name, numbers in recorded["operators"].items() if len(numbers) == counts[name]
    }
    delegate_calls = dict.fromkeys(step.instruction for step in steps if step.place not in ("CPU", "copy"))
    by_instruction = {}
    if len(delegate_calls) == len(recorded["delegates"]):
        by_instruction = dict(zip(delegate_calls, recorded["delegates"], strict=True))

    annotated = []
    for step in steps:
        in_delegate = by_instruction.get(step.instruction, ())
        if step.identifier is not None and step.identifier < len(in_delegate):
            number = in_delegate[step.identifier]
        else:
            number = next(by_operator.get(_operator_of(step), iter(())), 0)
        module, source = origins[number]
        annotated.append(replace(step, module=module, source=source))
    return annotated


def _operator_of(step: Step) -> str:
    """Returns the name of a step's operator without its overload."""
    return step.name.partition(".")[0]
