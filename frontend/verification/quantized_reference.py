"""Quantizes the model again, as a file records, to have the file's weights in eager PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.program.trial_shapes import Shapes
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.eager.running import copied, state_restored
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.export.delegation import make_functional
from ptekit.frontend.export.quantizing import quantize
from ptekit.frontend.export.tracing.modules import trace_call
from ptekit.frontend.records.reader import Records
from ptekit.frontend.verification.findings import Loss
from ptekit.frontend.verification.oracle import Call, Oracle
from ptekit.frontend.verification.subjects import Subject


@dataclass(frozen=True)
class Twin:
    # With the quantized program for its model.
    subject: Subject
    # Whether its weights are the file's, bit for bit.
    is_the_files: bool
    # Whether the file rounds activations to ranges that the twin does not know.
    lacks_ranges: bool

    def repeat(self, calls: Sequence[Call]) -> tuple[list[Call], Loss]:
        """The same calls on the quantized weights, and the most that their results differ."""
        with state_restored(self.subject.oracle.module):
            own = [self.subject.oracle.call(call.inputs, call.origin) for call in calls]
        found = [
            Tolerance(0, 0).compare(*pair)
            for one, other in zip(own, calls, strict=True)
            for pair in zip(one.outputs, other.outputs, strict=True)
        ]
        cosine = min((each.cosine for each in found if each.cosine is not None), default=None)
        return own, Loss(max((each.error or 0 for each in found), default=0), cosine)


def quantized_twins(
    subjects: Sequence[Subject],
    shapes: Sequence[list[Shapes]],
    model: Any,
    calibration: Any,
    unchecked: list[str],
) -> dict[str, Twin]:
    """By method. Nothing, for a file that ptekit did not quantize."""
    if (record := Records(subjects[0].file).quantization) is None:
        return {}
    announce("quantizing the model again")
    traced = {each.method.name: _traced(each, own) for each, own in zip(subjects, shapes, strict=True)}
    methods = make_functional(dict(model) if isinstance(model, Mapping) else traced)
    backend, settings = load_backend(record.backend), dict(record.recipe)
    samples = (
        samples_by_method(calibration, methods) if record.is_calibrated and calibration is not None else {}
    )
    lacks_ranges = not samples and settings.pop("activations", None) == "int8"
    recipe, _ = Recipe.take_from(settings.pop("scheme", None), settings)
    judge = ConfiguredBackend(backend, backend.options(**vars(Options.parse(record.lists))))
    compression = recipe and quantize(methods, judge, recipe, samples)
    if not (is_the_files := bool(compression and compression.digest == record.digest)):
        cause = (
            "give the calibration that the file was made with"
            if record.is_calibrated and not samples
            else "the weights, the calibration or the processor are not those that the file was made with"
        )
        unchecked.append(f"the file against its own quantized weights, which are not at hand: {cause}")

    def twin(subject: Subject) -> Twin:
        module = (program := methods[subject.method.name]).module(check_guards=False)
        return Twin(
            replace(subject, source=program, oracle=Oracle(module, module)), is_the_files, lacks_ranges
        )

    return {subject.method.name: twin(subject) for subject in subjects}


def _traced(subject: Subject, shapes: list[Shapes]) -> ExportedProgram:
    """An axis is dynamic if it differs among the shapes that are to be tried."""
    if isinstance(subject.source, ExportedProgram):
        return subject.source
    example, dynamic = copied(subject.example), torch.export.ShapesCollection()
    for position, leaf in enumerate(tree_leaves(example)):
        tried = [shape for trial in shapes if (shape := trial[position])]
        if tried and torch.is_tensor(leaf):
            sizes = enumerate(map(set, zip(leaf.shape, *tried, strict=True)))
            dynamic[leaf] = {axis: torch.export.Dim.AUTO(max=max(own)) for axis, own in sizes if len(own) > 1}
    return trace_call(
        subject.oracle.module, subject.method.name if subject.source is None else "forward", example, dynamic
    )
