"""Runs the backend test suite that is installed with ExecuTorch, with our runner in place of its own."""

import copy
import importlib
import itertools
import pkgutil
import unittest
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.tests.support.compare import assert_close

SUITE = "executorch.backends.test.suite.operators"
FULLY_DELEGATED = "fully delegated"
WRONG = "wrong"
ABORTS = "aborts or fails to load"
FAILS_TO_EXPORT = "fails to export"
FAULTS = (WRONG, ABORTS, FAILS_TO_EXPORT)


def programs():
    """Yields (name, model, inputs, dynamic shapes) for each call of `test_runner.lower_and_run_model`."""
    calls = []

    def lower_and_run_model(model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        calls.append((model, inputs, dynamic_shapes))

    runner = SimpleNamespace(_flow=SimpleNamespace(quantize=False), lower_and_run_model=lower_and_run_model)
    for name, test in _tests():
        for parameters in _parameters(test):
            torch.manual_seed(0)
            try:
                test(runner, **parameters)
            except unittest.SkipTest:
                continue
            yield from ((name, *call) for call in calls)
            calls.clear()


def _tests():
    for module in pkgutil.iter_modules(importlib.import_module(SUITE).__path__):
        for name, test in sorted(vars(importlib.import_module(f"{SUITE}.{module.name}")).items()):
            if name.startswith("test_") and callable(test):
                yield name, test


def _parameters(test):
    """Returns every combination of the values in a test's `parametrize` marks, as keyword arguments."""
    marks = [mark.args[:2] for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    choices = [[(name, value) for value in values] for name, values in marks]
    return [dict(choice) for choice in itertools.product(*choices)]


def outcomes(run, every=1):
    """Yields (name, outcome, detail) for one program in `every`, if eager and torch.export accept it."""
    for name, model, inputs, dynamic_shapes in itertools.islice(programs(), 0, None, every):
        try:
            with torch.no_grad():
                expected = tree_leaves(copy.deepcopy(model.eval())(*copy.deepcopy(inputs)))
            program = torch.export.export(model, copy.deepcopy(inputs), dynamic_shapes=dynamic_shapes)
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
