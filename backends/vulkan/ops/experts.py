"""The linear layers of a mixture of experts, in whichever of two forms costs less.

No matmul of the runtime takes an index into its weight, and a graph cannot branch. So the dense form
computes every expert and keeps the chosen results. The gathered form copies the chosen experts with the
embedding kernel, and multiplies by the copies.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import CAT, EMBEDDING
from ptekit.backends.vulkan.ops import reduction
from ptekit.backends.vulkan.ops.arithmetic import add
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import gather
from ptekit.backends.vulkan.ops.matmul import bmm, linear
from ptekit.backends.vulkan.ops.movement import broadcast, take, transpose, view
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.traffic import dispatch_cost_in_bytes
from ptekit.exir_ext.decoder_operators import expert_linear
from ptekit.exir_ext.graph.sizes import Size, bound, product

# The gathered form reads a weight, writes its copy, and reads that. On lavapipe, those three passes take at
# least as long as this many of a linear layer's.
_PASSES_TO_GATHER = 8
# About this many more dispatches find the experts' rows, and arrange the inputs and the results.
_DISPATCHES_TO_GATHER = 12
# Each block of the weight is copied and multiplied, and its result is added to those of the others.
_DISPATCHES_PER_BLOCK = 3
# With fewer inputs in a block, a prompt's partial sums would outweigh the block itself.
_LEAST_BLOCK_INPUTS = 256


@dataclass(frozen=True)
class _Experts:
    """A weight that has the rows of `count` experts, one expert after another."""

    weight: Operand | QuantizedWeight
    count: int

    @property
    def outputs(self) -> int:
        return bound(self.weight.shape[0]) // self.count

    @property
    def inputs(self) -> int:
        return bound(self.weight.shape[1])


@lowers(expert_linear)
def linear_of_chosen_experts(
    builder: Builder,
    x: Operand,
    weight: Operand | QuantizedWeight,
    chosen: Operand,
    count: int,
    is_summed: bool,
) -> Operand:
    experts = _Experts(weight, count)
    tokens, choices = chosen.shape
    has_own_inputs = x.rank == 3
    sums_in_matmul = has_own_inputs and is_summed and _can_join(experts)
    # Otherwise an expert's own input is a row of its own, which has that one choice.
    rows_per_token = bound(choices) if has_own_inputs and not sums_in_matmul else 1
    if has_own_inputs and not sums_in_matmul:
        x = view(builder, x, (product(chosen.shape), experts.inputs))
        chosen = view(builder, chosen, (x.shape[0], 1))

    if gathering_pays(builder.target, experts, tokens, bound(choices), rows_per_token):
        result = _gathered(builder, x, experts, chosen)
    else:
        builder.notes.append(f"each token reads all {count} experts, since a copy of its own would cost more")
        result = _dense(builder, x, experts, chosen)
    if sums_in_matmul:
        return result
    result = view(builder, result, (tokens, choices, experts.outputs))
    if not is_summed:
        return result
    return view(builder, reduction.reduce(builder, reduction.SUM, result, [1]), (tokens, experts.outputs))


def gathering_pays(
    target: Target, experts: _Experts, tokens: Size, choices: int, rows_per_token: int
) -> bool:
    """Says whether the gathered form costs less than the dense one.

    A dynamic number of tokens is judged by one longest call, and as many calls of a single token. A quantized
    weight stays dense: its copy would be floats, which take several times the bytes that it does.
    """
    if not isinstance(experts.weight, Weight) or experts.count > min(target.texture_extents):
        return False
    inputs, outputs = _block_of(target, experts)
    blocks = math.ceil(experts.inputs / inputs) * math.ceil(experts.outputs / outputs)
    dispatches = _DISPATCHES_TO_GATHER + blocks * _DISPATCHES_PER_BLOCK
    size = experts.weight.dtype.itemsize

    def saving(token_count: int) -> float:
        """Returns the bytes saved in one call."""
        arithmetic = token_count * rows_per_token / target.operations_per_byte
        slots = min(token_count * choices, experts.count)
        dense = experts.count * (size + arithmetic)
        gathered = slots * (_PASSES_TO_GATHER * size + arithmetic)
        elements = experts.outputs * experts.inputs
        return (dense - gathered) * elements - dispatches * dispatch_cost_in_bytes(target)

    single_calls = 0 if isinstance(tokens, int) else bound(tokens)
    return saving(bound(tokens)) + single_calls * saving(1) > 0


def _dense(builder: Builder, x: Operand, experts: _Experts, chosen: Operand) -> Operand:
    """Returns each choice's result for shared inputs, or the sum over the choices if each has its own."""
    rows = x.shape[0]
    if x.rank == 2:
        results = linear(builder, x, experts.weight)
        return _pick(builder, view(builder, results, (rows, experts.count, experts.outputs)), chosen)
    # The experts side by side are one layer, whose inputs are zero for those that are not chosen.
    step = max(4 * builder.target.texture_extents[0] // experts.inputs, 1)
    terms = []
    for numbers in _ranges(experts.count, step):
        spread = _spread(builder, x, chosen, iota(builder, len(numbers), numbers.start))
        joined = view(builder, spread, (rows, len(numbers) * experts.inputs))
        terms.append(linear(builder, joined, _side_by_side(experts, numbers)))
    return reduce(partial(add, builder), terms)


def _gathered(builder: Builder, x: Operand, experts: _Experts, chosen: Operand) -> Operand:
    """Returns what `_dense` does, from copies of the experts, each in a slot.

    A call with few tokens has a slot for each choice. Any other has a slot for each expert.
    """
    rows = x.shape[0]
    slot_experts, slots = builder.shared(
        (_assign_slots, chosen, experts.count), lambda: _assign_slots(builder, chosen, experts.count)
    )
    (slot_count,) = slot_experts.shape
    if x.rank == 3:
        x = transpose(builder, _spread(builder, x, slots, iota(builder, slot_count)), 0, 1)

    def by_block(inputs: range, outputs: range) -> Operand:
        own_inputs = take(builder, x, -1, inputs.start, inputs.stop)
        copies = _copies(builder, experts, slot_experts, inputs, outputs)
        return bmm(builder, broadcast(builder, own_inputs, (slot_count, rows, len(inputs))), copies)

    input_step, output_step = _block_of(builder.target, experts)
    parts = []
    for outputs in _ranges(experts.outputs, output_step):
        terms = (by_block(inputs, outputs) for inputs in _ranges(experts.inputs, input_step))
        results = reduce(partial(add, builder), terms)
        if x.rank == 2:
            parts.append(_pick(builder, transpose(builder, results, 0, 1), slots))
        else:
            total = reduction.reduce(builder, reduction.SUM, results, [0])
            parts.append(view(builder, total, (rows, len(outputs))))
    return builder.call(CAT, parts, parts[0].rank - 1) if len(parts) > 1 else parts[0]


def _copies(builder: Builder, experts: _Experts, wanted: Operand, inputs: range, outputs: range) -> Operand:
    """Returns one block of each wanted expert's weight, as (experts, inputs, outputs)."""

    def table(rows: torch.Tensor) -> torch.Tensor:
        by_expert = rows.unflatten(0, (experts.count, -1))
        return by_expert[:, outputs.start : outputs.stop, inputs.start : inputs.stop].mT.flatten(0, 1)

    def table_rows() -> Operand:
        first_rows = Formula(builder, view(builder, wanted, (*wanted.shape, 1))) * len(inputs)
        return (first_rows + iota(builder, len(inputs))).value

    assert isinstance(experts.weight, Weight)
    indices = builder.shared((_copies, wanted, len(inputs)), table_rows)
    return builder.call(EMBEDDING, Weight.derive(table, experts.weight), indices, -1, False, False)


def _assign_slots(builder: Builder, chosen: Operand, count: int) -> tuple[Operand, Operand]:
    """Returns the expert in each slot, and the slot of each choice."""
    pairs = builder.materialize_size(product(chosen.shape))
    flat = view(builder, chosen, (pairs,))
    own_slots = view(builder, iota(builder, pairs), chosen.shape)
    if bound(pairs) <= count:
        return flat, own_slots
    if isinstance(pairs, int):
        return iota(builder, count), chosen
    # The runtime can neither compare sizes nor take their minimum. This is 1 if the pairs are fewer, else 0.
    are_few = builder.materialize_size(0 - (pairs - count) // bound(pairs))
    slot_count = builder.materialize_size(count + are_few * (pairs - count))
    flag = take(builder, iota(builder, 2), 0, are_few, builder.materialize_size(are_few + 1))

    def choose(if_few: Operand, otherwise: Operand) -> Operand:
        return ((Formula(builder, if_few) - otherwise) * flag + otherwise).value

    return choose(take(builder, flat, 0, 0, slot_count), iota(builder, slot_count)), choose(own_slots, chosen)


def _pick(builder: Builder, results: Operand, places: Operand) -> Operand:
    """Returns, of each row's results along the second axis, those at its `places`."""
    columns = view(builder, places, (*places.shape, 1))
    return gather(builder, results, 1, broadcast(builder, columns, (*places.shape, results.shape[2])))


def _spread(builder: Builder, x: Operand, places: Operand, wanted: Operand) -> Operand:
    """Moves each row's inputs to their `places` on the second axis, of which it returns those `wanted`."""
    rows, choices = places.shape
    place = Formula.of(builder, view(builder, places, (rows, 1, choices)))
    distances = abs(place - Formula.of(builder, view(builder, wanted, (*wanted.shape, 1))))
    return bmm(builder, (1.0 - distances).clamp(low=0.0).value, x)


def _can_join(experts: _Experts) -> bool:
    """Says whether the experts can be put side by side. No int8 kernel takes a scale for each of them."""
    weight = experts.weight
    if isinstance(weight, QuantizedWeight):
        return weight.bits != 8 and weight.padded_width == weight.width and not weight.is_transposed
    return isinstance(weight, Weight)


def _side_by_side(experts: _Experts, numbers: range) -> Weight | QuantizedWeight:
    """Returns a range of the experts as one layer, which takes all their inputs and sums their results."""

    def joined(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (experts.count, -1))[numbers.start : numbers.stop].transpose(0, 1).flatten(1)

    weight = experts.weight
    if not isinstance(weight, QuantizedWeight):
        assert isinstance(weight, Weight)
        return Weight.derive(joined, weight)
    return replace(
        weight,
        values=Weight.derive(joined, weight.values),
        scales=weight.scales and Weight.derive(joined, weight.scales),
        zeros=weight.zeros and Weight.derive(joined, weight.zeros),
        shape=(experts.outputs, len(numbers) * experts.inputs),
    )


def _block_of(target: Target, experts: _Experts) -> tuple[int, int]:
    """Returns the inputs and outputs of a block that one table holds for all experts, and one texture too."""
    width, height, _ = target.texture_extents
    elements = target.buffer_elements // experts.count
    outputs = _even_step(
        experts.outputs, min(elements // min(experts.inputs, _LEAST_BLOCK_INPUTS), 4 * width)
    )
    return _even_step(experts.inputs, min(elements // outputs, height)), outputs


def _even_step(length: int, most: int) -> int:
    """Returns a step of whole texels that cuts a length into few and even parts of at most `most`."""
    parts = math.ceil(length / max(most // 4 * 4, 4))
    return length if parts == 1 else 4 * math.ceil(length / parts / 4)


def _ranges(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]
