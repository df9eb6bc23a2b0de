"""What react-native-executorch reads besides a task's methods: their schema, and a chat's settings."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import domain_of
from ptekit.exir_ext.graph.domain import Point, value_at
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.records.task import TOKENIZER_CONFIG

# The library refuses a program in which any method takes or gives another dtype.
_DTYPES = (torch.uint8, torch.int32, torch.int64, torch.float32, torch.bool)


def schema_method(methods: Mapping[str, ExportedProgram]) -> dict[str, str]:
    """Returns the constant method that describes the others.

    The library takes an axis to be static unless this schema gives its range. It compares the schema with the
    program, and then with its own signature for the task, whose constraints must match one to one.
    """
    schema = {name: _method_spec(name, program) for name, program in methods.items()}
    return {"get_model_schema": json.dumps(schema, separators=(",", ":"))}


def chat_files(tokenizer: Any) -> dict[str, bytes]:
    """Returns the file from which the library takes a chat template, under the suffix of its name."""
    special = tokenizer.special_tokens_map
    # Unlike transformers, the library gives a template no `bos_token` or the like.
    definitions = "".join(
        f"{{% set {role} = {json.dumps(token, ensure_ascii=False)} %}}\n" for role, token in special.items()
    )
    config = {**special, "chat_template": definitions + tokenizer.get_chat_template()}
    return {TOKENIZER_CONFIG: json.dumps(config, ensure_ascii=False, indent=2).encode()}


def _method_spec(name: str, program: ExportedProgram) -> dict[str, Any]:
    inputs = [node.meta["val"] for node in programs.user_inputs(program)]
    sides = {"input": inputs, "output": _outputs(program)}
    for side, tensors in sides.items():
        for position, tensor in enumerate(tensors):
            if tensor.dtype not in _DTYPES:
                raise UsageError(
                    f"react-native-executorch has no {dtype_name(tensor.dtype)} tensors, "
                    f"and {side} {position} of {name} is one"
                )
    spans = domain_of(program).spans
    least = {symbol: low for symbol, (low, _) in spans.items()}
    most = {symbol: high for symbol, (_, high) in spans.items()}
    return {
        "inputs": [_tensor_spec(tensor, least, most) for tensor in sides["input"]],
        "outputs": [_tensor_spec(tensor, least, most) for tensor in sides["output"]],
        "runtimeConstraints": _equalities(sides),
    }


def _outputs(program: ExportedProgram) -> list[torch.Tensor]:
    pairs = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
    return [node.meta["val"] for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _tensor_spec(tensor: torch.Tensor, least: Point, most: Point) -> dict[str, Any]:
    bounds = zip(value_at(list(tensor.shape), least), value_at(list(tensor.shape), most), strict=True)
    shape = [_axis_spec(low, high) for low, high in bounds]
    return {"kind": "Tensor", "dtype": dtype_name(tensor.dtype), "shape": shape}


def _axis_spec(low: int, high: int) -> dict[str, Any]:
    if low == high:
        return {"kind": "constant", "value": high}
    return {"kind": "range", "range": {"min": max(low, 1), "max": high, "step": 1}}


def _equalities(sides: Mapping[str, Sequence[torch.Tensor]]) -> list[dict[str, Any]]:
    """Returns a constraint for each set of axes that have the same dynamic size."""
    axes_by_size: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for side, tensors in sides.items():
        for position, tensor in enumerate(tensors):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    reference = {"paramSide": side, "tensorIdx": position, "dimIdx": axis}
                    axes_by_size[size.node.expr].append(reference)
    return [{"kind": "equality", "dims": axes} for axes in axes_by_size.values() if len(axes) > 1]
