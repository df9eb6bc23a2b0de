"""Tells whether one export wrote a samples file and a program, and how close their outputs should be."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution import tolerances
from ptekit.frontend.inspection import Inspection
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.samples import SamplesOrigin


def is_from_another_export(origin: SamplesOrigin, file: PteFile) -> bool:
    """Says whether samples are known to be from another export. Those that record no origin are not."""
    if origin.program:
        return origin.program != file.sha256()
    if origin.quantization:
        quantized = Records(file).quantization
        return quantized is None or quantized.digest != origin.quantization
    return False


def another_export_text(samples: Path, program: str | Path) -> str:
    return f"{samples} is from another export than {program}"


def usual_tolerance(
    inspection: Inspection,
    file: PteFile,
    method_name: str,
    samples: Iterable[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]],
    origin: SamplesOrigin,
) -> float:
    """Returns the error that a correct program may have, relative to its largest output.

    `samples` holds the inputs and the outputs of each call of the method.
    """
    precisions = []
    for inputs, outputs in samples:
        precisions += [dtype_name(tensor.dtype) for tensor in (*inputs, *outputs)]
    for weight in inspection.weights:
        precisions += [dtype for dtype in weight.dtypes if dtype.endswith("float16")]
    records = Records(file)
    if task := records.task:
        precisions.append(str(task.settings.get("dtype")))
    if quantization := records.quantization:
        # A quantized activation can fall on either side of a step.
        precisions.append(str(quantization.recipe.get("activations")))
        # The weights' encoding matters only if the samples come from other weights than the file's.
        if quantization.digest != origin.quantization:
            precisions.append(str(quantization.recipe.get("scheme")))

    limits = [tolerances.BY_PRECISION.get(name, 0) for name in precisions]
    limits.append(origin.limits.get(method_name, 0))
    for method in inspection.methods:
        for delegate in method.delegates:
            if delegate.facts:
                limits += delegate.facts.approximations.values()
    return max([tolerances.FLOAT32, *limits])
