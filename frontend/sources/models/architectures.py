"""Chooses the transformers class for a checkpoint, when no task asks for one."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.checkpoints import LoadResult, load_transformers

_PRETRAINING_CLASSES = ("ForMaskedLM", "ForPreTraining")


def declared_class(transformers: Any, name: str, config: Any) -> Any | None:
    """Returns the class that the config names, or None if it names none."""
    if not config.architectures:
        return None
    declared = config.architectures[0]
    if hasattr(transformers, declared):
        return getattr(transformers, declared)
    # Two classes have been renamed since checkpoints were saved: T5WithLMHeadModel and LLaMAForCausalLM.
    renamed = declared.replace("WithLMHeadModel", "ForConditionalGeneration").replace("LLaMA", "Llama")
    if hasattr(transformers, renamed):
        return getattr(transformers, renamed)
    raise UsageError(
        f"hf:{name} is a {declared}, which is not a class of transformers. Build it in a FILE.py:FUNCTION, "
        f"or name one of these under `architectures` in its config.json: {', '.join(_class_names(config))}"
    )


def load_with_head(transformers: Any, name: str, config: Any, dtype: torch.dtype) -> Any:
    """Loads a checkpoint with its head."""
    model_class = declared_class(transformers, name, config)
    if model_class is None:
        return _best_fitting(transformers, name, config, dtype)
    loaded = load_transformers(model_class, name, config, dtype)
    if loaded.mismatch.missing and loaded.other_parts and model_class.__name__.endswith(_PRETRAINING_CLASSES):
        # Embedders such as all-mpnet-base-v2 are base models whose config still names the pre-training class.
        base = load_transformers(transformers.AutoModel, name, config, dtype)
        if not base.mismatch and not base.other_parts:
            return base.model
    if not _fits(loaded):
        raise _refusal(name, loaded)
    return loaded.model


def _best_fitting(transformers: Any, name: str, config: Any, dtype: torch.dtype) -> Any:
    """Tries each class of the family, and returns the model that leaves the fewest weights unused."""
    base = load_transformers(transformers.AutoModel, name, config, dtype)
    left_out: dict[str, int] = {}
    for class_name in _class_names(config):
        # A multiple-choice model has the weights of a classifier with one label, and computes the same.
        if class_name == type(base.model).__name__ or class_name.endswith("ForMultipleChoice"):
            continue
        try:
            loaded = load_transformers(getattr(transformers, class_name), name, config, dtype)
        except (AssertionError, AttributeError, ValueError):
            # The class does not take this config.
            continue
        if _fits(loaded):
            left_out[class_name] = len(loaded.other_parts)
    if not left_out:
        if not _fits(base):
            raise _refusal(name, base)
        return base.model
    fewest = min(left_out.values())
    best = [class_name for class_name, count in left_out.items() if count == fewest]
    if len(best) == 2 and any(class_name.endswith("ForMaskedLM") for class_name in best):
        # An encoder's family has a causal class with the same weights.
        is_masked = not getattr(config, "is_decoder", False)
        best = [class_name for class_name in best if class_name.endswith("ForMaskedLM") == is_masked]
    if len(best) > 1:
        raise UsageError(
            f"the weights of hf:{name} fit {' and '.join(best)}: "
            "name one of them under `architectures` in its config.json"
        )
    return load_transformers(getattr(transformers, best[0]), name, config, dtype).model


def _class_names(config: Any) -> list[str]:
    """Lists the classes that transformers' Auto classes have for the config's family."""
    tables = vars(import_module("transformers.models.auto.modeling_auto"))
    names: set[str] = set()
    for title, table in tables.items():
        if title.startswith("MODEL_") and title.endswith("_MAPPING_NAMES"):
            entry = table.get(config.model_type, ())
            names.update([entry] if isinstance(entry, str) else entry)
    return sorted(names)


def _fits(loaded: LoadResult) -> bool:
    return not loaded.mismatch and not loaded.other_heads


def _refusal(name: str, loaded: LoadResult) -> UsageError:
    mismatch = replace(loaded.mismatch, unused=[*loaded.mismatch.unused, *loaded.other_heads])
    return mismatch.error(f"hf:{name}", loaded.model)
