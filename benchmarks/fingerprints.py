"""Prints a hash of each of many Vulkan programs. A refactor leaves every line as it was."""

import argparse
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import ptekit
from ptekit.backends.vulkan.tests import bounds_test, operators_test, random_programs
from ptekit.benchmarks import subjects
from ptekit.tests.support.doors import DOORS
from ptekit.tests.support.models import export, randn

# A label, the program, and the options to lower it with.
Case = tuple[str, torch.export.ExportedProgram, Mapping[str, Any]]

_OPTIONS: list[dict[str, Any]] = [
    {},
    {"force_fp16": True},
    {"storage_type_override": "buffer", "exact_gelu": True},
    {"texture_limits": (4, 8, 8), "skip_memory_planning": True},
]


def operators(_: int) -> Iterator[Case]:
    cases: Mapping[str, Any] = operators_test.CASES
    for name, (model, *shapes) in cases.items():
        model = operators_test.as_module(model)
        inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        program = export(model, *inputs)
        yield from ((name, program, options) for options in _OPTIONS)
        yield f"{name}, dynamic", bounds_test.export_dynamic(model, inputs), {}
    for name, (model, shape, axes, _smaller) in operators_test.DYNAMIC_CASES.items():
        bounds = [{axis: shape[axis] for axis in axes}]
        program = export(operators_test.as_module(model), randn(*shape), dynamic=bounds)
        yield from ((f"{name}, below its bounds", program, options) for options in _OPTIONS[:2])


def random(count: int) -> Iterator[Case]:
    for seed in range(count):
        case = random_programs.random_case(seed)
        yield f"seed {seed}", case.program, case.options
        yield f"seed {seed}", case.program, {"force_fp16": True}


def models(_: int) -> Iterator[Case]:
    for name in subjects.NAMES:
        program = torch.export.export(*subjects.load(name))
        yield from ((name, program, options) for options in _OPTIONS[:2])


def fingerprint(door: Any, program: torch.export.ExportedProgram, options: Mapping[str, Any]) -> str:
    try:
        return hashlib.sha256(door(program, **options)[0]).hexdigest()[:16]
    except ptekit.PtekitError:
        return "refused"


def main() -> None:
    groups = {group.__name__: group for group in (operators, random, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, help="one group of programs")
    parser.add_argument("--seeds", type=int, default=400, help="how many random programs")
    settings = parser.parse_args()
    for name in [settings.only] if settings.only else groups:
        for number, (label, program, options) in enumerate(groups[name](settings.seeds)):
            # The standard flow is several times slower, so it gets a sample.
            for door in DOORS if number % 23 == 22 else DOORS[:1]:
                print(fingerprint(door, program, options), label, door.__name__, options, flush=True)


if __name__ == "__main__":
    main()
