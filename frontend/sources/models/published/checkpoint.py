"""What a task may ask of a published checkpoint, whatever its format."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor


class Checkpoint(ABC):
    """A checkpoint of a transformers model. Opening one refuses all that its settings alone rule out."""

    # The hub's name or the path.
    name: str
    # The config of the dequantized model.
    config: Any
    # What the report says of the checkpoint as a whole.
    remarks: Sequence[str] = ()

    @abstractmethod
    def load(self, auto_class: Any, spill: Spill | None) -> Any:
        """Returns the model in float32. With a `spill`, its large weights are lazy, and wait in files."""

    @abstractmethod
    def quantized_tensors(self) -> Iterator[QuantizedTensor]:
        """Reads the quantized tensors, one at a time."""

    def tokenizer(self) -> Any:
        """Returns the tokenizer, or else the hub's name or the folder that has it."""
        return self.name


def outline_of(auto_class: Any, config: Any) -> Any:
    """Builds a model with no storage for its weights."""
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)


def library_for(name: str, module: str) -> Any:
    """Imports a module of the library that reads a checkpoint."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise UsageError(f"hf:{name} needs {package}: install ptekit with its `models` extra") from error


def unreadable(name: str, feature: str, advice: str = "Export the model that it was made from") -> UsageError:
    """Returns the error for a checkpoint with a feature that ptekit would otherwise leave out."""
    return UsageError(f"hf:{name} has {feature}, which ptekit does not read. {advice}")
