"""The unit of compilation: a partition's graph, without the values of its weights."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ptekit.backends.cuda.operators.convolution import CONVOLUTIONS, is_depthwise
from ptekit.backends.cuda.operators.sizes import Size, dynamic_sizes, example_size, size_range
from ptekit.exir_ext.encodings.layers import weight_name
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, display_name
from ptekit.exir_ext.graph.state import STATE_NAME, updates
from ptekit.exir_ext.torch_internals import schema_of

GPU = torch.device("cuda", 0)


@dataclass(frozen=True)
class Computation:
    """The nodes of a partition, or of a single call that is compiled as a trial."""

    calls: Sequence[Node]
    inputs: Sequence[Node]
    results: Sequence[Node]
    # Maps each weight to the name by which the library asks the runtime for it.
    weights: Mapping[Node, str] = field(default_factory=dict)
    # Maps each mutated weight to its next value.
    updates: Mapping[Node, Node] = field(default_factory=dict)
    # The code is compiled for these values of some dynamic sizes.
    fixed_sizes: Mapping[sympy.Symbol, int] = field(default_factory=dict)
    # Tiles are chosen for these values of some others, in place of their values in the example inputs.
    typical_sizes: Mapping[sympy.Symbol, int] = field(default_factory=dict)

    @classmethod
    def of(cls, program: ExportedProgram) -> "Computation":
        specs = programs.input_specs(program)
        names = {
            node: weight_name(node, specs)
            for node, spec in specs.items()
            if spec.kind in programs.WEIGHT_KINDS
        }
        outputs = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
        return cls(
            calls=[node for node in program.graph.nodes if node.op == "call_function"],
            inputs=[node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT],
            results=[node for spec, node in outputs if spec.kind == OutputKind.USER_OUTPUT],
            weights=_unique_safe_names(names),
            updates=updates(program),
        )

    def shape_of(self, node: Node) -> list[Size]:
        """Returns a node's shape, with a number for each size that `fixed_sizes` determines."""

        def fixed(size: Size) -> Size:
            if isinstance(size, int):
                return size
            formula = size.node.expr.subs(self.fixed_sizes) if self.fixed_sizes else size.node.expr
            return int(formula) if formula.is_number else size

        return [fixed(size) for size in shape_of(node)]

    def fingerprint(self) -> str:
        """Returns a digest of all that affects the compiled code, so not of nodes' or symbols' names."""
        nodes = [*self.weights, *self.inputs, *self.calls]
        labels = {node: f"%{number}" for number, node in enumerate(nodes)}
        renamed: dict[sympy.Symbol, sympy.Symbol] = {}
        for formula in dynamic_sizes(shape_of(node) for node in self.inputs):
            for symbol in sorted(formula.free_symbols, key=str):
                renamed.setdefault(symbol, sympy.Symbol(f"n{len(renamed)}"))

        def canonical(size: Size) -> object:
            if isinstance(size, int):
                return size
            return size.node.expr.xreplace(renamed), example_size(size), size_range(size)

        contents = [
            [(name, self.memory_format(node)) for node, name in self.weights.items()],
            [(dtype_of(node), [*map(canonical, shape_of(node))]) for node in (*self.weights, *self.inputs)],
            [(display_name(aten_op(call)), map_arg(gpu_arguments(call), labels.get)) for call in self.calls],
            map_arg([list(self.results), list(self.updates.items())], labels.get),
            {renamed[symbol]: value for symbol, value in self.fixed_sizes.items()},
            {renamed[symbol]: value for symbol, value in self.typical_sizes.items()},
        ]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def memory_format(self, weight: Node) -> torch.memory_format:
        """Returns a weight's stored layout: channels last, if only the convolution template reads it."""
        is_state = STATE_NAME in weight.meta or weight in self.updates
        if weight.meta["val"].dim() != 4 or is_state:
            return torch.contiguous_format
        if all(_is_read_by_template(weight, user) for user in weight.users):
            return torch.channels_last
        return torch.contiguous_format


def dtype_of(node: Node) -> torch.dtype | None:
    """Returns a tensor's dtype, or None for a size."""
    return getattr(node.meta["val"], "dtype", None)


def shape_of(node: Node) -> Sequence[Size]:
    """Returns a tensor's shape. An input that is a size is passed as a tensor of that length."""
    value = node.meta["val"]
    return value.shape if isinstance(value, torch.Tensor) else [value]


def gpu_arguments(node: Node) -> Any:
    """Returns a call's args and kwargs as its ATen operator takes them, with the GPU as every device."""
    op = aten_op(node)
    if not isinstance(op, OpOverload):
        return node.args, node.kwargs
    if op in CONVOLUTIONS:
        return (), arguments(node)
    kwargs = {name: value for name, value in node.kwargs.items() if name != "dim_order"}
    if op is aten.clone.default:
        kwargs = {}
    keywords = {argument.name for argument in schema_of(op).arguments if argument.kwarg_only}
    if "device" in keywords:
        kwargs["device"] = GPU
    if "pin_memory" in keywords:
        kwargs["pin_memory"] = False
    return map_aggregate((node.args, kwargs), lambda value: GPU if isinstance(value, torch.device) else value)


def _unique_safe_names(names: Mapping[Node, str]) -> dict[Node, str]:
    """Makes weights' names unique, and safe to put into C++ source unescaped."""
    counts = Counter(names.values())
    safe_names = {}
    for number, (node, name) in enumerate(names.items()):
        if not re.fullmatch(r"[\w.]+", name, re.ASCII):
            safe_names[node] = f"weight-{number}"
        elif counts[name] > 1:
            # The values, scales and zero points of a quantized weight share its name.
            safe_names[node] = f"{name}-{number}"
        else:
            safe_names[node] = name
    return safe_names


def _is_read_by_template(weight: Node, user: Node) -> bool:
    """Says whether `user` is a convolution that passes `weight` unchanged to Inductor's template."""
    if aten_op(user) not in CONVOLUTIONS:
        return False
    args = arguments(user)
    return (
        args.get("weight") is weight
        and not args.get("transposed")
        and max(args["dilation"]) == 1
        and not is_depthwise(weight.meta["val"], args["groups"])
    )
