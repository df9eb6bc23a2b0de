"""Runs a program's methods in PyTorch, with the rounding that a backend will add."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Interpreter, Node

from ptekit.exir_ext.decoder_operators import EAGER_FUNCTIONS
from ptekit.exir_ext.encodings.layers import layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.quantization.matching import Sample
from ptekit.frontend.tasks.base.task import MethodCall

# Takes a node and its value. What it returns takes the place of that value.
Watch = Callable[[Node, Any], Any]


class Simulation:
    """The methods of a program, whose constants are computed once for all the runs."""

    def __init__(
        self,
        methods: Mapping[str, ExportedProgram],
        precisions: Precisions,
        positions: int,
        watch: Watch = lambda _, value: value,
    ) -> None:
        self._methods = {name: _Method(each, precisions, positions, watch) for name, each in methods.items()}
        # The names of the methods that have run.
        self.called: set[str] = set()

    def sessions(self, keeps_state: bool) -> Iterator[MethodCall]:
        """Yields a way to call the methods for each sample in turn.

        Each starts from the initial state or, with `keeps_state`, from what the one before has left.
        """
        state: dict[str, torch.Tensor] = {}
        while True:
            state = {name: x.detach() for name, x in state.items() if keeps_state}
            yield partial(self._call, state, is_resumed=bool(state))

    def _call(
        self, state: dict[str, torch.Tensor], method: str, inputs: Sample, *, is_resumed: bool
    ) -> list[Any]:
        self.called.add(method)
        if is_resumed:
            with suppress(RuntimeError, IndexError):
                return self._methods[method](inputs, state)
            # The model takes no more calls, as when a cache is full, so it starts again.
            state.clear()
        return self._methods[method](inputs, state)


class _Method(Interpreter):
    def __init__(
        self, program: ExportedProgram, precisions: Precisions, positions: int, watch: Watch
    ) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._program = program
        self._watch = watch
        self._weights = {node: trackable(weight) for node, weight in programs.weights(program).items()}
        specs = programs.input_specs(program)
        self._state_names = {node: str(specs[node].target) for node in programs.mutated_weights(program)}
        self._inputs = programs.user_inputs(program)
        self._varying = programs.varying_nodes(program)
        self._round = precisions.rounding(program)
        rounds_input = precisions.rounds_input or (lambda *_: False)
        self._rounded_inputs = {
            layer.call: layer.input
            for layer in filter(None, map(layer_of, program.graph.nodes))
            if (packed := packed_in(layer.weight, self._weights)) and rounds_input(layer, packed)
        }
        self._positions = positions
        self._last_position = self._find_last_position() if positions > 1 else None
        for node in program.graph.nodes:
            if node not in self._varying and node.op != "output":
                self.env[node] = self.run_node(node)
        self._constants = self.env

    def __call__(self, inputs: Sample, state: dict[str, torch.Tensor]) -> list[Any]:
        known = dict(self._constants)
        known |= {node: state.get(name, self._weights[node]) for node, name in self._state_names.items()}
        known |= {
            node: self._stored(node, trackable(x)) for node, x in zip(self._inputs, inputs, strict=True)
        }
        results = self.run(initial_env=known, enable_io_processing=False)
        outputs = list(zip(self._program.graph_signature.output_specs, results, strict=True))
        state |= {str(spec.target): x for spec, x in outputs if spec.target in self._state_names.values()}
        return [x for spec, x in outputs if spec.kind == OutputKind.USER_OUTPUT]

    def run_node(self, n: Node) -> Any:
        if n in self._weights:
            value = self._weights[n].detach()
        elif n is self._last_position:
            value = self._many_positions(n)
        elif source := self._rounded_inputs.get(n):
            exact = self.env[source]
            self.env[source] = with_rows_in_int8(exact)
            value = super().run_node(n)
            self.env[source] = exact
        else:
            value = super().run_node(n)
        return self._stored(n, value)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            # These operators have gradients only by way of their functions.
            target = EAGER_FUNCTIONS.get(target, target)
        return super().call_function(target, args, kwargs)

    def _stored(self, node: Node, value: Any) -> Any:
        return self._watch(node, self._round(node, value))

    def _find_last_position(self) -> Node | None:
        """Returns the call that drops all but a decoder's last position, if there is one."""
        node = programs.outputs(self._program.graph)[-1]
        while programs.is_static(node):
            sources = [source for source in node.all_input_nodes if source in self._varying]
            if len(sources) != 1:
                return None
            node = sources[0]
        takes_positions = (
            aten_op(node) in (aten.slice.Tensor, aten.select.int) and arguments(node)["dim"] == 1
        )
        return node if takes_positions else None

    def _many_positions(self, node: Node) -> torch.Tensor:
        """Returns a batch of positions that are spread over the sequence, in place of its last one."""
        rows = self.env[first_input(node)][0]
        chosen = rows[torch.linspace(len(rows) - 1, 0, min(len(rows), self._positions)).round().long()]
        return chosen if aten_op(node) is aten.select.int else chosen[:, None]


def trackable(x: Any) -> Any:
    """Returns a value in a form that autograd takes, which a tensor from inference mode is not."""
    return x.clone() if torch.is_grad_enabled() and torch.is_tensor(x) and x.is_inference() else x


def with_rows_in_int8(x: torch.Tensor) -> torch.Tensor:
    """Rounds each row to 256 steps over its own range, which includes zero."""
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = ((high.clamp(min=0) - low.clamp(max=0)) / 255).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / step).round() * step
