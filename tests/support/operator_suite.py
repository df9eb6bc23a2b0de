"""Runs the conformance suite's operator cases on any of the tests' runners, and says where each ends up."""

import copy
import itertools

import torch
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.frontend.conformance.suites import operators
from ptekit.tests.support.compare import assert_close

FULLY_DELEGATED = "fully delegated"
WRONG = "wrong"
ABORTS = "aborts or fails to load"
FAILS_TO_EXPORT = "fails to export"
FAULTS = (WRONG, ABORTS, FAILS_TO_EXPORT)


def outcomes(run, every=1):
    """Yields (name, outcome, detail) for one program in `every`, if eager and torch.export accept it."""
    for name, case in itertools.islice(operators.cases().items(), 0, None, every):
        (inputs,) = case.calls
        try:
            with torch.no_grad():
                expected = tree_leaves(copy.deepcopy(case.model)(*copy.deepcopy(inputs)))
            program = torch.export.export(copy.deepcopy(case.model), copy.deepcopy(inputs))
        except Exception:
            continue
        yield name, *_outcome(run, program, tree_leaves(inputs), expected)


def _outcome(run, program, inputs, expected):
    try:
        lowered = ptekit.lower(program)
    except ptekit.PtekitError as error:
        if "no CPU kernel" in str(error):
            return "clear error: no CPU kernel", str(error)
        return FAILS_TO_EXPORT, str(error)
    try:
        # Inputs that the program writes to come first among its outputs.
        assert_close(run(lowered.buffer, [inputs])[0][-len(expected) :], expected, tolerance=1e-3)
    except AssertionError as error:
        return WRONG, str(error)
    except (RuntimeError, ptekit.PtekitError) as error:
        return ABORTS, str(error)
    on_cpu = sorted({f"{item.operator}: {item.reason}" for item in lowered.report.cpu_operators})
    if not on_cpu:
        return FULLY_DELEGATED, ""
    return ("partly delegated" if lowered.report.partitions else "on the CPU"), "; ".join(on_cpu)
