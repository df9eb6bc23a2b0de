"""Writes a library's C++: each part's code from AOTInductor, and the tables that `library.h` declares."""

import re
from collections.abc import Iterable, Mapping, Sequence

from executorch.exir.tensor import scalar_type_enum

from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.inductor.codegen import PART_CLASS, Wrapper
from ptekit.backends.cuda.payload.manifest import KernelInfo
from ptekit.backends.cuda.scheduling.schedules import InputAxis, Schedule

_ANY_CALL = InputAxis(input=-1, axis=0)


def used_weights(schedules: Sequence[Schedule], parts: Mapping[str, Wrapper]) -> list[str]:
    """Returns the names of the weights that any step reads. `parts` is keyed by the steps' fingerprints."""
    steps = (step for schedule in schedules for step in schedule.steps)
    names = (step.weight_names[weight] for step in steps for weight in parts[step.fingerprint].weights)
    return list(dict.fromkeys(names))


def library_source(
    computation: Computation,
    schedules: Sequence[Schedule],
    parts: Mapping[str, Wrapper],
    kernels: Iterable[KernelInfo],
) -> str:
    # A header cannot be included for the first time inside a part's namespace.
    lines = [line for part in parts.values() for line in re.findall(r"^#include .*", part.source, re.M)]
    lines += [f'extern "C" const unsigned {kernel.shared_bytes_symbol};' for kernel in kernels]
    lines.append("using namespace ptekit;")
    constructors = []
    for number, part in enumerate(parts.values()):
        lines += [f"namespace part_{number} {{", part.source, "}"]
        constructors.append(f"new_part<part_{number}::{PART_CLASS}, part_{number}::AOTInductorModelKernels>")

    values = {name: node.meta["val"] for node, name in computation.weights.items()}
    names = used_weights(schedules, parts)
    weights = [
        (f'"{name}"', int(scalar_type_enum(values[name].dtype)), values[name].nbytes) for name in names
    ]
    # The schedule for any call must be tried last.
    tables = [_schedule_table(schedule, parts, names) for schedule in reversed(schedules)]
    library = (len(computation.inputs), len(computation.results), weights, constructors, tables)
    lines.append(f"const Library ptekit::library = {_braced(library)};")
    return "\n".join(lines) + "\n"


def _schedule_table(schedule: Schedule, parts: Mapping[str, Wrapper], weight_names: Sequence[str]) -> object:
    part_numbers = {fingerprint: number for number, fingerprint in enumerate(parts)}
    weight_numbers = {name: number for number, name in enumerate(weight_names)}
    wiring = schedule.wiring
    steps = []
    for step, inputs, released in zip(schedule.steps, wiring.inputs, wiring.released, strict=True):
        weights = [weight_numbers[step.weight_names[weight]] for weight in parts[step.fingerprint].weights]
        steps.append((part_numbers[step.fingerprint], weights, inputs, len(step.part.results), released))
    return (*(schedule.token_axis or _ANY_CALL), steps, wiring.results)


def _braced(value: object) -> str:
    """Writes nested sequences as a C++ initializer."""
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_braced, value)) + "}"
    return str(value)
