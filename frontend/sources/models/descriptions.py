"""What a manifest says of a model that its program does not show: where it is from, and what it is for."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ptekit.frontend.records.manifest.layout import SourceModel, TokenizerEntry
from ptekit.frontend.records.processing.photos import ReadyDetections
from ptekit.frontend.records.processing.regions import ResizeToPhoto, SemanticMasks
from ptekit.frontend.records.processing.scores import Sigmoid, Softmax, TopK
from ptekit.frontend.records.processing.step import Processing

# A model on the Hugging Face hub has at least one of these files.
_MAIN_FILES = ("config.json", "modules.json", "model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Description:
    source: SourceModel
    task: str | None = None
    processing: Processing = field(default_factory=Processing)
    # The names of each method's first outputs. Any others are named after their place in its result.
    output_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tokenizer: TokenizerEntry | None = None
    dtype: str = "float32"


def describe_timm(module: Any, pretrained: bool) -> Description:
    """Takes the name from timm's own record, since the name that the user gave may hold a path."""
    config = module.pretrained_cfg
    architecture = config.get("architecture")
    is_from_folder = config.get("source") == "local-dir"
    repository = None if is_from_folder else config.get("hf_hub_id")
    name = None if is_from_folder else repository or architecture
    revision = cached_revision(repository) if repository and pretrained else None
    source = SourceModel("timm", name, revision, architecture, has_random_weights=not pretrained)
    return _classifier(source) if module.num_classes else Description(source)


def describe_torchvision(models: Any, name: str, weights: Any, pretrained: bool) -> Description:
    name = name.lower()
    revision = weights.name if pretrained else None
    source = SourceModel("torchvision", name, revision, name, has_random_weights=not pretrained)
    if name in models.list_models(models.detection):
        return Description(source, "object-detection", Processing(after=[ReadyDetections()]))
    if name in models.list_models(models.segmentation):
        processing = Processing(after=[ResizeToPhoto("out"), SemanticMasks()])
        return Description(source, "image-segmentation", processing)
    if name in models.list_models(models.video):
        return replace(_classifier(source), task="video-classification")
    return _classifier(source) if name in models.list_models(models) else Description(source)


def describe_transformers(name: str, model: Any, pretrained: bool) -> Description:
    """Describes a model that is exported with no task. Only a classifier of photos is then ready to use."""
    source = hugging_face_source(name, model.config, pretrained)
    if "ForImageClassification" not in type(model).__name__:
        return Description(source)
    config = model.config
    is_multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return _classifier(source, is_multi_label=is_multi_label)


def hugging_face_source(name: str, config: Any, pretrained: bool) -> SourceModel:
    """Keeps `name` only if the hub has such a model. Otherwise it is a path, or nothing."""
    revision = None if os.path.isdir(name) else cached_revision(name)
    architecture = getattr(config, "model_type", None)
    return SourceModel("hf", name if revision else None, revision, architecture, not pretrained)


def cached_revision(repository: str) -> str | None:
    """Returns the commit from which a model of the Hugging Face hub was loaded, with no network."""
    import huggingface_hub

    # The library refuses a name that no repository can have.
    with suppress(ValueError):
        for file in _MAIN_FILES:
            if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, file), str):
                return Path(path).parent.name
    return None


def _classifier(source: SourceModel, *, is_multi_label: bool = False) -> Description:
    processing = Processing(after=[Sigmoid() if is_multi_label else Softmax(), TopK()])
    return Description(source, "image-classification", processing, output_names={"forward": ["logits"]})
