"""Unrolls LSTM, GRU and RNN layers, and decomposes their cells, into linear layers and elementwise calls.

A layer with a dynamic length runs as many steps as the length's bound, on an input that is padded with zeros.
No step depends on a later one, so the results of the spare steps are simply cut off. The backward direction
runs forward over the input with its valid steps reversed, which keeps the spare steps last there too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.data_sizes import data_symbols
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.expressions import Expression, Length, Site, as_tensor, bound_of
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, family, result_index
from ptekit.exir_ext.graph.provenance import is_in_pytorch, module_path, source_frame, source_line
from ptekit.exir_ext.graph.roles import Role, assign_role
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.sequence_operators import ORIGINALS
from ptekit.exir_ext.transforms.dead_code import drop_dead_code
from ptekit.exir_ext.transforms.transform import Transform

# The most steps that one call is unrolled to, counting each of its layers and directions.
MOST_STEPS = 2048
# The largest bound on a dynamic length. Even the shortest input takes that many steps.
LARGEST_BOUND = 1024
# The results of so many steps are concatenated at a time, so that few tensors are alive at once.
_STEPS_PER_CAT = 48

# The hidden state and, for an LSTM, the cell state.
State = list[Expression]


@dataclass(frozen=True)
class _Weights:
    """The weights of one layer in one direction."""

    input: Expression
    hidden: Expression
    input_bias: Expression | None = None
    hidden_bias: Expression | None = None
    projection: Expression | None = None


def _linear(x: Expression, weight: Expression, bias: Expression | None = None) -> Expression:
    return x.apply(aten.linear.default, weight, bias)


def _lstm_step(projected: Expression, recurrent: Expression, state: State) -> State:
    gates = projected + recurrent
    width = bound_of(gates.size(-1)) // 4
    opened = gates.apply(aten.sigmoid.default)
    admit, forget, emit = (opened.slice(-1, gate * width, (gate + 1) * width) for gate in (0, 1, 3))
    candidate = gates.slice(-1, 2 * width, 3 * width).apply(aten.tanh.default)
    cell = forget * state[1] + admit * candidate
    return [emit * cell.apply(aten.tanh.default), cell]


def _gru_step(projected: Expression, recurrent: Expression, state: State) -> State:
    width = bound_of(projected.size(-1)) // 3
    opened = (projected + recurrent).apply(aten.sigmoid.default)
    reset = opened.slice(-1, 0, width)
    update = opened.slice(-1, width, 2 * width)
    candidate = (projected.slice(-1, 2 * width) + reset * recurrent.slice(-1, 2 * width)).apply(
        aten.tanh.default
    )
    return [candidate + update * (state[0] - candidate)]


def _plain_step(activation: Any, projected: Expression, recurrent: Expression, _: State) -> State:
    return [(projected + recurrent).apply(activation)]


# A step takes the projections of the input and of the hidden state, and the state. It returns the next state.
Step = Callable[[Expression, Expression, State], State]
_STEPS: dict[str, Step] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": partial(_plain_step, aten.tanh.default),
    "rnn_relu": partial(_plain_step, aten.relu.default),
}
_LAYERS = tuple(getattr(aten, name).input for name in _STEPS)
_CELLS = tuple(getattr(aten, f"{name}_cell").default for name in _STEPS)


@Transform
def unroll_recurrent_layers(editor: Editor) -> None:
    """Replaces each recurrent layer or cell by linear layers and elementwise calls, step by step."""
    refuse_long_recurrences(editor.graph)
    for node in list(filter(is_recurrent, editor.graph.nodes)):
        assign_role(node, Role.RECURRENT_LAYER)
        site = Site(editor, node)
        results = _cell(site) if aten_op(node) in _CELLS else _stack_of_layers(site)
        if torch.is_tensor(node.meta["val"]):
            site.substitute(results[0])
        else:
            for user in node.users:
                site.substitute(results[result_index(user)], user)
    drop_dead_code.rewrite(editor)


def is_recurrent(node: Node) -> bool:
    """Says whether a node is a recurrent cell, or a layer that applies no dropout."""
    op = aten_op(node)
    if ORIGINALS.get(op, op) not in _LAYERS:
        return op in _CELLS
    args = arguments(node)
    return not (args["train"] and args["dropout"] and args["num_layers"] > 1)


def _cell(site: Site) -> State:
    x, state, *parameters = site.arguments().values()
    weights = _Weights(*parameters)
    state = _as_state(state)
    projected = _linear(x, weights.input, weights.input_bias)
    recurrent = _linear(state[0], weights.hidden, weights.hidden_bias)
    return _STEPS[family(site.origin).removesuffix("_cell")](projected, recurrent, state)


def _as_state(given: Expression | Sequence[Expression]) -> State:
    return [given] if isinstance(given, Expression) else list(given)


def _stack_of_layers(site: Site) -> list[Expression]:
    """Returns the last layer's output, and then each part of the final state."""
    args = site.arguments()
    step = _STEPS[family(site.origin)]
    time_axis = 1 if args["batch_first"] else 0
    directions = 2 if args["bidirectional"] else 1
    x = args["input"].transpose(0, time_axis)
    length = x.size(0)
    x = x.resize(0, bound_of(length))
    reversal = _reversal(site, length) if args["bidirectional"] else None

    def in_order(sequence: Expression, is_backward: bool) -> Expression:
        return sequence.apply(aten.index_select.default, 0, reversal) if is_backward else sequence

    outputs: list[Expression] = []
    finals: list[State] = []
    for number, weights in enumerate(_weights_by_layer(args, args["num_layers"] * directions)):
        is_backward = number % directions == 1
        initial = [part.slice(0, number, number + 1) for part in _as_state(args["hx"])]
        history = _history(step, in_order(x, is_backward), initial, weights)
        finals.append([part.slice(0, length - 1, length) for part in history])
        outputs.append(in_order(history[0], is_backward))
        if len(outputs) == directions:
            x = site.cat(outputs, -1)
            outputs = []
    output = x.slice(0, 0, length).transpose(0, time_axis)
    return [output, *(site.cat(parts, 0) for parts in zip(*finals, strict=True))]


