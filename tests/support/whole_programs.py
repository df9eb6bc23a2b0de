"""Runs a seeded random program beside eager PyTorch, on valid calls and then on invalid ones."""

import copy
import random

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.conformance.suites.method_extras import MAX_WIDTH, TABLE_ROWS
from ptekit.tests.support.random_methods import random_case
from ptekit.tests.support.runners import loaded_on

RIGHT = "right"
REFUSED = "refused, with the cause"
BRANCHES = "refused, since it branches on its sizes"
WRONG = "wrong"
FAILS = "fails at run time"
NO_CAUSE = "fails to export, with no cause"
UNCHECKED = "gives numbers for an invalid input"
FAULTS = (WRONG, FAILS, NO_CAUSE, UNCHECKED)


class _Unchecked(Exception):
    """The program accepted an invalid input."""


def outcome(seed, run):
    """Returns the outcome of a seed's program on the runner `run`, and its source with any error."""
    case = random_case(seed)
    sources = "".join(method.source for method in case.methods.values())
    models = copy.deepcopy({name: method.model for name, method in case.methods.items()})
    try:
        buffer = case.lower()
    except ptekit.PtekitError as error:
        has_branch = any(method.extras.has_branch for method in case.methods.values())
        if has_branch and "would be wrong where" in str(error):
            return BRANCHES, sources
        refusal = NO_CAUSE if str(error).startswith("cannot lower") else REFUSED
        return refusal, f"{error}\n{sources}"
    rng = random.Random(seed)
    for plan in PteFile(buffer).program.execution_plan:
        method = case.methods[plan.name]
        model = models[plan.name]
        try:
            _try_valid_calls(run, buffer, plan, method, copy.deepcopy(model), rng)
            if case.has_checks:
                _try_invalid_calls(run, buffer, plan, method, model, rng)
        except (ptekit.PtekitError, AssertionError, _Unchecked) as error:
            fault = {AssertionError: WRONG, _Unchecked: UNCHECKED}.get(type(error), FAILS)
            return fault, f"{plan.name}: {error}\n{sources}"
    return RIGHT, sources


def _try_valid_calls(run, buffer, plan, method, model, rng):
    calls = method.calls(rng)
    outputs = run(buffer, [_leaves(inputs) for inputs in calls], plan.name)
    for inputs, returned in zip(calls, outputs, strict=True):
        _compare(model, inputs, returned, plan)


def _try_invalid_calls(run, buffer, plan, method, model, rng):
    """Checks that each invalid call is refused, and leaves the state intact for a valid call afterwards."""
    grid, ids, wide = method.extras.inputs(rng, 5, 3)
    invalid = {
        "too few rows": method.inputs(rng, method.min_rows - 1, 3),
        "no columns": method.inputs(rng, 5, 0),
        "too many columns": method.inputs(rng, 5, MAX_WIDTH + 1),
        "rows that differ": method.inputs(rng, 6, 3, (grid, ids, wide)),
        "a negative index": method.inputs(rng, 5, 3, (grid, ids - TABLE_ROWS, wide)),
        "an index beyond the table": method.inputs(rng, 5, 3, (grid, ids + TABLE_ROWS, wide)),
    }
    with loaded_on(run, buffer, plan.name) as call:
        for name, inputs in invalid.items():
            try:
                call(*_leaves(inputs))
            except CallRejected:
                continue
            raise _Unchecked(name)
        valid = method.inputs(rng, 5, 3)
        _compare(model, valid, call(*_leaves(valid)), plan)


def _leaves(inputs):
    """Returns a flat list of copies of the inputs, since a call may write to them."""
    return tree_leaves(tree_map_only(torch.Tensor, torch.clone, inputs))


def _compare(model, inputs, returned, plan):
    """Compares with eager both a call's results and the values that it leaves in its inputs."""
    args, kwargs = inputs
    before = _leaves(inputs)
    expected = tree_leaves(model(*args, **kwargs))
    # Inputs that the program writes to come first among its outputs.
    written = dict(zip(plan.outputs[: -len(expected)], returned, strict=False))
    after = [written.get(index, old) for index, old in zip(plan.inputs, before, strict=True)]
    for actual, wanted in zip(
        [*returned[-len(expected) :], *after], [*expected, *tree_leaves(inputs)], strict=True
    ):
        scale = max(1, wanted.abs().max().item()) if wanted.is_floating_point() else 0
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4 * scale)
