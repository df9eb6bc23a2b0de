"""What a hub says of a model's images and classes, as `ptekit.lower` takes it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# By Pillow's numbers, which transformers keeps.
_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True)
class Card:
    preprocessing: dict[str, Any] | None = None
    labels: list[str] | None = None


def timm_card(timm: Any, module: Any) -> Card:
    config = module.pretrained_cfg
    crop = None if config.get("crop_mode") == "squash" else config.get("crop_pct") or 0.875
    settings = {name: config[name] for name in ("mean", "std", "interpolation") if config.get(name)}
    labels = config.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(at, labels.get(str(at), at)) for at in range(module.num_classes)]
    if not labels and (subset := timm.data.infer_imagenet_subset(module)):
        names = timm.data.ImageNetInfo(subset)
        labels = [names.index_to_description(at) for at in range(names.num_classes())]
    return Card({**settings, "crop": crop}, list(map(str, labels)) if labels else None)


def torchvision_card(weights: Any) -> Card:
    steps, labels = weights.transforms(), weights.meta.get("categories")
    if not hasattr(steps, "mean"):
        return Card({}, labels)
    crop = steps.crop_size[0] / steps.resize_size[0] if hasattr(steps, "crop_size") else None
    method = getattr(getattr(steps, "interpolation", None), "value", "bilinear")
    return Card({"mean": steps.mean, "std": steps.std, "crop": crop, "interpolation": method}, labels)


def transformers_card(transformers: Any, name: str, model: Any) -> Card:
    names = getattr(model.config, "id2label", None) or {}
    labels = [str(names.get(at, at)) for at in range(max(names, default=-1) + 1)]
    are_named = any(not label.startswith("LABEL_") for label in labels)
    preprocessing = None
    if model.main_input_name == "pixel_values":
        # A model need not come with a processor.
        with suppress(OSError, ValueError):
            preprocessing = _steps_of(
                transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
            )
    return Card(preprocessing, labels if are_named else None)


def _steps_of(config: dict[str, Any]) -> dict[str, Any]:
    unit = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0.0, 1.0)
    shortest, crop = (config.get("size") or {}).get("shortest_edge"), None
    if shortest and config.get("do_center_crop"):
        crop = config["crop_size"]["height"] / shortest
    elif shortest and shortest < 384:
        # ConvNeXt's processor, which ResNets use too, stretches from that size on.
        crop = config.get("crop_pct")
    numbers = {
        key: [each / unit for each in (value if isinstance(value, list | tuple) else [value])]
        for key, value in (("mean", mean), ("std", std))
    }
    return {**numbers, "crop": crop, "interpolation": _RESAMPLING[int(config.get("resample") or 2)]}
