"""Pairs each method of a file with the reference model that it is compared with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import torch
from executorch.exir import schema
from torch.export import ExportedProgram

from ptekit.exir_ext.decoder_style import DECODE, PREFILL
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.eager.running import Inputs, as_module
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.export.tracing.modules import check_eval_mode
from ptekit.frontend.inspection import Inspection
from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.manifest import storage
from ptekit.frontend.tasks.base.prepared import Reference
from ptekit.frontend.verification.calls import check_example
from ptekit.frontend.verification.reference_model import ReferenceModel


@dataclass(frozen=True)
class MethodUnderTest:
    """One method of a file, with its reference model and example inputs."""

    # The paths of the `.pte` file, and of its `.ptd` file if it has one.
    path: Path
    data: Path | None
    file: PteFile
    method: Method
    # What the method was exported from. It is None for a module's method other than `forward`.
    source: torch.nn.Module | ExportedProgram | None
    model: ReferenceModel
    example: Inputs
    # The reference that a task provides for the method, if the file has a task.
    task_reference: Reference | None = None
    # Whether the method is a decoder's `forward` that shares its calls with `prefill` and `decode`.
    has_decode_method: bool = False

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def plan(self) -> schema.ExecutionPlan:
        return next(plan for plan in self.file.program.execution_plan if plan.name == self.name)

    def with_methods(self, calls: Sequence[Sequence[Any]]) -> list[tuple[str, Sequence[Any]]]:
        """Pairs each call's inputs with the method to call. A decoder's three methods take turns."""
        if not self.has_decode_method:
            return [(self.name, inputs) for inputs in calls]
        for_prompts = cycle((self.name, PREFILL))
        for_tokens = cycle((DECODE, DECODE, self.name))
        return [(next(for_tokens if inputs[0].shape[1] == 1 else for_prompts), inputs) for inputs in calls]

    def with_task_reference(self, reference: Reference) -> Self:
        """Returns a copy whose reference is the model as its own library runs it, in place of the trace."""
        model = ReferenceModel(reference.module, reference.module)
        return replace(self, task_reference=reference, model=model)


def pair_methods(
    inspection: Inspection,
    model: Any,
    example_inputs: Any,
    requested: str | None,
    data: str | os.PathLike[str] | None,
) -> tuple[list[MethodUnderTest], list[str]]:
    """Returns the methods to check, and a note for each method that is left out, with the reason.

    `requested` is the name of the one method to check, if the user gave one.
    """
    # The manifest's method is checked against the files, and not against a model.
    methods = {
        method.name: method for method in inspection.methods if method.inputs or method.name != storage.METHOD
    }
    path = Path(inspection.file)
    data_path = data_file(inspection, data)
    file = PteFile.open(path)
    sources = _sources_by_method(inspection, model, requested)
    for name in sources:
        if name not in methods:
            raise unknown_name("method", name, methods)

    paired = []
    left_out = dict.fromkeys(methods, "another was asked for" if requested else "no model was given for it")
    for name, source in sources.items():
        module, example = as_module(source, example_inputs)
        check_eval_mode(module)
        # If one module was given for a file with several methods, each is the module's method of that name.
        is_module_method = (
            source is model
            and requested is None
            and name != "forward"
            and len(methods) > 1
            and hasattr(model, name)
        )
        try:
            check_example(example, methods[name])
        except UsageError:
            if not is_module_method or len(sources) == 1:
                raise
            left_out[name] = "it does not take the example inputs"
            continue
        tested = MethodUnderTest(
            path=path,
            data=data_path,
            file=file,
            method=methods[name],
            source=None if is_module_method else source,
            model=ReferenceModel(module, getattr(module, name) if is_module_method else module),
            example=example,
        )
        paired.append(tested)
        del left_out[name]
    if not paired:
        raise UsageError(
            f"no method of {path} takes these inputs: give a dict of ExportedPrograms by method name"
        )
    return paired, [f"method {name}, since {reason}" for name, reason in left_out.items()]


def _sources_by_method(inspection: Inspection, model: Any, requested: str | None) -> dict[str, Any]:
    """Returns the module or ExportedProgram that each method is to be compared with."""
    if isinstance(model, Mapping):
        return dict(model) if requested is None else {requested: model.get(requested)}
    if requested:
        return {requested: model}
    # The other methods only return constants.
    computing = [method.name for method in inspection.methods if method.inputs or method.steps]
    if len(computing) == 1:
        return {computing[0]: model}
    if requested is None and isinstance(model, torch.nn.Module):
        module_methods = [name for name in computing if callable(getattr(model, name, None))]
        if module_methods:
            return dict.fromkeys(module_methods, model)
    return {"forward": model}
