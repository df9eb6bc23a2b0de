"""Prints a typed graph as readable text."""

from collections.abc import Sequence
from typing import Any

from ptekit.backends.vulkan.ir.graph import Call, Graph, Value
from ptekit.backends.vulkan.ir.values import ForeignTensor, State, SymInt, Tensor
from ptekit.backends.vulkan.ir.weights import Weight
from ptekit.exir_ext.graph.text import type_text


class GraphText:
    """A graph's text, one call to a line. The text is built only when the object is printed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __str__(self) -> str:
        names: dict[Any, str] = {}

        def name(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(name, value))}]"
            if isinstance(value, Tensor | SymInt):
                return names.setdefault(value, f"%{len(names)}")
            return value_text(value) if isinstance(value, Weight) else repr(value)

        def declared(values: Sequence[Any]) -> str:
            return ", ".join(f"{name(value)}: {value_text(value)}" for value in values)

        def line(call: Call) -> str:
            written = declared(call.writes())
            args = ", ".join(f"{parameter}={name(arg)}" for parameter, arg in call.args.items())
            return f"{written} = {call.name}({args})"

        lines = [f"given {declared(self._graph.inputs)}"]
        lines += map(line, self._graph.calls)
        lines.append(f"return {name(self._graph.outputs)}")
        return "\n".join(lines)


def value_text(value: Value) -> str:
    if isinstance(value, SymInt):
        return "size"
    text = type_text(value.dtype, value.bounds)
    if isinstance(value, Weight):
        return f"constant {text}"
    if isinstance(value, State):
        text = f"state {text}"
    if layout := layout_text(value):
        text += f" {layout}"
    if value.memory is not None:
        text += f" in allocation {value.memory}"
    return text


def layout_text(tensor: Tensor) -> str:
    if isinstance(tensor, ForeignTensor):
        return tensor.storage
    return tensor.layout.value if tensor.layout else ""
