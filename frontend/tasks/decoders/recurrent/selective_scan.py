"""Mamba 1 and Griffin, in which each element of the state decays at its own rate."""

from typing import Any

import torch
from torch import Tensor

from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk


def selective_scan(
    chunk: Chunk,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Scans (1, channels, tokens) by doubling: each round joins a token's span of inputs to the one before.

    Within this function, tensors are (tokens, state size, channels).
    """
    inputs, steps = (x[0].T[:, None].float() for x in (hidden_states, dt))
    writes, reads = (x[0].T[:, :, None].float() for x in (B, C))
    if delta_bias is not None:
        steps = steps + delta_bias.float()
    if delta_softplus:
        steps = torch.nn.functional.softplus(steps)
    rates = A.float().T

    # Each token has the state that its span alone would leave, and the time that the span takes.
    states = writes * (steps * inputs)
    times = steps
    for doubling in range(chunk.masks.doublings):
        states = states + (times * rates).exp() * _delayed(states, 2**doubling)
        times = times + _delayed(times, 2**doubling)
    states = states + (times * rates).exp() * chunk.read_state(*rates.shape)
    chunk.write_state(states[-1])

    result = (states * reads).sum(1)
    if D is not None:
        result = result + inputs[:, 0] * D.float()
    if z is not None:
        result = result * torch.nn.functional.silu(z[0].T.float())
    return result.T[None]


def gated_linear_recurrence(
    _layer: torch.nn.Module, chunk: Chunk, hidden_states: Tensor, recurrent_gate: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Scans (1, tokens, channels) by doubling too. A token keeps `recurrent_gate` of the state."""
    states = hidden_states[0].float()
    kept = recurrent_gate[0].float()
    for doubling in range(chunk.masks.doublings):
        states = states + kept * _delayed(states, 2**doubling)
        kept = kept * _delayed(kept, 2**doubling, fill=1)
    states = states + kept * chunk.read_state(states.shape[1])
    chunk.write_state(states[-1])
    return states[None].to(hidden_states.dtype), None


def _delayed(x: Tensor, tokens: int, fill: float = 0) -> Tensor:
    return torch.cat([x.new_full((tokens, *x.shape[1:]), fill), x])[: x.shape[0]]
