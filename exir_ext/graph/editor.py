"""Edits a functional program in place, without running or retracing it."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten_op, to_edge
from ptekit.exir_ext.graph.provenance import inherit
from ptekit.exir_ext.offload.lazy_tensor import stored_elements
from ptekit.exir_ext.torch_internals import computing_shapes, fake_mode_of, is_erased, set_inputs_and_outputs

# A node with this meta key is one that the user keeps on the CPU. No rewrite may fuse it away.
PINNED = "ptekit_pinned"


class Editor:
    """Tracks weights and metadata while a graph changes. `commit` updates the program to match the graph."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.graph = program.graph
        self.constants = programs.constants(program)
        self.input_specs = programs.input_specs(program)
        self.fake_mode = fake_mode_of(node.meta.get("val") for node in self.graph.nodes)
        self._added: dict[str, torch.Tensor] = {}
        self._by_tensor: dict[int, Node] = {}
        self._taken_names = {node.name for node in self.graph.nodes}
        self._taken_names.update(program.constants, program.state_dict)
        # New constants go before the user's inputs, as ExportedProgram requires.
        inputs = (node for node, spec in self.input_specs.items() if spec.kind == InputKind.USER_INPUT)
        self._first_input = next(inputs, None)

    def within(self, body: Graph) -> Self:
        """Returns an editor for a body of the program's control flow. It can add calls, but no constants."""
        editor = copy.copy(self)
        editor.graph = body
        return editor

    def is_call(self, node: Any, *ops: Any) -> bool:
        """Says whether a value is a call of one of these operators, and is not pinned to the CPU."""
        return isinstance(node, Node) and aten_op(node) in ops and PINNED not in node.meta

    def calls(self, *ops: Any) -> Iterator[Node]:
        """Yields, in order, the unpinned calls of these operators. The graph may be edited meanwhile."""
        return (node for node in list(self.graph.nodes) if not is_erased(node) and self.is_call(node, *ops))

    def viewed_constant(self, node: Node) -> torch.Tensor | None:
        """Returns the value of a constant or of a chain of views of one, and None for any other node."""
        op = aten_op(node)
        inputs = node.all_input_nodes
        is_view = getattr(op, "is_view", False) and len(inputs) == 1 and torch.is_tensor(node.meta["val"])
        base = self.viewed_constant(inputs[0]) if is_view else None
        if base is None:
            return self.constants.get(node)
        # A reshape or a cast may copy.
        view = op(base.detach(), *node.args[1:], **node.kwargs)
        return view if _storage_address(view) == _storage_address(base) else None

    def in_dialect(self, op: Any) -> Any:
        """Returns the operator that stands for an ATen operator in the program's dialect."""
        return to_edge(op) if self.program.dialect == "EDGE" else op

    def call(self, origin: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Inserts a call before `origin`. The call inherits the source line and debug handle of `origin`."""
        target = self.in_dialect(op)
        with self.graph.inserting_before(origin):
            node = self.graph.call_function(target, args, kwargs)
        inherit(node, origin)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda argument: argument.meta["val"])
        with computing_shapes(self.fake_mode):
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def add_constant(self, value: torch.Tensor, stem: str) -> Node:
        """Adds a placeholder for a constant tensor, with an unused name that is made from `stem`."""
        name = f"c_{stem}"
        while name in self._taken_names:
            name += "_new"
        self._taken_names.add(name)
        anchor = self._first_input or next(node for node in self.graph.nodes if node.op != "placeholder")
        with self.graph.inserting_before(anchor):
            node = self.graph.placeholder(name)
        node.target = node.name
        node.meta["val"] = self.fake_mode.from_tensor(value, static_shapes=True)
        self.input_specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name)
        self.constants[node] = value
        self._added[node.name] = value
        return node

    def constant_for(self, value: torch.Tensor, stem: str) -> Node:
        """Returns the placeholder for a tensor, which is added only the first time that it is asked for."""
        if self._by_tensor.get(id(value)) not in self.constants:
            self._by_tensor[id(value)] = self.add_constant(value, stem)
        return self._by_tensor[id(value)]

    def replace(self, old: Node, new: Any) -> None:
        """Replaces every use of `old` by a node or a number, and erases `old`."""
        for user in list(old.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda operand: new if operand is old else operand
            )
        self.erase(old)

    def erase(self, node: Node) -> None:
        """Erases a node, and the calls whose results nothing else uses."""
        pending = [node]
        while pending:
            node = pending.pop()
            inputs = node.all_input_nodes
            self.graph.erase_node(node)
            self.constants.pop(node, None)
            pending += [operand for operand in inputs if not operand.users and is_removable(operand)]

    def commit(self) -> None:
        """Updates the program's signature and weights to match its graph, and drops the unused weights."""
        program = self.program
        inputs = [self.input_specs[node] for node in self.graph.nodes if node.op == "placeholder"]
        results = zip(program.graph_signature.output_specs, programs.outputs(self.graph), strict=True)
        outputs = [replace(spec, arg=_output_argument(spec.arg, result)) for spec, result in results]
        targets = {spec.target for spec in inputs}
        state_dict = {key: value for key, value in program.state_dict.items() if key in targets}
        all_constants = {**program.constants, **self._added}
        constants = {key: value for key, value in all_constants.items() if key in targets}
        set_inputs_and_outputs(program, ExportGraphSignature(inputs, outputs), state_dict, constants)
        program.graph_module.recompile()


def is_removable(node: Node) -> bool:
    """Says whether a node has no side effect, and so can be erased once it has no users."""
    return node.op in ("call_function", "get_attr") and not node.is_impure(impure_random=False)


def _storage_address(tensor: torch.Tensor) -> int:
    return stored_elements(tensor).untyped_storage().data_ptr()


def _output_argument(argument: Any, result: Any) -> Any:
    """Returns an output's entry in the signature, updated for the node or number that the graph returns."""
    if not isinstance(result, Node):
        return argument if isinstance(argument, ConstantArgument) else ConstantArgument("", result)
    renamed = copy.copy(argument)
    renamed.name = result.name
    return renamed
