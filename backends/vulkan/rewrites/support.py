"""The special cases that the driver keeps away from a rule unless the rule declares support for them."""

from enum import Flag, auto

import torch

from ptekit.backends.vulkan.ir import Call, State, SymInt, Weight

_QUANTIZED_DTYPES = (torch.int8, torch.uint8, torch.float16)


class Support(Flag):
    """What a rule can handle beyond stateless calls with static shapes and unshared float32 weights."""

    NOTHING = 0
    # The rule may match and create calls with dynamic sizes.
    DYNAMIC_SIZES = auto()
    # The rule may match and create calls that access state. No access may move across a write even then.
    STATE = auto()
    # The rule may match and create layers with int4, int8 or fp16 weights. It must not round a weight again.
    QUANTIZED_WEIGHTS = auto()
    # The rule may change a weight that another call reads too, although the file may then hold two copies.
    TIED_WEIGHTS = auto()
    # The rule may create calls that exceed the target's limits. The split pass has to cut them.
    OVERSIZED_CALLS = auto()
    # The rule may give a layer a new shape even on a target whose matmuls are reliable only in some shapes.
    NEW_LAYER_SHAPES = auto()


def required_support(call: Call) -> Support:
    """Returns what a rule must support in order to match or create this call."""
    required = Support.NOTHING
    for value in (*call.reads(), *call.results):
        if isinstance(value, State):
            required |= Support.STATE
        if isinstance(value, SymInt) or not value.is_static:
            required |= Support.DYNAMIC_SIZES
    weight = main_weight(call)
    if weight and weight.dtype in _QUANTIZED_DTYPES:
        required |= Support.QUANTIZED_WEIGHTS
    return required


def main_weight(call: Call) -> Weight | None:
    """Returns the weight of a layer or the table of an embedding. Biases and scales are small beside it."""
    weight = call.args.get("weight") or call.args.get("table")
    return weight if isinstance(weight, Weight) else None
