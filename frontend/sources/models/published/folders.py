"""A transformers folder, or a hub's model, whose tensors ptekit reads itself."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.checkpoints import load_weights
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor

Tensors = dict[str, torch.Tensor]
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
FLOAT_ACTIVATIONS = "activations stay in floats, though the checkpoint would round them"


class Folder(Checkpoint):
    """Loads the dequantized tensors through transformers, which renames, fuses and ties them as usual.

    This class reads floats. Each quantized format has a subclass, whose `settings` are those in the config.
    """

    def __init__(self, name: str, config: Any, settings: dict[str, Any]) -> None:
        self.name = name
        self.settings = settings
        self.config = copy.deepcopy(config)
        for part in (self.config, self.config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        self.check_settings()

    def check_settings(self) -> None:
        """Refuses the variants of the format that `unpack` would get wrong."""

    def unpack(self, tensors: Tensors, metadata: dict[str, str]) -> Iterator[tuple[str, QuantizedTensor]]:
        """Yields each quantized weight with its name, and removes its parts from `tensors`."""
        return iter(())

    def is_stored_transposed(self, layer: torch.nn.Module) -> bool:
        """Says whether `unpack` gives this layer's weight with its axes swapped."""
        return False

    def quantized_tensors(self) -> Iterator[QuantizedTensor]:
        return (tensor for _, tensor in self.unpack(*self._read()))

    def load(self, auto_class: Any) -> Any:
        with torch.device("meta"):
            outline = auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        layers = dict(outline.base_model.named_modules()) | dict(outline.named_modules())
        tensors, metadata = self._read()
        weights = {}
        for name, tensor in self.unpack(tensors, metadata):
            layer = layers.get(name.removesuffix(".weight"))
            is_transposed = layer is not None and self.is_stored_transposed(layer)
            weights[name] = tensor.floats.T.contiguous() if is_transposed else tensor.floats
        weights |= tensors
        loaded = load_weights(type(outline), None, outline.config, torch.float32, state_dict=weights)
        # Some quantizers save a bias of zeros for a layer that has none.
        empty_biases = {name for name, bias in tensors.items() if name.endswith(".bias") and not bias.any()}
        unused = [name for name in loaded.mismatch.unused if name not in empty_biases]
        if mismatch := replace(loaded.mismatch, unused=unused):
            raise mismatch.error(f"hf:{self.name}", loaded.model)
        if loaded.model.can_generate() and json_in(self.name, "generation_config.json"):
            loaded.model.generation_config = library_of("hf").GenerationConfig.from_pretrained(self.name)
        return loaded.model

    def _read(self) -> tuple[Tensors, dict[str, str]]:
        """Maps the tensors of all shards into memory, and returns them with the shards' metadata."""
        import safetensors

        tensors: Tensors = {}
        metadata: dict[str, str] = {}
        for file in self._shards():
            path = optional_file(self.name, file)
            if path is None:
                raise UsageError(f"hf:{self.name} lacks {file}, which its index names")
            if not file.endswith(".safetensors"):
                tensors |= torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                continue
            with safetensors.safe_open(path, framework="pt") as shard:
                tensors |= {name: shard.get_tensor(name) for name in sorted(shard.keys())}
                metadata |= shard.metadata() or {}
        return tensors, metadata

    def _shards(self) -> list[str]:
        for file in WEIGHTS_FILES:
            if optional_file(self.name, file):
                return [file]
            if index := json_in(self.name, f"{file}.index.json"):
                return sorted(set(index["weight_map"].values()))
        raise UsageError(f"hf:{self.name} has no {' or '.join(WEIGHTS_FILES)}, and no index of shards")

    def take(self, tensors: Tensors, name: str) -> torch.Tensor:
        """Removes and returns a part of a quantized weight."""
        if name not in tensors:
            raise UsageError(f"hf:{self.name} lacks {name}, which is part of a quantized weight")
        return tensors.pop(name)


def layers_with(tensors: Tensors, part: str) -> list[str]:
    """Lists the layers that have a tensor of this name."""
    return [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]
