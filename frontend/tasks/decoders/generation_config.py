"""Reads what a file must record of a model's generation config."""

import copy
import json
from typing import Any

# These arguments make `generate` decode as `ptekit run` does by default, whatever the model's config says.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}


def stop_tokens(model: Any) -> list[int]:
    stops = getattr(model.generation_config, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def generation_settings(model: Any) -> dict[str, Any]:
    """Returns the model's generation config as JSON data."""
    config = copy.deepcopy(model.generation_config)
    if isinstance(config.sequence_bias, dict):
        # JSON has no tuples to serve as keys.
        config.sequence_bias = [[list(tokens), bias] for tokens, bias in config.sequence_bias.items()]
    settings = json.loads(config.to_json_string(ignore_metadata=True))
    # Older checkpoints keep these in the model's config.
    for name in ("decoder_start_token_id", "forced_decoder_ids"):
        if settings.get(name) is None:
            settings[name] = getattr(model.config, name, None)
    return {name: value for name, value in settings.items() if value is not None}
