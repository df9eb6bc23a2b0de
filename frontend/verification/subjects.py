"""Pairs each method of a file with what it is to be compared with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from executorch.exir import schema

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.eager.running import Inputs, as_module
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.export.tracing.modules import check_evaluating
from ptekit.frontend.inspection import Inspection
from ptekit.frontend.records.contents import Method
from ptekit.frontend.tasks.base.prepared import Reference
from ptekit.frontend.verification.calls import check_example
from ptekit.frontend.verification.oracle import Oracle


@dataclass(frozen=True)
class Subject:
    path: Path
    data: Path | None
    file: PteFile
    method: Method
    # A module or an ExportedProgram. None for a module's method other than `forward`.
    source: Any
    oracle: Oracle
    example: Inputs
    # How to try a task's method.
    reference: Reference | None = None

    def following(self, reference: Reference) -> Self:
        """Takes the model's own library as the oracle, in place of the trace."""
        return replace(self, reference=reference, oracle=Oracle(reference.module, reference.module))

    @property
    def plan(self) -> schema.ExecutionPlan:
        return next(plan for plan in self.file.program.execution_plan if plan.name == self.method.name)


def find_subjects(
    found: Inspection, model: Any, example_inputs: Any, name: str | None, data: str | os.PathLike[str] | None
) -> tuple[list[Subject], list[str]]:
    """And the methods that are left out, each with the reason."""
    methods, path = {method.name: method for method in found.methods}, Path(found.file)
    files = path, data_file(found, data), PteFile.open(path)
    if isinstance(model, Mapping):
        sources = dict(model) if name is None else {name: model.get(name)}
    else:
        computing = [method.name for method in found.methods if method.inputs or method.steps]
        sources = {name or (computing[0] if len(computing) == 1 else "forward"): model}
        if name is None and isinstance(model, torch.nn.Module):
            own = [each for each in computing if callable(getattr(model, each, None))]
            sources = dict.fromkeys(own, model) if len(computing) > 1 and own else sources
    if lacking := [each for each in sources if each not in methods]:
        raise unknown_name("method", lacking[0], methods)

    subjects, reasons = (
        [],
        dict.fromkeys(methods, "another was asked for" if name else "no model was given for it"),
    )
    for each, source in sources.items():
        module, example = as_module(source, example_inputs)
        check_evaluating(module)
        # Several methods of one module are its own methods of those names.
        is_own_method = (
            source is model
            and name is None
            and each != "forward"
            and len(methods) > 1
            and hasattr(model, each)
        )
        try:
            check_example(example, methods[each])
        except UsageError:
            if not is_own_method or len(sources) == 1:
                raise
            reasons[each] = "it does not take the example inputs"
            continue
        oracle = Oracle(module, getattr(module, each) if is_own_method else module)
        subjects.append(Subject(*files, methods[each], None if is_own_method else source, oracle, example))
        del reasons[each]
    if not subjects:
        raise UsageError(
            f"no method of {path} takes these inputs: give a dict of ExportedPrograms by method name"
        )
    return subjects, [f"method {each}, since {reason}" for each, reason in reasons.items()]
