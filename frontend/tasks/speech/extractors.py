"""Finds a speech model's feature extractor, and reads recordings for it."""

import json
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.sources.models.downloads import optional_file
from ptekit.frontend.sources.models.hubs import library_of, loading_from_hub
from ptekit.frontend.sources.models.task_model import TaskModel

_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_extractor(source: TaskModel, default: Callable[[], Any]) -> Any:
    """Returns the model's feature extractor, or the default if it comes with none."""
    with loading_from_hub("hf", source.name, pretrained=False) as transformers:
        if source.name and any(optional_file(source.name, file) for file in _EXTRACTOR_FILES):
            return transformers.AutoFeatureExtractor.from_pretrained(source.name, trust_remote_code=False)
    return default()


def settings_of(extractor: Any) -> dict[str, Any]:
    """Returns an extractor's settings as JSON data, for a file to record."""
    return json.loads(extractor.to_json_string())


def recorded_extractor(settings: Mapping[str, Any]) -> Any:
    """Makes the extractor again from its settings."""
    transformers = library_of("hf")
    name = str(settings.get("feature_extractor_type"))
    kind = getattr(transformers, name, None) if name.endswith("FeatureExtractor") else None
    if kind is None:
        raise UsageError(f"the file needs the feature extractor {name}, which this transformers lacks")
    try:
        return kind.from_dict(dict(settings))
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot make the file's {name}: {first_line(error)}") from error


def read_samples(recording: Path, extractor: Any) -> np.ndarray:
    """Returns a recording's mono samples at the extractor's rate."""
    if not find_spec("av"):
        raise UsageError("reading a recording needs av: install ptekit with its `models` extra")
    from ptekit.frontend.sources.inputs.audio import read_mono

    return read_mono(recording, extractor.sampling_rate)


def noise(length: int) -> np.ndarray:
    """Returns samples to trace a model on, which are the same each time."""
    return np.random.default_rng(0).uniform(-0.3, 0.3, length).astype(np.float32)
