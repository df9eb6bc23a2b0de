"""The record in which a backend tells `quantize="auto"` what each precision costs, and how it rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.int8_costs import Int8Costs, element_count
from ptekit.exir_ext.encodings.layers import Layer
from ptekit.exir_ext.encodings.packed import Packed


@dataclass(frozen=True)
class Precisions:
    """What a backend offers with one set of options. By default, a weight costs only its bytes."""

    # Returns the further bytes that a layer on float activations moves if its weight has this encoding.
    overhead: Callable[[Layer, str], int] = lambda *_: 0
    # Says whether a layer with this weight rounds each row of its float input to int8, on each call.
    rounds_input: Callable[[Layer, Packed], bool] | None = None
    # The costs of int8 activations with these options, if they are not `Backend.int8_costs`.
    int8_costs: Int8Costs | None = None
    # Says whether a float32 call is computed in fp16, once `Backend.calibrate` has marked its program.
    is_in_fp16: Callable[[Node], bool] = lambda _: False
    # Takes such a program. Returns a function that takes each node of a run with its value, and rounds that
    # as the backend would. It is given a constant only once.
    rounding: Callable[[ExportedProgram], Callable[[Node, Any], Any]] = lambda _: lambda _, value: value
    # Returns the bytes that are moved because a tensor is needed both in fp16 and in float32.
    cast_cost: Callable[[Node], int] = lambda tensor: 6 * element_count(tensor)
    # Other options, with which the backend computes in fp16. Each leaves more in float32 than the one before.
    fp16_options: Sequence[Any] = ()
