"""Drives the backend test suite of ExecuTorch's wheel where it lies, with our runner in place of its own."""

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
FAULTS = ("wrong", "aborts or fails to load", "fails to export")


def programs():
    """(name, model, inputs, dynamic shapes) for each call of `test_runner.lower_and_run_model`."""
    found = []

    def lower_and_run_model(model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        found.append((model, inputs, dynamic_shapes))

    runner = SimpleNamespace(_flow=SimpleNamespace(quantize=False), lower_and_run_model=lower_and_run_model)
    for module in pkgutil.iter_modules(importlib.import_module(SUITE).__path__):
        for name, test in sorted(vars(importlib.import_module(f"{SUITE}.{module.name}")).items()):
            for parameters in _parameters(test) if name.startswith("test_") and callable(test) else ():
                torch.manual_seed(0)
                try:
                    test(runner, **parameters)
                except unittest.SkipTest:
                    continue
                yield from ((name, *call) for call in found)
                found.clear()


def _parameters(test):
    marks = [mark.args[:2] for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    choices = [[(name, value) for value in values] for name, values in marks]
    return [dict(choice) for choice in itertools.product(*choices)]


def outcomes(run, every=1):
    """(name, outcome, detail) for every so-manieth program that torch.export accepts."""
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
        return "clear error: no CPU kernel" if "no CPU kernel" in str(error) else "fails to export", str(
            error
        )
    try:
        # Inputs that the program writes to come first among its outputs.
        assert_close(run(lowered.buffer, [inputs])[0][-len(expected) :], expected, tolerance=1e-3)
    except AssertionError as error:
        return "wrong", str(error)
    except (RuntimeError, ptekit.PtekitError) as error:
        return "aborts or fails to load", str(error)
    left = sorted({f"{item.operator}: {item.reason}" for item in lowered.report.cpu_operators})
    return (
        "partly on the GPU" if lowered.report.partitions else "on the CPU"
    ) if left else "wholly on the GPU", "; ".join(left)
