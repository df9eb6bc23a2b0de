"""Computes transformers' mixtures of experts with `ptekit::expert_linear`, through the library's own hook.

The library's implementations sort the tokens by expert, or copy an expert's weight for each token. The
operator leaves it to the backend how to read only the experts that are used.
"""

from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.decoder_operators import expert_linear

_IMPLEMENTATION = "ptekit"
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def use_expert_operator(model: torch.nn.Module) -> None:
    """Makes a model's experts call the operator, with weights that have a row for each output."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _mix)
    for module in filter(_holds_experts, model.modules()):
        experts: Any = module
        experts.config._experts_implementation = _IMPLEMENTATION
        if experts.is_transposed:
            for name in _PROJECTIONS:
                if hasattr(experts, name):
                    rows = getattr(experts, name).detach().mT.contiguous()
                    setattr(experts, name, torch.nn.Parameter(rows))
            experts.is_transposed = False


def _holds_experts(module: torch.nn.Module) -> bool:
    """Says whether a module has the settings that transformers gives to each user of that hook."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def _mix(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Returns, for each token, the weighted sum of its experts' results."""

    def project(x: Tensor, name: str, is_summed: bool = False) -> Tensor:
        weights = getattr(layer, name)
        return expert_linear(x.to(weights.dtype), weights.flatten(0, 1), top_k_index, len(weights), is_summed)

    def biased(x: Tensor, name: str) -> Tensor:
        return x + getattr(layer, f"{name}_bias")[top_k_index] if layer.has_bias else x

    first = "gate_up_proj" if layer.has_gate else "up_proj"
    activate = layer._apply_gate if layer.has_gate else layer.act_fn
    inner = activate(biased(project(hidden_states, first), first))
    shares = top_k_weights[:, :, None]
    if layer.has_post_expert_norm:
        results = biased(project(inner, "down_proj"), "down_proj")
        normalized = layer._apply_post_expert_norm(results.flatten(0, 1), top_k_index.flatten())
        mixed = (normalized.view(results.shape) * shares).sum(1)
    else:
        # With the shares applied first, the last layer and the sum are one matmul.
        mixed = project(inner * shares, "down_proj", is_summed=True)
        if layer.has_bias:
            mixed = mixed + (layer.down_proj_bias[top_k_index] * shares).sum(1)
    return mixed.to(hidden_states.dtype)
