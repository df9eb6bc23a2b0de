"""Holds a samples file against a program: whether one export wrote both, and how near their outputs are."""

from collections.abc import Iterable
from pathlib import Path

import torch

from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution import tolerances
from ptekit.frontend.inspection import Inspection
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.samples import Origin


def is_from_another_export(origin: Origin, file: PteFile) -> bool:
    """Samples that record nothing of their export are not known to be."""
    if origin.program:
        return origin.program != file.sha256()
    if origin.quantization:
        quantized = Records(file).quantization
        return quantized is None or quantized.digest != origin.quantization
    return False


def another_export_text(samples: Path, program: str | Path) -> str:
    return f"{samples} is from another export than {program}"


def usual_tolerance(found: Inspection, file: PteFile, dtypes: Iterable[torch.dtype], origin: Origin) -> float:
    """The error of a program that is right, over its largest output. `dtypes` are those of the samples."""
    names = [dtype_name(dtype) for dtype in dtypes]
    names += [dtype for weight in found.weights for dtype in weight.dtypes if dtype.endswith("float16")]
    if task := Records(file).task:
        names.append(str(task.settings.get("dtype")))
    if quantized := Records(file).quantization:
        # A rounded activation can fall on either side of a step.
        names.append(str(quantized.recipe.get("activations")))
        if quantized.digest != origin.quantization:
            names.append(str(quantized.recipe.get("scheme")))
    facts = (each.facts for method in found.methods for each in method.delegates if each.facts)
    declared = [error for each in facts for error in each.approximations.values()]
    return max(tolerances.FLOAT32, *declared, *(tolerances.BY_PRECISION.get(name, 0) for name in names))
