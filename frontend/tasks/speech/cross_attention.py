"""Cross-attention for a decoder that is given the encoder's whole output at every step."""

from typing import Any

import torch


class AbsorbedCrossAttention(torch.nn.Module):
    """Attends to the encoder's rows themselves, with the projections moved to the side of the query.

    To project every row into keys and values would cost many times the rest of a step, and a runner does not
    say when the rows are new. But `q · (K x) = (Kᵀ q) · x`, and a weighted mean of `V x` is `V` of the mean
    of `x`. A bias of the keys adds the same to every score, so it has no effect.
    """

    head_mask: torch.Tensor

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.q_proj = attention.q_proj
        self.k_proj = torch.nn.Linear(attention.embed_dim, attention.embed_dim, bias=False, device="meta")
        self.k_proj.weight = torch.nn.Parameter(attention.k_proj.weight.T.contiguous() * attention.scaling)
        self.v_proj = attention.v_proj
        self.out_proj = attention.out_proj
        # Each row has ones at the channels of one head.
        self.register_buffer(
            "head_mask", torch.eye(attention.num_heads).repeat_interleave(attention.head_dim, 1)
        )

    def forward(
        self, hidden_states: torch.Tensor, key_value_states: torch.Tensor, **_: Any
    ) -> tuple[torch.Tensor, None]:
        heads, width = self.head_mask.shape
        # There is a row for each head of each token.
        queries = (self.q_proj(hidden_states).view(-1, 1, width) * self.head_mask).view(1, -1, width)
        scores = torch.bmm(key_value_states, self.k_proj(queries).mT).mT
        means = torch.bmm(scores.softmax(-1), key_value_states)
        values = (self.v_proj(means).view(-1, heads, width) * self.head_mask).sum(1)
        return self.out_proj(values[None]), None


def absorb_cross_attention(model: Any) -> None:
    """Replaces the cross-attention of each layer of the model's decoder."""
    for layer in model.get_decoder().layers:
        layer.encoder_attn = AbsorbedCrossAttention(layer.encoder_attn).eval()
