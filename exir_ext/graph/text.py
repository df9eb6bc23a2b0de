"""Prints a program for people to read, with each call's type and origin on the call's line."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten_op, display_name
from ptekit.exir_ext.graph.provenance import module_path, source_line


def program_text(program: ExportedProgram) -> str:
    return "\n\n".join("\n".join(map(_line, graph.nodes)) for graph in programs.graphs(program))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_text(dtype: torch.dtype, shape: Any) -> str:
    """Returns a tensor's type as text, as in `float32[1, 3]`."""
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def _line(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    declared = f"{node.name}: {_type(node.meta.get('val'))}"
    if node.op != "call_function":
        return f"{declared}  # {'given' if node.op == 'placeholder' else node.target}"
    arguments = [*map(str, node.args), *(f"{name}={value}" for name, value in node.kwargs.items())]
    call = f"{declared} = {display_name(aten_op(node))}({', '.join(arguments)})"
    origin = _origin(node)
    return f"{call}  # {origin}" if origin else call


def _origin(node: Node) -> str:
    """Returns a node's module and `file:line`, as far as they are known."""
    file, colon, line_and_code = source_line(node).partition(":")
    location = Path(file).name + colon + line_and_code.partition(":")[0]
    return " ".join(filter(None, (module_path(node), location)))


def _type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return type_text(value.dtype, value.shape) if isinstance(value, torch.Tensor) else str(value)
