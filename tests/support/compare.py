"""Compares results with eager PyTorch's."""

import torch
from torch.utils._pytree import tree_leaves


def assert_close(actual, expected, tolerance=1e-5):
    """Asserts that two trees of results match, with the same infinities and NaNs.

    `tolerance` is a share of each expected tensor's largest finite value. Integers must be equal.
    """
    actual = tree_leaves(actual)
    expected = tree_leaves(expected)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.is_complex():
            assert_close(torch.view_as_real(got), torch.view_as_real(wanted.resolve_conj()), tolerance)
        elif isinstance(wanted, torch.Tensor) and wanted.is_floating_point() and wanted.numel():
            largest = wanted.detach().nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)
        else:
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_matches_eager(run, buffer, model, *calls, tolerance=1e-5):
    """Makes the calls in order, on the runner `run` and on `model`, and compares their outputs."""
    outputs = run(buffer, calls)
    with torch.no_grad():
        for inputs, actual in zip(calls, outputs, strict=True):
            assert_close(actual, model(*inputs), tolerance)
