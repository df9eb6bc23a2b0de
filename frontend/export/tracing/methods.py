"""Turns a module, an ExportedProgram or a dict of ExportedPrograms into checked programs by method name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.aliases import check_inputs_are_distinct
from ptekit.exir_ext.safeguards.ranges import with_settled_domain
from ptekit.exir_ext.safeguards.signature import check_signature
from ptekit.frontend.eager.detectors import is_unmodified_detector, with_fixed_results
from ptekit.frontend.eager.running import split_arguments
from ptekit.frontend.export.tracing.modules import check_eval_mode, check_inputs, trace_call, trace_module
from ptekit.frontend.sources.models.checkpoints import STATE_DICT_ADVICE


def exported_methods(
    model: Any, example_inputs: Any, dynamic_shapes: Any, warnings: list[str]
) -> dict[str, ExportedProgram]:
    """Returns the program of each method, and adds to `warnings` how they will differ from the model."""
    if isinstance(model, torch.nn.Module):
        methods = {"forward": _trace(with_fixed_results(model), example_inputs, dynamic_shapes)}
    else:
        methods = dict(model) if isinstance(model, Mapping) else {"forward": model}
        _check_exported(methods)
        if example_inputs is not None or dynamic_shapes is not None:
            raise UsageError("an ExportedProgram has its inputs and shapes already: give neither again")
    for name, program in methods.items():
        check_inputs(program)
        check_inputs_are_distinct(program)
        differences = check_signature(program)
        warnings += [f"in {name}, {text}" if len(methods) > 1 else text for text in differences]
    return {name: with_settled_domain(program) for name, program in methods.items()}


def _trace(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if example_inputs is None or not is_unmodified_detector(module):
        return trace_module(module, example_inputs, dynamic_shapes)
    # The search for hidden state would run the detector three times, which takes longer than lowering it.
    check_eval_mode(module)
    announce("tracing the model")
    return trace_call(module, "forward", split_arguments(example_inputs), dynamic_shapes)


def _check_exported(methods: Mapping[Any, Any]) -> None:
    if not methods:
        raise UsageError("there is no method to lower: the dict is empty")
    if all(map(torch.is_tensor, methods.values())):
        raise UsageError(f"this is a state dict: {STATE_DICT_ADVICE}")
    for name, program in methods.items():
        if not isinstance(name, str) or not isinstance(program, ExportedProgram):
            raise UsageError(
                "the model must be a torch.nn.Module, an ExportedProgram, or a dict of ExportedPrograms by "
                f"method name, but {name!r} is a {type(program).__name__}"
            )
        if program.dialect == "EDGE":
            raise UsageError(f"{name!r} is an edge program: give the one that torch.export returned")
