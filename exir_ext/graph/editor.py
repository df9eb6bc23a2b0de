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
from ptekit.exir_ext.torch_internals import computing_shapes, fake_mode_of, is_erased, set_inputs_and_outputs

# A node with this meta key is one that the user keeps on the CPU. No rewrite may fuse it away.
PINNED = "ptekit_pinned"


class Editor:
    """Tracks weights and metadata while the graph changes. `commit` makes the program whole again."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.graph = program.graph
        self.constants = programs.constants(program)
        self.input_specs = programs.input_specs(program)
        self.fake_mode = fake_mode_of(node.meta.get("val") for node in self.graph.nodes)
        self._added: dict[str, torch.Tensor] = {}
        self._by_tensor: dict[int, Node] = {}
        self._taken_names = {node.name for node in self.graph.nodes} | {
            *program.constants,
            *program.state_dict,
        }
        # New constants go before the user's inputs, as ExportedProgram requires.
        inputs = (node for node, spec in self.input_specs.items() if spec.kind == InputKind.USER_INPUT)
        self._first_input = next(inputs, None)

    def within(self, body: Graph) -> Self:
        """Returns an editor for a body of the program's control flow. It can add calls, but no constants."""
        editor = copy.copy(self)
        editor.graph = body
        return editor

    def is_call(self, node: Any, *ops: Any) -> bool:
        return isinstance(node, Node) and aten_op(node) in ops and PINNED not in node.meta

    def calls(self, *ops: Any) -> Iterator[Node]:
        """The calls of these operators, in order. The graph may change meanwhile."""
        return (node for node in list(self.graph.nodes) if not is_erased(node) and self.is_call(node, *ops))

    def viewed_constant(self, node: Node) -> torch.Tensor | None:
        """The value of a constant, or of views of one."""
        op, reads = aten_op(node), node.all_input_nodes
        is_view = getattr(op, "is_view", False) and len(reads) == 1 and torch.is_tensor(node.meta["val"])
        if not is_view or (source := self.viewed_constant(reads[0])) is None:
            return self.constants.get(node)
        # A reshape or a cast may copy.
        view = op(source.detach(), *node.args[1:], **node.kwargs)
        return view if view.untyped_storage().data_ptr() == source.untyped_storage().data_ptr() else None

    def in_dialect(self, op: Any) -> Any:
        return to_edge(op) if self.program.dialect == "EDGE" else op

    def call(self, origin: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Inserts a call before `origin`, with its source line and debug handle."""
        target = self.in_dialect(op)
        with self.graph.inserting_before(origin):
            node = self.graph.call_function(target, args, kwargs)
        inherit(node, origin)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda argument: argument.meta["val"])
        with computing_shapes(self.fake_mode):
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def add_constant(self, value: torch.Tensor, stem: str) -> Node:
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
        self.constants[node] = self._added[node.name] = value
        return node

    def constant_for(self, value: torch.Tensor, stem: str) -> Node:
        """Like `add_constant`, but once for each tensor."""
        if self._by_tensor.get(id(value)) not in self.constants:
            self._by_tensor[id(value)] = self.add_constant(value, stem)
        return self._by_tensor[id(value)]

    def replace(self, old: Node, new: Any) -> None:
        """Gives `old`'s readers a node or a number in its place, and erases it."""
        for user in list(old.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda read: new if read is old else read
            )
        self.erase(old)

    def erase(self, node: Node) -> None:
        """Erases a node, and the calls that only it read."""
        pending = [node]
        while pending:
            node = pending.pop()
            inputs = node.all_input_nodes
            self.graph.erase_node(node)
            self.constants.pop(node, None)
            pending += [read for read in inputs if not read.users and is_removable(read)]

    def commit(self) -> None:
        program = self.program
        inputs = [self.input_specs[node] for node in self.graph.nodes if node.op == "placeholder"]
        results = zip(program.graph_signature.output_specs, programs.outputs(self.graph), strict=True)
        outputs = [replace(spec, arg=_output_argument(spec.arg, result)) for spec, result in results]
        targets = {spec.target for spec in inputs}
        state_dict, constants = (
            {key: value for key, value in stored.items() if key in targets}
            for stored in (program.state_dict, {**program.constants, **self._added})
        )
        set_inputs_and_outputs(program, ExportGraphSignature(inputs, outputs), state_dict, constants)
        program.graph_module.recompile()


def is_removable(node: Node) -> bool:
    """Whether a node does nothing but compute its result."""
    return node.op in ("call_function", "get_attr") and not node.is_impure(impure_random=False)


def _output_argument(argument: Any, result: Any) -> Any:
    if not isinstance(result, Node):
        return argument if isinstance(argument, ConstantArgument) else ConstantArgument("", result)
    renamed = copy.copy(argument)
    renamed.name = result.name
    return renamed
