"""Loads a checkpoint into a model, and finds the weights in which the two differ.

transformers and timm fill a missing weight with random numbers and skip one that they have no place for.
They only log that, and the result would be another model than the user's.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.patches import LOAD_STATE_DICT
from ptekit.frontend.sources.models.transformers_calls import example_inputs, main_input

# DistributedDataParallel and torch.compile put these into the names of the weights that they wrap.
_WRAPPERS = (r"^(?:module\.|_orig_mod\.)+", r"_orig_mod\.")
# Inference reads none of these, so either side may lack them.
_FOR_TRAINING = re.compile(r"(^|\.)(num_batches_tracked$|masked_spec_embed$|mask_token$|AuxLogits\.)")
# Earlier versions of transformers saved these buffers, which it now computes.
_COMPUTED = re.compile(
    r"\.(masked_bias|causal_mask|inv_freq|position_ids|token_type_ids|relative_position_index|attn_mask"
    r"|_float_tensor|version|(attn|attention|crossattention)\.bias|embed_positions\.weights?)$"
)
# Pre-training leaves these heads in the checkpoints of models that have no more use for them.
_PRETRAINING_HEAD = re.compile(
    r"(^|\.)(pooler|pooler_activation|cls\.predictions|cls\.seq_relationship)\."
    r"|^(lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|vocab_transform|vocab_layer_norm"
    r"|vocab_projector|discriminator_predictions|generator_predictions|generator_lm_head|quantizer|project_q"
    r"|project_hid)\."
)
STATE_DICT_ADVICE = "it holds weights and no model. Build the model, and call its load_state_dict"
_NAMES_LISTED = 3
_FOR_TEXT_GENERATION = "which cannot be read for this export: give --task text-generation"


@dataclass(frozen=True)
class Mismatch:
    """The names of the weights in which a checkpoint and a model differ."""

    missing: Sequence[str] = ()
    # Each name is followed by the checkpoint's shape and the model's.
    reshaped: Sequence[str] = ()
    unused: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.missing or self.reshaped or self.unused)

    def error(self, checkpoint: str, model: torch.nn.Module) -> UsageError:
        causes = {
            "it has no weights for": self.missing,
            "it has another shape for": self.reshaped,
            "the model has no place for": self.unused,
        }
        lines = [f"  {cause} {_listed(names)}" for cause, names in causes.items() if names]
        return UsageError("\n".join([f"{checkpoint} does not fit {type(model).__name__}:", *lines]))


@dataclass(frozen=True)
class LoadResult:
    """A transformers model, and how well its checkpoint fitted."""

    model: Any
    mismatch: Mismatch
    # The checkpoint's weights for whole parts that this class lacks, such as another class's head.
    other_parts: Sequence[str]

    @property
    def other_heads(self) -> list[str]:
        """The weights in `other_parts` that are not left over from pre-training, and so may matter."""
        return [name for name in self.other_parts if not _PRETRAINING_HEAD.search(name)]


def has_adapter(name: str) -> bool:
    """Says whether a folder or a hub's model has a PEFT adapter, in the way that transformers finds one."""
    from transformers.utils import find_adapter_config_file

    return find_adapter_config_file(name) is not None


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not os.path.isdir(name)


def refuse_gguf_or_adapter(name: str) -> None:
    if is_gguf(name):
        raise UsageError(f"hf:{name} is a GGUF file, {_FOR_TEXT_GENERATION}")
    if has_adapter(name):
        raise UsageError(
            f"hf:{name} holds a PEFT adapter, {_FOR_TEXT_GENERATION}, or save it after merge_and_unload()"
        )


def quantization_settings(config: Any) -> dict[str, Any]:
    """Returns the `quantization_config` of a checkpoint's config, which is empty for floats."""
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})


def load_transformers(model_class: Any, name: str, config: Any, dtype: torch.dtype) -> LoadResult:
    """Loads a checkpoint into a transformers class, and reports the weights that do not match."""
    refuse_gguf_or_adapter(name)
    settings = quantization_settings(config)
    # torchao's layers can be traced as they are. transformers would ignore a scheme that it does not know.
    if settings and (method := settings.get("quant_method", "an unnamed scheme")) != "torchao":
        raise UsageError(f"hf:{name} is quantized by {method}, {_FOR_TEXT_GENERATION}, or use its original")
    return load_weights(model_class, name, config, dtype)


