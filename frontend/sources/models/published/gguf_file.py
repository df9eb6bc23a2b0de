"""A GGUF file, as llama.cpp writes it."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.checkpoints import load_weights
from ptekit.frontend.sources.models.downloads import optional_file
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint, library_for, unreadable
from ptekit.frontend.sources.models.published.gguf_blocks import quantized_tensor
from ptekit.frontend.sources.models.published.gguf_settings import complete_config
from ptekit.frontend.sources.models.published.gguf_tokenizer import TOKENS, read_tokenizer, stop_tokens
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# This tensor is a setting: it divides each rotary frequency, as in Llama 3.
_ROPE_FACTORS = "rope_freqs.weight"


class GgufFile(Checkpoint):
    """Has transformers build the model, and refuses a file of which that would leave out a part."""

    def __init__(self, name: str) -> None:
        from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, read_gguf_metadata

        self.name = name
        gguf = library_for(name, "gguf")
        library_for(name, "accelerate")
        self._path = _path_of(name)
        self._metadata, _ = read_gguf_metadata(self._path, [TOKENS])
        if self._metadata.get("split.count", 1) > 1:
            raise unreadable(name, "its tensors in several files", "Join them: llama-gguf-split --merge")
        if (kind := self._metadata.get("general.type", "model")) != "model":
            raise unreadable(name, f"the type {kind}")
        try:
            self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(self._path).tensors}
        except ValueError as error:
            raise UsageError(f"hf:{name} is cut short, damaged or newer than gguf: {error}") from error

        folder, file = os.path.split(self._path)
        transformers = library_of("hf")
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file=file)
        self.config = transformers.AutoConfig.for_model(**settings)
        architecture = self._metadata["general.architecture"]
        # For these architectures, transformers reads every key.
        if architecture not in GGUF_CONFIG_ARCHS:
            prefix = f"{architecture}."
            own = {
                key.removeprefix(prefix): self._metadata[key]
                for key in self._metadata
                if key.startswith(prefix)
            }
            factors = self._tensors.pop(_ROPE_FACTORS, None)
            complete_config(name, self.config, own, None if factors is None else factors.data.tolist())

    def load(self, auto_class: Any) -> Any:
        folder, file = os.path.split(self._path)
        dequantized = library_of("hf").GgufConfig(dequantize=True)
        loaded = load_weights(
            auto_class, folder, self.config, torch.float32, gguf_file=file, quantization_config=dequantized
        )
        model = loaded.model
        if loaded.mismatch:
            raise loaded.mismatch.error(f"hf:{self.name}", model)
        self._require_all_tensors_used(model)
        if stops := stop_tokens(self._metadata):
            model.generation_config.eos_token_id = stops
        return model

    def quantized_tensors(self) -> Iterator[QuantizedTensor]:
        for tensor in self._tensors.values():
            if tensor.tensor_type.name not in _FLOAT_TYPES:
                yield quantized_tensor(tensor.data, tensor.tensor_type)

    def tokenizer(self) -> Any:
        return read_tokenizer(self.name, self._path, self._metadata)

    def _require_all_tensors_used(self, model: Any) -> None:
        """Counts the elements on both sides, since transformers drops a tensor that it has no name for."""
        weights = model.state_dict()
        held = sum(weight.numel() for weight in weights.values())
        if "output.weight" not in self._tensors and model.get_output_embeddings() is not None:
            held -= model.get_output_embeddings().weight.numel()
        # Blocks after the model's last layer predict further tokens, for speculative decoding.
        layers = self.config.num_hidden_layers
        sizes = {
            name: int(tensor.n_elements)
            for name, tensor in self._tensors.items()
            if not (name.startswith("blk.") and int(name.split(".")[1]) >= layers)
        }
        if (excess := sum(sizes.values()) - held) > 0:
            raise UsageError(
                f"hf:{self.name} does not fit {type(model).__name__}: "
                f"the model has no place for {excess:,} of its values, such as a bias or rotary factors"
            )


def _path_of(name: str) -> str:
    """Finds a local file, or downloads the one that OWNER/REPOSITORY/FILE names."""
    if os.path.isfile(name):
        return os.path.abspath(name)
    parts = name.split("/", 2)
    is_on_hub = len(parts) == 3 and parts[0] and not os.path.exists(parts[0])
    path = optional_file("/".join(parts[:2]), parts[2]) if is_on_hub else None
    if path is None:
        raise UsageError(f"there is no file {name}")
    return path
