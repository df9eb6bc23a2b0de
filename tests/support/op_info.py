"""Lowers and runs PyTorch's own samples for each of its operators, which `op_db` holds."""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ptekit
from ptekit.exir_ext.graph import arguments
from ptekit.tests.support.models import Function

DTYPES = (torch.float32, torch.int64, torch.bool)
FULLY_DELEGATED = "fully delegated"
ON_THE_CPU = "on the CPU"
WRONG = "wrong"
FAILS = "fails at run time"
NO_CAUSE = "fails to export, with no cause"
FAULTS = (WRONG, FAILS, NO_CAUSE)


class _Placement(NamedTuple):
    options: dict
    # An integer that must stay exact, and that a float would round.
    large_integer: int


PLACEMENTS = {
    "vulkan": _Placement({"exact_gelu": True}, large_integer=2**24 + 1),
    "cpu": _Placement({"operator_allowlist": []}, large_integer=2**53 + 1),
}
_SPECIALIST_NAMESPACES = ("linalg.", "fft.", "sparse.", "special.")
# These linear algebra and FFT operators are outside those namespaces.
_SPECIALIST_OPERATORS = [
    "cholesky",
    "cholesky_inverse",
    "cholesky_solve",
    "geqrf",
    "logdet",
    "lu",
    "lu_solve",
    "lu_unpack",
    "matrix_exp",
    "ormqr",
    "pca_lowrank",
    "pinverse",
    "qr",
    "svd",
    "svd_lowrank",
    "triangular_solve",
    "stft",
    "istft",
]


@dataclass
class Sample:
    name: str
    model: torch.nn.Module
    inputs: list


def is_everyday(info):
    """Says whether an operator is outside linear algebra, FFT, and the sparse and special operators."""
    is_specialist = info.name.startswith(_SPECIALIST_NAMESPACES) or info.name in _SPECIALIST_OPERATORS
    return not (is_specialist or "sparse" in info.name)


def outcomes(run, placement, per_operator, operators=op_db, dtypes=DTYPES):
    """Yields (name, outcome, detail) for each sample that is deterministic in eager and can be traced."""
    options, large_integer = PLACEMENTS[placement]
    for sample in _samples(per_operator, operators, dtypes):
        for variant in filter(None, (sample, _with_large_integers(sample, large_integer))):
            if traced := _traced(variant):
                program, expected = traced
                yield variant.name, *_outcome(run, variant, program, expected, options)


def _samples(count, operators, dtypes):
    """Yields up to `count` samples for each operator and dtype, evenly spread over those that it has."""
    for info in operators:
        if info.has_nondeterministic_output or "empty" in info.name or info.name == "chalf":
            continue
        for dtype in dtypes:
            if not info.supports_dtype(dtype, "cpu"):
                continue
            available = list(info.sample_inputs("cpu", dtype))
            if not available:
                continue
            # Take the middle of each of `count` equal parts.
            indices = {(2 * part + 1) * len(available) // (2 * count) for part in range(count)}
            for index in sorted(indices):
                name = f"{info.full_name} {str(dtype).removeprefix('torch.')} #{index}"
                yield _sample(name, info.op, available[index])


def _sample(name, op, sample_input):
    """Returns a model that calls `op`. The sample's tensors become inputs, and the rest constants."""
    leaves, structure = tree_flatten((sample_input.input, sample_input.args, sample_input.kwargs))

    def call(*inputs):
        remaining = iter(inputs)
        first, args, kwargs = tree_unflatten(
            [next(remaining) if torch.is_tensor(x) else x for x in leaves], structure
        )
        return op(first, *args, **kwargs)

    return Sample(name, Function(call), [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)])


def _with_large_integers(sample, large):
    """Returns the sample with its first input moved away from zero by `large`.

    Returns None unless that input is int64, and the results are integers whose shapes ignore its values.
    """
    if not sample.inputs or sample.inputs[0].dtype != torch.int64:
        return None
    try:
        results = tree_leaves(sample.model(*(x.to("meta") for x in sample.inputs)))
    except Exception:
        return None
    if any(torch.is_tensor(result) and result.is_floating_point() for result in results):
        return None
    first, *others = sample.inputs
    return replace(sample, name=f"{sample.name}, large", inputs=[first + first.sign() * large, *others])


def _traced(sample):
    """Returns the exported program and eager's results, or None if the sample cannot be used."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            expected = tree_leaves(sample.model(*_copies(sample.inputs)))
            program = torch.export.export(sample.model, _copies(sample.inputs))
    except Exception:
        return None
    tensors = [*sample.inputs, *expected]
    # The pipe to the runtime carries only dense tensors of the dtypes that pickle knows.
    is_plain = all(
        torch.is_tensor(x) and x.layout == torch.strided and x.dtype != torch.complex32 for x in tensors
    )
    if not sample.inputs or not is_plain or _is_random(program):
        return None
    return program, expected


def _copies(inputs):
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)


def _is_random(program):
    for node in program.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            # Dropout and attention have that tag even with a rate of 0, or outside training.
            named = arguments(node)
            if named.get("dropout_p", 1) and named.get("train", True) and named.get("training", True):
                return True
    return False


def _outcome(run, sample, program, expected, options):
    try:
        lowered = ptekit.lower(program, options=options)
    except ptekit.PtekitError as error:
        if str(error).startswith("cannot lower the model"):
            return NO_CAUSE, str(error)
        return "refused, with the cause", str(error)
    try:
        # Inputs that the program writes to come first among its outputs.
        actual = run(lowered.buffer, [_copies(sample.inputs)])[0][-len(expected) :]
    except (RuntimeError, ptekit.PtekitError) as error:
        return FAILS, str(error)
    report = lowered.report
    on_cpu = "; ".join(sorted({item.operator for item in report.cpu_operators}))
    try:
        for got, wanted in zip(actual, expected, strict=True):
            _assert_close(got, wanted)
    except AssertionError as error:
        if report.approximations:
            return "differs, as the report says", report.approximations[0].description
        return WRONG, f"{error} ({on_cpu})"
    if on_cpu:
        return ("partly delegated" if report.partitions else ON_THE_CPU), on_cpu
    return (FULLY_DELEGATED if report.partitions else "needs no operator"), ""


def _assert_close(actual, expected):
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # A difference of large numbers keeps their rounding errors.
    largest = max(1, expected.abs().nan_to_num(0, 0, 0).max().item())
    return torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest, equal_nan=True)
