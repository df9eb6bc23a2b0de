"""A layer of experts that is given each token's choices."""

import torch

from ptekit.exir_ext.decoder_operators import expert_linear
from ptekit.tests.support.models import randn


class Mixture(torch.nn.Module):
    """With `has_unsummed_results`, it also gives each chosen expert's own result."""

    def __init__(self, experts, choices, width, inner, has_unsummed_results=False):
        super().__init__()
        self.experts = experts
        self.choices = choices
        self.has_unsummed_results = has_unsummed_results
        self.up = torch.nn.Parameter(randn(experts * inner, width) / width**0.5, requires_grad=False)
        self.down = torch.nn.Parameter(
            randn(experts * width, inner, seed=1) / inner**0.5, requires_grad=False
        )

    def inputs(self, tokens):
        chosen = randn(tokens, self.experts, seed=tokens).topk(self.choices).indices
        return randn(tokens, self.up.shape[1]), chosen

    def forward(self, x, chosen):
        inner = expert_linear(x, self.up, chosen, self.experts, False).relu()
        total = expert_linear(inner, self.down, chosen, self.experts, True)
        if self.has_unsummed_results:
            return total, expert_linear(inner, self.down, chosen, self.experts, False)
        return (total,)
