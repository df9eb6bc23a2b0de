"""Cuts a computation into steps, so that a layer which repeats is compiled once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from torch.fx import Node

from ptekit.backends.cuda.computation import Computation, dtype_of, shape_of
from ptekit.backends.cuda.operators.convolution import CONVOLUTIONS
from ptekit.backends.cuda.operators.sizes import dynamic_sizes
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.graph.operators import aten, aten_op, family, first_input, is_getitem
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.provenance import modules

# Nothing fuses across a cut, so a shorter layer stays joined to its neighbours.
_FEWEST_CALLS_IN_A_LAYER = 16
# A cut adds runs of Inductor for the stretches before and after the layers, which this many calls repay.
_FEWEST_CALLS_SAVED = 100
_VIEWS = frozenset({"view", "reshape", "expand", "squeeze", "unsqueeze", "select", "transpose", "permute"})
# The number that these read from a tensor could not be passed from step to step.
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)


@dataclass(frozen=True)
class Step:
    """One call of a compiled part.

    The part numbers its weights and does not name them, so two layers of one kind have one fingerprint.
    """

    part: Computation
    # Maps each weight's number in `part` to the name by which the library asks the runtime for it.
    weight_names: Mapping[str, str]

    @classmethod
    def of(cls, computation: Computation) -> "Step":
        numbered = {node: str(number) for number, node in enumerate(computation.weights)}
        names = {numbered[node]: name for node, name in computation.weights.items()}
        return cls(replace(computation, weights=numbered), names)

    @cached_property
    def fingerprint(self) -> str:
        return self.part.fingerprint()


def steps_of(computation: Computation) -> list[Step]:
    """Returns a step for each repeated layer and for each stretch between those, or else a single step."""
    whole = [Step.of(computation)]
    layers = _calls_by_layer(computation.calls)
    if len(layers) < 2 or any(aten_op(call) in _ITEMS for call in computation.calls):
        return whole
    steps = _Cutter(computation, layers).steps()
    if steps is None:
        return whole
    counts = Counter(step.fingerprint for step in steps if _may_stand_alone(step.part))
    lengths = {step.fingerprint: len(step.part.calls) for step in steps}
    if sum((count - 1) * lengths[fingerprint] for fingerprint, count in counts.items()) < _FEWEST_CALLS_SAVED:
        return whole

    runs: list[list[Node]] = []
    for repeats, numbers in groupby(range(len(steps)), lambda number: counts[steps[number].fingerprint] > 1):
        stretch = [layers[number] for number in numbers]
        runs += stretch if repeats else [[call for layer in stretch for call in layer]]
    return _Cutter(computation, runs).steps() or whole


def _may_stand_alone(part: Computation) -> bool:
    """Says whether a cut costs a part nothing. An image would have to leave its channels-last layout."""
    convolves_images = any(aten_op(call) in CONVOLUTIONS and len(shape_of(call)) > 3 for call in part.calls)
    return len(part.calls) >= _FEWEST_CALLS_IN_A_LAYER and not convolves_images


def _calls_by_layer(calls: Sequence[Node]) -> list[list[Node]]:
    """Splits the calls wherever the outermost numbered module changes, as from `layers.0` to `layers.1`."""
    runs: list[list[Node]] = [[]]
    current_layer = None
    for call in calls:
        paths = [path for path, _ in modules(call)]
        if paths and not (_is_free(call) or is_getitem(call)):
            layer = next((path for path in paths if path.rpartition(".")[2].isdigit()), None)
            if layer != current_layer and not all(map(_is_free, runs[-1])):
                runs.append([])
            current_layer = layer
        runs[-1].append(call)
    return runs


def _is_free(call: Node) -> bool:
    """Says whether a call costs nothing where it is used, so that each step which needs it repeats it."""
    is_size = not tensors_of(call) and bool(call.users)
    return is_size or aten_op(call) is dequantize or family(call) in _VIEWS


class _Cutter:
    """Makes a step of each run of a computation's calls."""

    def __init__(self, computation: Computation, runs: Sequence[Sequence[Node]]) -> None:
        self._computation = computation
        self._runs = runs
        self._order = {call: number for number, call in enumerate(computation.calls)}
        self._owners = {call: number for number, run in enumerate(runs) for call in run}
        for call in filter(is_getitem, computation.calls):
            self._owners[call] = self._owners[first_input(call)]
        # A later step finds the new value of some state, such as a shared KV cache, in the state itself.
        self._stored = {
            value: computation.weights[state]
            for state, value in computation.updates.items()
            if value in self._owners and _has_same_type(state, value)
        }

    def steps(self) -> list[Step] | None:
        """Returns None if a step would read the old value of state that an earlier step has updated."""
        parts: list[Computation] = []
        wanted = set(self._computation.results)
        read_later: set[Node] = set()
        # Going backwards, each step knows which of its values the later ones want.
        for number in reversed(range(len(self._runs))):
            part = self._part(number, wanted)
            if not read_later.isdisjoint(part.updates):
                return None
            read_later.update(part.weights)
            wanted.update(node for node in part.inputs if node in self._owners)
            parts.append(part)
        return [Step.of(part) for part in reversed(parts)]

    def _part(self, number: int, wanted: set[Node]) -> Computation:
        whole = self._computation
        last = len(self._runs) - 1
        # The last step also returns any input or weight that is a result.
        candidates = [*whole.calls, *whole.inputs, *whole.weights]
        results = [node for node in candidates if node in wanted and self._owners.get(node, last) == number]
        updates = {
            state: value for state, value in whole.updates.items() if self._owners.get(value, last) == number
        }
        work = [call for call in whole.calls if self._owners[call] == number and not _is_free(call)]
        calls = self._calls_for([*work, *results, *updates.values()], number)

        operands = [operand for call in calls for operand in call.all_input_nodes]
        # Every step gets the inputs that have a dynamic size, since it reads the sizes off them.
        sized = [node for node in whole.inputs if dynamic_sizes([shape_of(node)])]
        computed = set(calls)
        used = dict.fromkeys([*sized, *operands, *results, *updates, *updates.values()])
        outside = [node for node in used if node not in computed]
        names = {**whole.weights, **self._stored}
        return Computation(
            calls=calls,
            inputs=[node for node in outside if node not in names],
            results=results,
            weights={node: names[node] for node in outside if node in names},
            updates=updates,
        )

    def _calls_for(self, roots: Iterable[Node], number: int) -> list[Node]:
        """Returns the calls that a step makes for these nodes: its own, and the free ones that those need."""
        calls: set[Node] = set()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node in calls or node not in self._owners:
                continue
            if self._owners[node] == number or (_is_free(node) and node not in self._stored):
                calls.add(node)
                pending += node.all_input_nodes
        return sorted(calls, key=self._order.__getitem__)


def _has_same_type(first: Node, second: Node) -> bool:
    # Comparing the sizes as text adds no guard.
    return dtype_of(first) == dtype_of(second) and str(shape_of(first)) == str(shape_of(second))
