"""Completes the config that transformers makes from a GGUF file's metadata.

transformers skips any key that it does not know, such as the scaling of rotary angles, and its model then
differs from llama.cpp's. Here each such key is applied or refused.
"""

from collections.abc import Mapping
from typing import Any

from ptekit.frontend.sources.models.published.checkpoint import unreadable

# The config's attribute for each key that transformers reads for only some architectures.
_ATTRIBUTES = {
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "use_parallel_residual": "use_parallel_residual",
    "vocab_size": "vocab_size",
}
# If the config lacks one of these, it has no effect, or the shapes of the weights show the difference.
_SHAPES = ("context_length", "feed_forward_length", "attention.head_count_kv", "tensor_data_layout")
_ROPE_KEYS = (
    *("rope.dimension_count", "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned"),
)


def complete_config(
    name: str, config: Any, settings: Mapping[str, Any], rope_factors: list[float] | None
) -> None:
    """Changes the config in place. `settings` has the architecture's metadata, without its prefix."""
    from transformers.integrations import GGUF_CONFIG_MAPPING

    mapping = GGUF_CONFIG_MAPPING.get(config.model_type.removesuffix("_text"), {})
    for key, value in settings.items():
        if key in _ATTRIBUTES and not mapping.get(key):
            _set(name, config, key, value)
        elif not mapping.get(key) and key not in (*_SHAPES, *_ROPE_KEYS):
            raise unreadable(name, f"the setting {key}={value}")
    head = _head_size(config)
    if settings.get("attention.key_length", head) != settings.get("attention.value_length", head):
        raise unreadable(name, "keys and values of different lengths")
    # The file does not hold this scale. The config's default is right only where it is the usual one.
    if getattr(config, "query_pre_attn_scalar", head) != head:
        raise unreadable(name, "attention whose scale is not in the file")
    if getattr(config, "rope_parameters", None):
        _complete_rope(name, config, settings, rope_factors)


def _head_size(config: Any) -> int | None:
    heads = getattr(config, "num_attention_heads", None)
    return getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else None)


def _set(name: str, config: Any, key: str, value: Any) -> None:
    attribute = _ATTRIBUTES[key]
    if attribute == "sliding_window" and not 0 < value < config.max_position_embeddings:
        return
    if attribute != "head_dim" and not hasattr(config, attribute):
        raise unreadable(name, f"the setting {key}={value}")
    setattr(config, attribute, value)


def _complete_rope(name: str, config: Any, settings: Mapping[str, Any], factors: list[float] | None) -> None:
    # A model with a sliding window may have other angles there. llama.cpp scales only those of the rest.
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    sliding = config.rope_parameters.get("sliding_attention", rope)
    sliding["rope_theta"] = settings.get("rope.freq_base_swa", sliding["rope_theta"])
    rope["rope_theta"] = settings.get("rope.freq_base", rope["rope_theta"])
    head = _head_size(config)
    if head and "rope.dimension_count" in settings:
        share = settings["rope.dimension_count"] / head
        if "partial_rotary_factor" in rope:
            rope["partial_rotary_factor"] = share
        elif share != 1:
            raise unreadable(name, "rotary angles for only a part of each head")

    scaling = settings.get("rope.scaling.type", "linear" if "rope.scaling.factor" in settings else "none")
    if scaling not in ("none", "linear", "yarn") or (factors and scaling != "none"):
        raise unreadable(name, f"the setting rope.scaling.type={scaling}")
    context = config.max_position_embeddings
    if factors:
        # This kind of angles divides each frequency by a factor of its own.
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        rope |= {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
    elif scaling != "none":
        rope |= {"rope_type": scaling, "factor": settings["rope.scaling.factor"]}
    if scaling == "yarn":
        trained = settings.get("rope.scaling.original_context_length", context)
        rope["original_max_position_embeddings"] = trained
