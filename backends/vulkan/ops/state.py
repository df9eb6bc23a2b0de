"""Which buffers a delegate keeps between runs, and how they are loaded and stored."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, State, Weight
from ptekit.backends.vulkan.kernels.movement import COPY
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.kv_cache import is_cache
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.graph.text import dtype_name


def reason_not_to_hold(buffer: Node, options: VulkanOptions) -> str | None:
    """Returns why a delegate cannot keep this buffer as state, or None if it can."""
    value = buffer.meta["val"]
    is_downcast = value.dtype == torch.int64 and options.downcast_64_bit
    if value.dtype not in (torch.float32, torch.int32) and not is_downcast:
        return f"state of {dtype_name(value.dtype)} is not kept on the GPU"
    if any(
        aten_op(user) in DEFINITIONS and arguments(user).get("position") is buffer for user in buffer.users
    ):
        return "the host reads it as a position"
    if value.numel() > options.target.buffer_elements and not is_cache(buffer):
        return "it is too large for one buffer of the target"
    return None


def add_state(builder: Builder, buffer: Node, initial: Weight) -> State:
    """Returns the state for a buffer. Its shape may differ, since only one to four axes can be uploaded."""
    if is_cache(buffer) and not initial.read().any():
        return State(initial.shape)
    if not 0 < initial.rank <= 4:
        initial = initial.reshape((math.prod(initial.shape),))
    return builder.add_state(initial)


def store_all(builder: Builder, updates: Mapping[State, Operand], outputs: list[Any]) -> list[Any]:
    """Writes the new contents of all state at the end of a run, and returns the outputs.

    State that is an output, or the new contents of other state, is copied before it is overwritten.
    """
    changes = {state: view(builder, new, state.shape) for state, new in updates.items()}
    changes = {state: new for state, new in changes.items() if new is not state}

    def preserved(value: Any) -> Any:
        return builder.call(COPY, value, None) if isinstance(value, State) and value in changes else value

    outputs = list(map(preserved, outputs))
    changes = {state: preserved(new) for state, new in changes.items()}
    for state, new in changes.items():
        builder.store(state, new)
    return outputs
