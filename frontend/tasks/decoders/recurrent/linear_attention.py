"""Gated delta rules, Mamba 2 and lightning attention, which all attend linearly to a state that decays.

The state has a matrix for each head. A token decays it, adds the outer product of its key and a value, and
reads it with its query. Within this file, operands are (heads, tokens, size).
"""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.verdict import require
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk, Masks

# transformers adds this under the root when it normalizes queries and keys.
_NORM_EPSILON = 1e-6


class _Decay:
    """How much of the state is left between any two tokens of a call.

    `logs` is each token's own decay as a logarithm, either for a whole head or for each channel of its keys.
    """

    def __init__(self, logs: Tensor, masks: Masks) -> None:
        self._is_per_channel = logs.shape[2] > 1
        # These are (heads, channels, later token, earlier token).
        steps = logs.mT[:, :, None] * masks.causal
        # A difference of two running sums would lose its digits after a token that forgets much.
        self._between = (steps @ masks.earlier).exp() * masks.causal
        self.from_start = steps.sum(-1).exp().mT
        self.to_end = self._between[:, :, -1].mT
        self.whole = logs.sum(1, keepdim=True).exp().mT

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns the product of each query with what is left of its own key and of each earlier one."""
        if self._is_per_channel:
            return (queries.mT[..., None] * keys.mT[:, :, None] * self._between).sum(1)
        return (queries @ keys.mT) * self._between[:, 0]


def gated_delta_rule(
    chunk: Chunk,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Computes the rule of Qwen3.5 or, if `g` has a decay for each channel, that of Kimi Linear.

    A token writes only the share `beta` of the difference between its value and what its key reads already.
    Those corrections depend on the earlier ones, so they solve a triangular system.
    """
    heads = value.shape[2]
    queries, keys, values, logs, rates = (_heads_first(x, heads) for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        queries = _normalized(queries)
        keys = _normalized(keys)
    decay = _Decay(logs, chunk.masks)
    state = chunk.read_state(heads, keys.shape[2], values.shape[2])
    surprises = rates * (values - (keys * decay.from_start) @ state)
    corrections = _unitriangular_inverse(rates * decay.scores(keys, keys), chunk.masks) @ surprises
    result = _attend(chunk, queries / math.sqrt(keys.shape[2]), keys, corrections, decay, state)
    return result.transpose(0, 1)[None].to(query.dtype).contiguous(), None


def state_space_duality(
    chunk: Chunk,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """Computes Mamba 2's scan, in which `C` is the query, `B` the key, and `dt` scales value and decay."""
    require(z is None, "its state-space layer has a gate inside the scan")
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    if dt_softplus:
        dt = torch.nn.functional.softplus(dt)
    dt = dt.clamp(*dt_limit)
    heads = hidden_states.shape[2]
    queries, keys, inputs, steps = (_heads_first(x, heads) for x in (C, B, hidden_states, dt))
    decay = _Decay(steps * A.float()[:, None, None], chunk.masks)
    state = chunk.read_state(heads, keys.shape[2], inputs.shape[2])
    result = _attend(chunk, queries, keys, inputs * steps, decay, state)
    if D is not None:
        result = result + inputs * D.float()[:, None, None]
    return result.transpose(0, 1)[None].contiguous()


def has_fixed_decay(module: torch.nn.Module) -> bool:
    """Says whether a layer is lightning attention, in which each head forgets at a constant rate."""
    return all(hasattr(module, name) for name in ("slope_rate", "qkv_proj", "output_gate"))


def lightning_attention(layer: Any, chunk: Chunk, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Computes such a layer with its projections, since transformers has no function for the rest alone."""
    heads = len(layer.slope_rate)
    projected = layer.act_fn(layer.qkv_proj(hidden_states)).unflatten(2, (heads, -1))
    queries, keys, values = _heads_first(projected, heads).chunk(3, -1)
    decay = _Decay(-layer.slope_rate.float().expand(-1, keys.shape[1], -1), chunk.masks)
    state = chunk.read_state(heads, keys.shape[2], values.shape[2])
    result = _attend(chunk, queries, keys, values, decay, state).transpose(0, 1).flatten(1)[None]
    gates = layer.output_gate(hidden_states).sigmoid()
    return layer.out_proj(gates * layer.norm(result.to(hidden_states.dtype))), None


def _attend(
    chunk: Chunk, queries: Tensor, keys: Tensor, values: Tensor, decay: _Decay, state: Tensor
) -> Tensor:
    """Reads the state of earlier calls and this call's own tokens, and writes those tokens into the state."""
    result = (queries * decay.from_start) @ state + decay.scores(queries, keys) @ values
    chunk.write_state(state * decay.whole + (keys * decay.to_end).mT @ values)
    return result


def _unitriangular_inverse(matrix: Tensor, masks: Masks) -> Tensor:
    """Inverts the identity plus the part of a matrix below its diagonal, in blocks that double in size.

    The inverse of [[A, 0], [C, B]] has the inverses of A and B, and -B⁻¹ C A⁻¹ in its corner. The Neumann
    series would take as few steps, but its terms grow like binomial coefficients when keys are alike.
    """
    smallest, *larger = masks.corners
    inverse = masks.identity - matrix * smallest
    for corners in larger:
        inverse = inverse - inverse @ (matrix * corners) @ inverse
    return inverse


def _heads_first(x: Tensor, heads: int) -> Tensor:
    """Rearranges (1, tokens, heads) or (1, tokens, heads, size). Each of fewer heads serves several."""
    rows = x[0] if x.dim() == 4 else x[0, :, :, None]
    rows = rows.float().transpose(0, 1)
    if len(rows) == heads:
        return rows
    return rows[:, None].expand(-1, heads // len(rows), -1, -1).flatten(0, 1)


def _normalized(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
