"""What is compiled: a graph apart from the values of its weights, and its form for Inductor."""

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
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ptekit.backends.cuda.convolution import is_depthwise
from ptekit.backends.cuda.implementations import CONVOLUTIONS, Implementations, dense
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.shapes import GPU, StandIns, dynamic_sizes, example_size, size_range
from ptekit.backends.cuda.tiles import Tiling
from ptekit.exir_ext.encodings.layers import weight_name
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, display_name
from ptekit.exir_ext.graph.state import STATE_NAME, updates
from ptekit.exir_ext.torch_internals import schema_of


@dataclass(frozen=True)
class Computation:
    calls: Sequence[Node]
    inputs: Sequence[Node]
    results: Sequence[Node]
    # The names by which the library asks for them.
    weights: Mapping[Node, str] = field(default_factory=dict)
    # From a mutated weight to its next value.
    updates: Mapping[Node, Node] = field(default_factory=dict)

    @classmethod
    def of(cls, program: ExportedProgram) -> "Computation":
        specs = programs.input_specs(program)
        names = {
            node: weight_name(node, specs)
            for node, spec in specs.items()
            if spec.kind in programs.WEIGHT_KINDS
        }
        # The parts of a small weight have one name.
        counts = Counter(names.values())
        outputs = zip(program.graph_signature.output_specs, programs.outputs(program.graph), strict=True)
        return cls(
            calls=[node for node in program.graph.nodes if node.op == "call_function"],
            inputs=[node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT],
            results=[node for spec, node in outputs if spec.kind == OutputKind.USER_OUTPUT],
            # A name goes into C++ source unescaped.
            weights={
                node: (f"{name}-{number}" if counts[name] > 1 else name)
                if re.fullmatch(r"[\w.]+", name, re.ASCII)
                else f"weight-{number}"
                for number, (node, name) in enumerate(names.items())
            },
            updates=updates(program),
        )

    def fingerprint(self) -> str:
        """Equal for computations that compile alike, whatever their nodes and symbols are called."""
        nodes = [*self.weights, *self.inputs, *self.calls]
        numbers = {node: f"%{number}" for number, node in enumerate(nodes)}
        sizes = dynamic_sizes(_shape(node) for node in self.inputs)
        symbols = dict.fromkeys(
            symbol for formula in sizes for symbol in sorted(formula.free_symbols, key=str)
        )
        renamed = {symbol: sympy.Symbol(f"n{number}") for number, symbol in enumerate(symbols)}

        def size(value: Any) -> Any:
            if isinstance(value, int):
                return value
            return value.node.expr.xreplace(renamed), example_size(value), size_range(value)

        facts = [
            [(name, self.memory_format(node)) for node, name in self.weights.items()],
            [(_dtype(node), [*map(size, _shape(node))]) for node in (*self.weights, *self.inputs)],
            [(display_name(aten_op(call)), map_arg(_arguments(call), numbers.get)) for call in self.calls],
            map_arg([list(self.results), list(self.updates.items())], numbers.get),
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def memory_format(self, weight: Node) -> torch.memory_format:
        """A convolution's weight is stored as its kernel reads it, so that no call has to rearrange it."""

        def is_read_by_template(user: Node) -> bool:
            args = arguments(user) if aten_op(user) in CONVOLUTIONS else {}
            return (
                args.get("weight") is weight
                and not args.get("transposed")
                and max(args["dilation"]) == 1
                and not is_depthwise(weight.meta["val"], args["groups"])
            )

        is_fixed_kernel = weight.meta["val"].dim() == 4 and STATE_NAME not in weight.meta
        if is_fixed_kernel and weight not in self.updates and all(map(is_read_by_template, weight.users)):
            return torch.channels_last
        return torch.contiguous_format

    def on_gpu(self, options: CudaOptions, tiling: Tiling) -> tuple[GraphModule, list[Any], StandIns]:
        """A module of ATen calls, and its inputs, with fake CUDA tensors throughout."""
        stand_ins = StandIns(_shape(node) for node in self.inputs)
        root, graph = torch.nn.Module(), Graph()
        copies: dict[Node, Node] = {}
        for number, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"input_{number}")
            copies[node].meta["val"] = stand_ins.tensor(_shape(node), _dtype(node))
        inputs = [copy.meta["val"] for copy in copies.values()]
        for node in self.inputs:
            if _dtype(node) is None:
                copies[node] = graph.call_function(aten.sym_size.int, (copies[node], 0))
        for number, node in enumerate(self.weights):
            value = stand_ins.tensor(_shape(node), _dtype(node), memory_format=self.memory_format(node))
            root.register_buffer(f"weight_{number}", value)
            copies[node] = graph.get_attr(f"weight_{number}")
            copies[node].meta["val"] = value
        chosen = Implementations(options, tiling, self.weights, has_state=bool(self.updates))
        for node in self.calls:
            function, *given = chosen.of(node, *_arguments(node))
            copies[node] = graph.call_function(function, *map_arg(given, copies.__getitem__))
        # Copied before any state changes, since a result can be a view of the old value.
        results = {
            node: graph.call_function(dense, (copies[node],))
            for node in (*self.results, *self.updates.values())
        }
        for state, update in self.updates.items():
            graph.call_function(aten.copy_.default, (copies[state], results[update]))
        graph.output(tuple(results[node] for node in self.results))

        module = GraphModule(root, graph)
        names = {f"weight_{number}": name for number, name in enumerate(self.weights.values())}
        module.meta["dynamo_flat_name_to_original_fqn"] = names
        return module, inputs, stand_ins


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta["val"], "dtype", None)


def _shape(node: Node) -> Sequence[Any]:
    """A size that is read on its own is passed as a tensor of that length."""
    value = node.meta["val"]
    return value.shape if isinstance(value, torch.Tensor) else [value]


def _arguments(node: Node) -> Any:
    """A call's arguments as its ATen operator takes them, with every tensor made on the GPU."""
    op = aten_op(node)
    if not isinstance(op, OpOverload):
        return node.args, node.kwargs
    if op in CONVOLUTIONS:
        return (), arguments(node)
    keywords = {argument.name for argument in schema_of(op).arguments if argument.kwarg_only}
    kwargs = {name: value for name, value in node.kwargs.items() if name != "dim_order"}
    if op is aten.clone.default:
        kwargs = {}
    kwargs |= {"device": GPU} if "device" in keywords else {}
    kwargs |= {"pin_memory": False} if "pin_memory" in keywords else {}
    return map_aggregate((node.args, kwargs), lambda value: GPU if isinstance(value, torch.device) else value)
