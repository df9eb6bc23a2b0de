"""A short causal convolution, as in LFM2 and before most other recurrences."""

from typing import Any

import torch
from torch import Tensor

from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk


def causal_convolution(
    chunk: Chunk,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Convolves each channel of (1, channels, tokens). The state is the last inputs of the call before."""
    rows = hidden_states.mT
    length = rows.shape[1]
    channels, taps = weight.shape
    reach = (taps - 1) * dilation
    if reach:
        rows = torch.cat([chunk.read_state(1, reach, channels).to(rows.dtype), rows], 1)
        chunk.write_state(rows[:, length:])
    # A sum of shifted rows keeps the layout of the linear layers on both sides. A convolution would not.
    terms = [rows[:, tap * dilation : tap * dilation + length] * weight[:, tap] for tap in range(taps)]
    result = sum(terms[1:], terms[0])
    if bias is not None:
        result = result + bias
    if activation is not None:
        result = library_of("hf").activations.ACT2FN[activation](result)
    return result.mT


def is_padded_to_be_causal(module: torch.nn.Module) -> bool:
    """Says whether a module convolves each channel, and pads so that its first results see no later input."""
    return (
        type(module) is torch.nn.Conv1d
        and module.groups == module.in_channels == module.out_channels
        and module.stride == (1,)
        and module.padding_mode == "zeros"
        and module.padding == ((module.kernel_size[0] - 1) * module.dilation[0],)
    )


def padded_convolution(module: torch.nn.Conv1d, chunk: Chunk, x: Tensor) -> Tensor:
    """Computes such a module, without the results after the last token, which its model cuts off."""
    return causal_convolution(chunk, x, module.weight[:, 0], module.bias, dilation=module.dilation[0])
