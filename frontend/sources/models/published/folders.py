"""A transformers folder, or a hub's model, whose tensors ptekit reads itself."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.lazy_tensor import in_memory, set_aside
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.frontend.sources.models.checkpoints import load_weights
from ptekit.frontend.sources.models.downloads import json_in
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint, outline_of
from ptekit.frontend.sources.models.published.shards import Tensors, open_shards
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor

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

    def unpack(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        """Yields each quantized weight with its name, and removes its parts from `tensors`."""
        return iter(())

    def is_stored_transposed(self, layer: torch.nn.Module) -> bool:
        """Says whether `unpack` gives this layer's weight with its axes swapped."""
        return False

    def quantized_tensors(self) -> Iterator[QuantizedTensor]:
        with open_shards(self.name) as tensors:
            yield from map(itemgetter(1), self.unpack(tensors))

    def load(self, auto_class: Any, spill: Spill | None) -> Any:
        outline = outline_of(auto_class, self.config)
        layers = dict(outline.base_model.named_modules()) | dict(outline.named_modules())
        weights = {}
        with open_shards(self.name, spill) as tensors:
            for name, tensor in self.unpack(tensors):
                layer = layers.get(name.removesuffix(".weight"))
                is_transposed = layer is not None and self.is_stored_transposed(layer)
                floats = tensor.floats.T.contiguous() if is_transposed else tensor.floats
                weights[name] = set_aside(floats, spill)
            weights |= {name: set_aside(tensor, spill) for name, tensor in tensors.items()}
        # Some quantizers save a bias of zeros for a layer that has none.
        empty_biases = {name for name, bias in weights.items() if name.endswith(".bias") and not bias.any()}
        loaded = load_weights(type(outline), None, outline.config, torch.float32, state_dict=weights)
        unused = [name for name in loaded.mismatch.unused if name not in empty_biases]
        if mismatch := replace(loaded.mismatch, unused=unused):
            raise mismatch.error(f"hf:{self.name}", loaded.model)
        if loaded.model.can_generate() and json_in(self.name, "generation_config.json"):
            loaded.model.generation_config = library_of("hf").GenerationConfig.from_pretrained(self.name)
        return loaded.model

    def take(self, tensors: Tensors, name: str) -> torch.Tensor:
        """Removes and returns a part of a quantized weight."""
        if name not in tensors:
            raise UsageError(f"hf:{self.name} lacks {name}, which is part of a quantized weight")
        return in_memory(tensors.pop(name))


def layers_with(tensors: Tensors, part: str) -> list[str]:
    """Lists the layers that have a tensor of this name."""
    return [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]
