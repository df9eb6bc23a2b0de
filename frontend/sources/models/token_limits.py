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


def stretches_positions(config: Any) -> bool:
    """Says whether a model goes on past its positions, by scaling its rotary angles to the text's length."""
    settings = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer = [each for each in settings.values() if isinstance(each, dict)] or [settings]
    return any("dynamic" in each.get("rope_type", "") for each in by_layer)
