"""The calls that may run on int8 activations, and the record in which a backend says what they cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.encodings.layers import Layer, layer_of
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.sizes import upper_bound


@dataclass(frozen=True)
class Int8Call:
    """A call that could run on int8 tensors.

    It is a convolution, a linear layer, an add, a max pool or a concatenation, or any call on float tensors
    if the backend is integer-only.
    """

    node: Node
    inputs: tuple[Node, ...]
    # The tensor that would be written as int8: the call's own result, or that of the clamp after it.
    result: Node

    @property
    def tensors(self) -> tuple[Node, ...]:
        return *self.inputs, self.result

    @property
    def is_clamped(self) -> bool:
        return self.result is not self.node

    @property
    def keeps_grid(self) -> bool:
        """Says whether the result has the grid of the input, since it only selects elements."""
        return self.is_view or aten_op(self.node) is aten.max_pool2d.default

    @property
    def is_view(self) -> bool:
        return getattr(aten_op(self.node), "is_view", False)


def activations_of(call: Node) -> tuple[Node, ...]:
    """Returns the operands that an int8 kernel reads as int8: a layer's input, or else every float tensor."""
    if layer := layer_of(call):
        operands = [layer.input]
    else:
        operands = []
        map_arg((call.args, call.kwargs), operands.append)
    values = ((x, x.meta.get("val")) for x in operands)
    return tuple(x for x, value in values if isinstance(value, torch.Tensor) and value.is_floating_point())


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
    # Whether `saving` is asked about every call on float tensors, and not only about the usual few kinds.
    is_integer_only: bool = False

    @classmethod
    def integer_only(cls, has_kernel: Callable[[Int8Call], bool]) -> Self:
        """Returns the costs of a backend with no float kernels, on which every call with a kernel gains."""

        def saving(call: Int8Call) -> int | None:
            if not has_kernel(call):
                return None
            # A view is worth rounding only beside other int8 calls. Any other call always is.
            return 0 if call.is_view else len(call.inputs) + 2

        return cls(saving, conversion=lambda _: 1, is_integer_only=True)
