"""Quantizes the model again by the recipe that a file records, to get a reference model with its weights."""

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
from ptekit.frontend.execution.comparison import EXACT
from ptekit.frontend.export.delegation import make_functional
from ptekit.frontend.export.quantizing import quantize
from ptekit.frontend.export.tracing.modules import trace_call
from ptekit.frontend.records.reader import Records
from ptekit.frontend.verification.calls import RANDOM
from ptekit.frontend.verification.emulation import rounds_activations
from ptekit.frontend.verification.findings import Loss
from ptekit.frontend.verification.methods import MethodUnderTest
from ptekit.frontend.verification.reference_model import ReferenceCall, ReferenceModel


@dataclass(frozen=True)
class QuantizedReference:
    """A reference model for one method, quantized in the way that the file was."""

    # The method, paired with the quantized program in place of the float model.
    tested: MethodUnderTest
    # Whether the quantized weights are the file's, bit for bit.
    matches_file: bool
    # Whether the file quantizes activations to ranges that this reference does not know.
    lacks_activation_ranges: bool

    def repeat(self, float_calls: Sequence[ReferenceCall]) -> tuple[list[ReferenceCall], Loss]:
        """Returns the same calls made on the quantized weights, and the worst loss in their results."""
        model = self.tested.model
        with state_restored(model.module):
            quantized_calls = [model.call(call.inputs, call.origin) for call in float_calls]
        # Random inputs may be far beyond the calibrated ranges, where the loss says nothing of typical ones.
        ignored_origin = RANDOM if rounds_activations(model.module) else None
        differences = []
        for quantized_call, float_call in zip(quantized_calls, float_calls, strict=True):
            if float_call.origin == ignored_origin:
                continue
            for actual, expected in zip(quantized_call.outputs, float_call.outputs, strict=True):
                differences.append(EXACT.compare(actual, expected))
        error = max((difference.error or 0 for difference in differences), default=0)
        cosines = [difference.cosine for difference in differences if difference.cosine is not None]
        return quantized_calls, Loss(error, min(cosines, default=None))


def quantized_references(
    methods: Sequence[MethodUnderTest],
    shapes: Sequence[list[Shapes]],
    model: Any,
    calibration: Any,
    unchecked: list[str],
) -> dict[str, QuantizedReference]:
    """Returns a quantized reference by each method's name, or none if ptekit did not quantize the file.

    `shapes` has the shapes that are to be tried for each method.
    """
    record = Records(methods[0].file).quantization
    if record is None:
        return {}
    announce("quantizing the model again")
    traced = {
        tested.name: _traced(tested, method_shapes)
        for tested, method_shapes in zip(methods, shapes, strict=True)
    }
    programs = make_functional(dict(model) if isinstance(model, Mapping) else traced, inlines_branches=True)

    samples = {}
    if record.is_calibrated and calibration is not None:
        samples = samples_by_method(calibration, programs)
    settings = dict(record.recipe)
    if not samples:
        # Without samples, only the weights can be quantized.
        settings.pop("activations", None)
    recipe = Recipe.from_json(settings)
    lists = vars(Options.parse(record.lists))
    backends = {name: load_backend(record.other_backends.get(name, record.backend)) for name in programs}
    stages = {
        name: ConfiguredBackend(backend, backend.options(**lists)) for name, backend in backends.items()
    }
    compression = quantize(programs, stages, recipe, samples) if recipe else None

    matches_file = bool(compression and compression.digest == record.digest)
    lacks_activation_ranges = record.recipe.get("activations") == "int8" and not matches_file
    if not matches_file:
        if record.is_calibrated and not samples:
            cause = "give the calibration that the file was made with"
        elif lacks_activation_ranges:
            cause = "the file was made with other weights or calibration, or by another processor or release"
        else:
            cause = "the weights, the calibration or the processor are not those that the file was made with"
        unchecked.append(f"the file against its own quantized weights, which are not at hand: {cause}")

    references = {}
    for tested in methods:
        program = programs[tested.name]
        module = program.module(check_guards=False)
        quantized = replace(tested, source=program, model=ReferenceModel(module, module))
        references[tested.name] = QuantizedReference(quantized, matches_file, lacks_activation_ranges)
    return references


def _traced(tested: MethodUnderTest, shapes: list[Shapes]) -> ExportedProgram:
    """Traces a method's model. An axis is dynamic if its size differs among the shapes to be tried."""
    if isinstance(tested.source, ExportedProgram):
        return tested.source
    example = copied(tested.example)
    dynamic_shapes = torch.export.ShapesCollection()
    for position, leaf in enumerate(tree_leaves(example)):
        leaf_shapes = [shape for trial in shapes if (shape := trial[position])]
        if leaf_shapes and torch.is_tensor(leaf):
            sizes_by_axis = zip(leaf.shape, *leaf_shapes, strict=True)
            dynamic_shapes[leaf] = {
                axis: torch.export.Dim.AUTO(max=max(sizes))
                for axis, sizes in enumerate(sizes_by_axis)
                if len(set(sizes)) > 1
            }
    function_name = tested.name if tested.source is None else "forward"
    return trace_call(tested.model.module, function_name, example, dynamic_shapes)
