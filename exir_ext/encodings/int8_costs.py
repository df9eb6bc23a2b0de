"""The calls that may run on int8 activations, and the record in which a backend says what they cost."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from ptekit.exir_ext.encodings.layers import Layer, layer_of
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.sizes import upper_bound


@dataclass(frozen=True)
class Int8Call:
    """A convolution, a linear layer, an add, a max pool or a concatenation that could run on int8 tensors."""

    node: Node
    inputs: tuple[Node, ...]
    # The tensor that would be written as int8: the call's own result, or that of the clamp after it.
    result: Node

    @property
    def is_clamped(self) -> bool:
        return self.result is not self.node

    @property
    def keeps_grid(self) -> bool:
        """Says whether the result has the grid of the input, since it only selects elements."""
        return aten_op(self.node) is aten.max_pool2d.default


def element_count(tensor: Node) -> int:
    """Returns the most elements that a tensor can have."""
    return upper_bound(tensor.meta["val"].numel()) or 1


def _saving_on_a_cpu(call: Int8Call) -> int | None:
    """Returns a saving by which every layer gains, as it does where arithmetic costs more than memory."""
    if aten_op(call.node) is aten.cat.default:
        return None
    elements = sum(map(element_count, (*call.inputs, call.result)))
    return elements * (100 if layer_of(call.node) else 3)


@dataclass(frozen=True)
class Int8Costs:
    """What int8 activations save and cost on a backend, in bytes moved. By default, every layer gains."""

    # Returns how much less a call costs in int8 than in floats, or None if it has no int8 kernel.
    saving: Callable[[Int8Call], int | None] = _saving_on_a_cpu
    # Returns the cost of quantizing a tensor, which is also that of dequantizing it.
    conversion: Callable[[Node], int] = lambda tensor: 5 * element_count(tensor)
    # Says whether a layer that stays in floats costs less with an fp16 weight than with an int8 one.
    prefers_fp16: Callable[[Layer], bool] = lambda _: False