def _weights_by_layer(args: dict[str, Any], count: int) -> Iterator[_Weights]:
    """Yields the weights of each layer and direction, from the flat list that PyTorch passes."""
    flat = args["params"]
    stride = len(flat) // count
    for start in range(0, len(flat), stride):
        matrices = flat[start : start + 2]
        rest = flat[start + 2 : start + stride]
        yield _Weights(*matrices, *(rest if args["has_biases"] else [None, None, *rest]))


def _reversal(site: Site, length: Length) -> Expression:
    """Returns the indices that reverse the first `length` steps. Any later step repeats the first."""
    steps = torch.arange(bound_of(length))
    if isinstance(length, int):
        return site.constant(steps.flip(0))
    return (as_tensor(length) - site.constant(steps + 1)).apply(aten.clamp.default, 0, len(steps) - 1)


def _history(step: Step, x: Expression, state: State, weights: _Weights) -> State:
    """Runs one layer forward over a static number of steps, and returns its state after each of them."""
    site = x.site
    input_bias = weights.input_bias
    hidden_bias = weights.hidden_bias
    if input_bias and hidden_bias and step is not _gru_step:
        # Only a GRU gates its hidden bias. Any other layer can add both biases for all steps at once.
        input_bias = input_bias + hidden_bias
        hidden_bias = None
    projected = _linear(x, weights.input, input_bias)
    count = bound_of(x.size(0))
    chunks: list[State] = []
    for start in range(0, count, _STEPS_PER_CAT):
        states = []
        for time in range(start, min(start + _STEPS_PER_CAT, count)):
            recurrent = _linear(state[0], weights.hidden, hidden_bias)
            state = step(projected.slice(0, time, time + 1), recurrent, state)
            if weights.projection:
                state[0] = _linear(state[0], weights.projection)
            states.append(state)
        chunks.append([site.cat(parts, 0) for parts in zip(*states, strict=True)])
    return [site.cat(parts, 0) for parts in zip(*chunks, strict=True)]


def refuse_long_recurrences(graph: Graph) -> None:
    """Raises if a recurrent layer has too many steps to unroll, with the streaming form to use instead."""
    for node in filter(is_recurrent, graph.nodes):
        if aten_op(node) in _CELLS:
            continue
        args = arguments(node)
        length = args["input"].meta["val"].shape[1 if args["batch_first"] else 0]
        longest = upper_bound(length)
        allowed = MOST_STEPS // (args["num_layers"] * (2 if args["bidirectional"] else 1))
        if not isinstance(length, int):
            allowed = min(allowed, LARGEST_BOUND)
        if longest is None or longest > allowed:
            raise PtekitError(_advice_to_stream(node, longest, allowed))


def _advice_to_stream(node: Node, longest: int | None, allowed: int) -> str:
    args = arguments(node)
    layer = f"{family(node).partition('_')[0].upper()} {module_path(node)}".strip()
    frame = source_frame(node)
    where = f" ({source_line(node)})" if frame and not is_in_pytorch(frame["file"]) else ""
    extent = "a length with no upper bound" if longest is None else f"up to {longest:,} steps"
    how = " with torch._check" if data_symbols(args["input"]) else ""
    caveat = " Its backward direction then sees one chunk at a time." if args["bidirectional"] else ""
    return (
        f"the layer {layer}{where} has {extent}. A delegate has no loops, so the layer is unrolled, and "
        f"{allowed:,} steps are the most for this one. Bound its length{how}, or call it on one chunk at a "
        f"time, with its state in buffers, which stay in the delegate between calls.{caveat}\n\n"
        + _streaming_form(node)
    )


def _streaming_form(node: Node) -> str:
    """Returns the source of a module that runs this layer on a chunk, and keeps its state."""
    args = arguments(node)
    initial = args["hx"] if isinstance(args["hx"], Sequence) else [args["hx"]]
    # A dynamic batch becomes one stream.
    shapes = [[size if isinstance(size, int) else 1 for size in part.meta["val"].shape] for part in initial]
    names = ["h", "c"][: len(shapes)]
    state = "(h, c)" if len(names) == 2 else "h"
    given = "(self.h, self.c)" if len(names) == 2 else "self.h"
    lines = [
        "class Streaming(torch.nn.Module):",
        "    def __init__(self, layer):",
        "        super().__init__()",
        "        self.layer = layer",
        *(
            f'        self.register_buffer("{name}", torch.zeros({shape}))'
            for name, shape in zip(names, shapes, strict=True)
        ),
        "",
        "    def forward(self, chunk):",
        f"        output, {state} = self.layer(chunk, {given})",
        *(f"        self.{name}.copy_({name})" for name in names),
        "        return output",
    ]
    return "\n".join(lines)
