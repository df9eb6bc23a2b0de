"""Finds how many tokens a transformers model can take."""

from typing import Any

from ptekit.frontend.sources.models.task_model import position_limit


def token_limit(model: Any) -> int | None:
    """Returns the most tokens that a model takes. RoBERTa's positions start beyond its padding token."""
    limit = position_limit(model.config)
    if limit is None:
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return limit if padding_index is None else limit - padding_index - 1