def load_weights(
    model_class: Any, name: str | None, config: Any, dtype: torch.dtype, **source: Any
) -> LoadResult:
    """Calls `from_pretrained`. `source` has its arguments for other weights, such as a `state_dict`."""
    model, report = model_class.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        key_mapping=dict.fromkeys(_WRAPPERS, ""),
        # transformers' own error would not name the weights whose shapes differ.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        **source,
    )
    missing = sorted(key for key in report["missing_keys"] if not _FOR_TRAINING.search(key))
    lacks_only_poolers = bool(missing) and all(".pooler." in f".{key}" for key in missing)
    if lacks_only_poolers:
        runs_without = _drop_poolers(model, missing)
        if runs_without:
            missing = []
    reshaped = [_with_shapes(key, saved, needed) for key, saved, needed in sorted(report["mismatched_keys"])]
    extra = sorted(key for key in report["unexpected_keys"] if not _is_bookkeeping(key, model))
    unused = [key for key in extra if _is_in_existing_part(key, model) and not _PRETRAINING_HEAD.search(key)]
    other_parts = [key for key in extra if key not in unused]
    return LoadResult(model, Mismatch(missing, reshaped, unused), other_parts)


def _is_bookkeeping(key: str, model: Any) -> bool:
    """Says whether a saved tensor is only for training, or is a buffer that the model computes."""
    if _FOR_TRAINING.search(key) or _COMPUTED.search(key):
        return True
    buffers = dict(model.named_buffers())
    prefix = f"{model.base_model_prefix}."
    return key.removeprefix(prefix) in buffers or prefix + key.removeprefix(prefix) in buffers


def _is_in_existing_part(key: str, model: Any) -> bool:
    """Says whether a weight belongs in a part that the model has, as a further layer or a bias does."""
    parts = {name for owner in (model, model.base_model) for name, _ in owner.named_children()}
    return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in parts


class _NoPooler(torch.nn.Module):
    """Replaces a pooler that has no weights. transformers leaves an output out if it is None."""

    def forward(self, *_: torch.Tensor) -> None:
        return None


@torch.no_grad()
def _drop_poolers(model: Any, keys: Sequence[str]) -> bool:
    """Removes the poolers that these weights belong to, and says whether the model runs without them."""
    paths = {key[: key.rindex("pooler.")] + "pooler" for key in keys}
    for path in paths:
        names = {f"{path}.{name}" for name in model.get_submodule(path).state_dict()}
        if not names <= set(keys):
            # The checkpoint has the rest of this pooler, so it is damaged.
            return False
        model.set_submodule(path, _NoPooler())
    try:
        model(**example_inputs(model, main_input(model)))
    except (AttributeError, IndexError, TypeError, ValueError):
        return False
    return True


@contextmanager
def checking_timm(name: str) -> Iterator[None]:
    """Checks each state dict that timm loads within the block. timm has no way to ask what it skipped."""
    load = LOAD_STATE_DICT.original()
    # For the names in its own registry, timm knows which of the original authors' weights are unused.
    is_registered = ":" not in name

    def checked(model: torch.nn.Module, weights: Mapping[str, Any], strict: bool = True) -> Any:
        weights = {_without_wrappers(key): weight for key, weight in weights.items()}
        reshaped = [
            _with_shapes(key, weights[key].shape, needed.shape)
            for key, needed in model.state_dict().items()
            if key in weights and weights[key].shape != needed.shape
        ]
        if reshaped:
            raise Mismatch(reshaped=reshaped).error(f"timm:{name}", model)
        result = load(model, weights, strict=False)
        missing = [key for key in result.missing_keys if not _FOR_TRAINING.search(key)]
        if not strict and not getattr(model, "num_classes", 0):
            # Some backbones were trained with no last norm. timm gives them one that scales by 1.
            missing = [key for key in missing if not key.startswith("head.norm.")]
        unused = [key for key in result.unexpected_keys if not _FOR_TRAINING.search(key)]
        if is_registered and not strict:
            unused = []
        if mismatch := Mismatch(missing, unused=unused):
            raise mismatch.error(f"timm:{name}", model)
        return result

    with LOAD_STATE_DICT.applied(checked):
        yield


def _without_wrappers(key: str) -> str:
    return re.sub("|".join(_WRAPPERS), "", key)


def _with_shapes(key: str, saved: Sequence[int], needed: Sequence[int]) -> str:
    return f"{key} ({list(saved)}, where the model has {list(needed)})"


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_NAMES_LISTED])
    return f"{listed} and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else listed
