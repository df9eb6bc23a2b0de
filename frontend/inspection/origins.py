"""Gives each step the module and the source line that the file records for it."""

from collections import Counter
from dataclasses import replace
from typing import Any

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import ORIGINS, read_record
from ptekit.frontend.inspection.findings import Method, Step

_LONGEST = 300


def with_origins(file: PteFile, methods: list[Method]) -> list[Method]:
    def parse(data: Any) -> list[Method]:
        places = [(str(module)[:_LONGEST], str(source)[:_LONGEST]) for module, source in data["places"]]
        return [
            replace(method, steps=_placed(method.steps, data["methods"][method.name], places))
            if method.name in data["methods"]
            else method
            for method in methods
        ]

    return read_record(file, ORIGINS, "source lines", parse) or methods


def _placed(steps: list[Step], recorded: Any, places: list[tuple[str, str]]) -> list[Step]:
    """CPU calls go by their order among those of one operator, unless emitting has added or removed any."""
    counts = Counter(step.name.partition(".")[0] for step in steps if step.place == "CPU")
    operators = {name: iter(own) for name, own in recorded["operators"].items() if len(own) == counts[name]}
    instructions = dict.fromkeys(step.instruction for step in steps if step.place not in ("CPU", "copy"))
    is_complete = len(instructions) == len(recorded["delegates"])
    delegates = dict(zip(instructions, recorded["delegates"], strict=True)) if is_complete else {}

    def placed(step: Step) -> Step:
        own = delegates.get(step.instruction, ())
        if step.identifier is not None and step.identifier < len(own):
            number = own[step.identifier]
        else:
            number = next(operators.get(step.name.partition(".")[0], iter(())), 0)
        return replace(step, module=places[number][0], source=places[number][1])

    return list(map(placed, steps))
