"""PyTorch's own samples for each of its operators, `op_db`, as programs."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ptekit
from ptekit.exir_ext.graph import arguments
from ptekit.tests.support.models import Function

DTYPES = (torch.float32, torch.int64, torch.bool)
WRONG, FAILS, OBSCURE = FAULTS = ("wrong", "fails at run time", "fails to export, with no cause")
# The options of each placement, and a whole number that it must keep but that a float would round.
PLACEMENTS = {"vulkan": ({"exact_gelu": True}, 2**24 + 1), "cpu": ({"operator_allowlist": []}, 2**53 + 1)}
# Those families' operators that are outside their namespaces.
_ALIASES = [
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
    """No linear algebra, FFT, sparse or special operator. Random ones are left out of every run."""
    is_special = info.name.startswith(("linalg.", "fft.", "sparse.", "special.")) or info.name in _ALIASES
    return not (is_special or "sparse" in info.name)


def outcomes(run, placement, per_operator, operators=op_db, dtypes=DTYPES):
    """(name, outcome, detail) for the samples that eager runs, the same way each time, and that export."""
    options, large = PLACEMENTS[placement]
    for sample in _samples(per_operator, operators, dtypes):
        for variant in filter(None, (sample, _enlarged(sample, large))):
            if found := _traced(variant):
                yield variant.name, *_outcome(run, variant, *found, options)


def _samples(count, operators, dtypes):
    """So many for each operator and dtype, evenly spread."""
    for info in operators:
        is_repeatable = not (info.has_nondeterministic_output or "empty" in info.name or info.name == "chalf")
        for dtype in (dtype for dtype in dtypes if is_repeatable and info.supports_dtype(dtype, "cpu")):
            given = list(info.sample_inputs("cpu", dtype))
            spread = dict.fromkeys((2 * step + 1) * len(given) // (2 * count) for step in range(count))
            for index in spread if given else ():
                yield _sample(
                    f"{info.full_name} {str(dtype).removeprefix('torch.')} #{index}", info.op, given[index]
                )


def _sample(name, op, given):
    leaves, structure = tree_flatten((given.input, given.args, given.kwargs))

    def call(*inputs):
        remaining = iter(inputs)
        first, args, kwargs = tree_unflatten(
            [next(remaining) if torch.is_tensor(x) else x for x in leaves], structure
        )
        return op(first, *args, **kwargs)

    return Sample(name, Function(call), [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)])


def _enlarged(sample, large):
    """With its first input far from zero, if the result is whole too, and its size is fixed."""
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
    """The program, and eager's results."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            expected = tree_leaves(sample.model(*_copies(sample.inputs)))
            program = torch.export.export(sample.model, _copies(sample.inputs))
    except Exception:
        return None
    tensors = [*sample.inputs, *expected]
    # A pipe to the runtime carries dense tensors of the dtypes that pickle knows.
    is_plain = all(
        torch.is_tensor(x) and x.layout == torch.strided and x.dtype != torch.complex32 for x in tensors
    )
    return (program, expected) if sample.inputs and is_plain and not _is_random(program) else None


def _copies(inputs):
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)


def _is_random(program):
    """Dropout and attention are tagged as random even with a rate of 0."""
    calls = [
        node
        for node in program.graph.nodes
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    ]
    settings = [arguments(node) for node in calls]
    return any(
        each.get("dropout_p", 1) and each.get("train", True) and each.get("training", True)
        for each in settings
    )


def _outcome(run, sample, program, expected, options):
    try:
        lowered = ptekit.lower(program, options=options)
    except ptekit.PtekitError as error:
        return OBSCURE if str(error).startswith("cannot lower the model") else "refused, with the cause", str(
            error
        )
    try:
        # Inputs that the program writes to come first among its outputs.
        actual = run(lowered.buffer, [_copies(sample.inputs)])[0][-len(expected) :]
    except (RuntimeError, ptekit.PtekitError) as error:
        return FAILS, str(error)
    report = lowered.report
    left = "; ".join(sorted({item.operator for item in report.cpu_operators}))
    try:
        for got, wanted in zip(actual, expected, strict=True):
            _assert_close(got, wanted)
    except AssertionError as error:
        if _is_excused(report, [*sample.inputs, *expected]):
            return "differs, as the report says", report.approximations[0].description
        return WRONG, f"{error} ({left})"
    if left:
        return "partly on the GPU" if report.partitions else "on the CPU", left
    return "wholly on the GPU" if report.partitions else "needs no operator", ""


def _assert_close(actual, expected):
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # A difference of large numbers keeps their rounding errors.
    largest = max(1, expected.abs().nan_to_num(0, 0, 0).max().item())
    return torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest, equal_nan=True)


def _is_excused(report, tensors):
    """Narrowing excuses only a value that does not fit."""
    overflows = any(x.dtype == torch.int64 and not x.equal(x.int().long()) for x in tensors)
    return any(overflows or "narrowed" not in each.description for each in report.approximations)
