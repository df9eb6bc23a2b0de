"""Finds the cheapest plan whose estimated loss is within a budget.

Loss is given a price in bytes. For one price, each weight's best encoding is independent of the others, and
the best set of int8 calls is a minimum cut. The least price that meets the budget is found by bisection.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.decoder_operators import write_rows
from ptekit.exir_ext.encodings.int8_costs import Int8Call, element_count
from ptekit.exir_ext.encodings.layers import layer_of
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten_op, first_input
from ptekit.exir_ext.quantization.choice import Use
from ptekit.exir_ext.quantization.compress import Quantizer
from ptekit.exir_ext.quantization.int8_calls import cheapest_calls, converted_tensors
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS
from ptekit.frontend.export.auto.menu import Menu, WeightOption

# Each price that is tried is this many times the one before.
_PRICE_STEP = 2**0.25
_PRICES = 255


@dataclass(frozen=True)
class Candidate:
    """A plan, with its estimated cost in bytes and its estimated loss."""

    weights: tuple[WeightOption, ...]
    int8_calls: tuple[Int8Call, ...]
    cost: int
    loss: float


class Tradeoffs:
    """The plans for one precision of float activations. `in_fp16` are the calls that lose `base_loss`."""

    def __init__(
        self,
        quantizer: Quantizer,
        menu: Menu,
        precisions: Precisions,
        in_fp16: set[Node],
        base_loss: float,
    ) -> None:
        self._menu = menu
        self._in_fp16 = in_fp16
        self._base_loss = base_loss
        self._cast_cost = precisions.cast_cost
        self._uses = quantizer.weights
        self._weight_numbers = {use.layer.call: n for n, uses in enumerate(self._uses) for use in uses}

        def with_overhead(number: int, option: WeightOption) -> WeightOption:
            overheads = (precisions.overhead(use.layer, option.choice.encoding) for use in self._uses[number])
            size = stored_bytes(option, self._uses[number], in_fp16)
            return replace(option, cost=size + sum(overheads))

        self._on_floats = [
            [with_overhead(number, option) for option in each] for number, each in enumerate(menu.on_floats)
        ]
        moved = {
            node: size for each in quantizer.methods.values() for node, size in bytes_moved(each).items()
        }
        halved = {node: size // 2 for node, size in moved.items() if node in in_fp16}
        cast = [
            x for x in moved if any((x in in_fp16) != (user in in_fp16) for user in x.users if user in moved)
        ]
        self._float_cost = sum(moved.values()) - sum(halved.values())
        self._float_cost += sum(map(precisions.cast_cost, filter(_float32_elements, cast)))
        self._savings = {
            call: saving - sum(halved.get(node, 0) for node in {call.node, call.result})
            for call, saving in menu.int8_savings.items()
        }
        self._conversions = {tensor: self._conversion(tensor) for tensor in menu.rounding_losses}
        self.at_price = cache(self._solve)

    def within(self, budget: float, least_price: float) -> Candidate:
        """Returns the cheapest plan within the budget, or the most exact one if there is none."""

        def candidate(step: int) -> Candidate:
            return self.at_price(least_price * _PRICE_STEP**step)

        if candidate(0).loss <= budget:
            return candidate(0)
        step = bisect_left(range(_PRICES), True, key=lambda step: candidate(step).loss <= budget)
        return self._filled(candidate(step), budget, least_price)

    def _conversion(self, tensor: Node) -> int:
        needs_cast = tensor.op != "placeholder" and tensor in self._in_fp16
        return self._menu.int8_costs.conversion(tensor) + (self._cast_cost(tensor) if needs_cast else 0)

    def _solve(self, price: float) -> Candidate:
        weights = [min(each, key=lambda option: option.value(price)) for each in self._on_floats]
        savings = dict(self._savings)
        for call in savings:
            if (number := self._weight_numbers.get(call.node)) is not None:
                gain = weights[number].value(price) - self._menu.on_int8[number].value(price)
                savings[call] += round(gain / len(self._uses[number]))
        losses = self._menu.rounding_losses
        calls = cheapest_calls(savings, self._conversions.__getitem__, lambda x: round(price * losses[x]))
        for number in self._in_int8(calls):
            weights[number] = self._menu.on_int8[number]
        return self._candidate(weights, calls)

    def _in_int8(self, calls: Sequence[Int8Call]) -> set[int]:
        return {self._weight_numbers[call.node] for call in calls if call.node in self._weight_numbers}

    def _candidate(self, weights: Sequence[WeightOption], calls: Sequence[Int8Call]) -> Candidate:
        cost = self._float_cost + sum(option.cost for option in weights)
        cost += sum(self._conversions[tensor] for tensor in converted_tensors(calls))
        cost -= sum(self._savings[call] for call in calls)
        rounded = dict.fromkeys(tensor for call in calls for tensor in call.tensors)
        loss = self._base_loss + sum(option.loss for option in weights)
        loss += sum(self._menu.rounding_losses[tensor] for tensor in rounded)
        return Candidate(tuple(weights), tuple(calls), cost, loss)

    def _filled(self, candidate: Candidate, budget: float, least_price: float) -> Candidate:
        """Spends what is left of the budget on weights. Much is left if the next step is a large weight's."""
        weights = list(candidate.weights)
        in_int8 = self._in_int8(candidate.int8_calls)
        steps = [
            ((option.loss - now.loss) / (now.cost - option.cost), number, option)
            for number, now in enumerate(weights)
            for option in self._on_floats[number]
            if number not in in_int8 and option.cost < now.cost
        ]
        spare = budget - candidate.loss
        for _, number, option in sorted(steps, key=lambda step: step[:2]):
            added = option.loss - weights[number].loss
            if added <= spare and option.value(least_price) < weights[number].value(least_price):
                weights[number] = option
                spare -= added
        return self._candidate(weights, candidate.int8_calls)


def stored_bytes(option: WeightOption, uses: Sequence[Use], in_fp16: Container[Node]) -> int:
    """Returns the size of a weight whose layers run on float activations."""
    if not option.packed:
        return uses[0].rows.nbytes
    has_fp16_scales = all(use.layer.call in in_fp16 and not use.layer.is_convolution for use in uses)
    return option.packed.bytes_with_fp16_scales if has_fp16_scales else option.packed.bytes


def _float32_elements(node: Node) -> int:
    is_float32 = getattr(node.meta.get("val"), "dtype", None) == torch.float32
    return element_count(node) if is_float32 else 0


def bytes_moved(program: ExportedProgram) -> dict[Node, int]:
    """Returns the bytes of float32 activations that each call reads and writes, if it is one kernel."""
    varying = programs.varying_nodes(program)

    def is_free(node: Node) -> bool:
        if aten_op(node) in CLAMPS:
            producer = layer_of(first_input(node))
            return bool(producer and producer.is_convolution)
        return getattr(aten_op(node), "is_view", False) or aten_op(node) is write_rows

    return {
        node: 4 * sum(_float32_elements(x) for x in (node, *node.all_input_nodes) if x in varying)
        for node in program.graph.nodes
        if node.op == "call_function" and node in varying and not is_free(node)
    }
