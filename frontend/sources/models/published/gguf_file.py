"""A GGUF file, as llama.cpp writes it."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.lazy_tensor import set_aside
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.frontend.patches import PLACE_WEIGHT
from ptekit.frontend.sources.models.checkpoints import LoadResult, load_weights
from ptekit.frontend.sources.models.downloads import optional_file
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import (
    Checkpoint,
    library_for,
    outline_of,
    unreadable,
)
from ptekit.frontend.sources.models.published.gguf_blocks import dequantized, quantized_tensor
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
        self._settings, _ = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file=file)
        self.config = transformers.AutoConfig.for_model(**copy.deepcopy(self._settings))
        self._architecture = architecture = self._metadata["general.architecture"]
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

    def load(self, auto_class: Any, spill: Spill | None) -> Any:
        from transformers.integrations.gguf import is_gguf_arch_supported

        if is_gguf_arch_supported(self._architecture):
            loaded = self._load_natively(auto_class, spill)
        else:
            outline = outline_of(auto_class, self.config)
            weights = self._weights_for(outline, spill)
            loaded = load_weights(type(outline), None, outline.config, torch.float32, state_dict=weights)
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
                yield quantized_tensor(self._read(tensor), tensor.tensor_type)

    def tokenizer(self) -> Any:
        return read_tokenizer(self.name, self._path, self._metadata)

    def _load_natively(self, auto_class: Any, spill: Spill | None) -> LoadResult:
        """Loads an architecture whose weights transformers dequantizes one at a time."""
        place = PLACE_WEIGHT.original()

        def place_aside(model: Any, name: str, weight: torch.Tensor, *others: Any) -> None:
            place(model, name, set_aside(weight, spill), *others)

        folder, file = os.path.split(self._path)
        source = {"gguf_file": file, "quantization_config": library_of("hf").GgufConfig(dequantize=True)}
        with PLACE_WEIGHT.applied(place_aside):
            return load_weights(auto_class, folder, self.config, torch.float32, **source)

    def _weights_for(self, outline: Any, spill: Spill | None) -> dict[str, torch.Tensor]:
        """Has transformers rename and rearrange each tensor. Its own loop would keep them all in memory."""
        from transformers import modeling_gguf_pytorch_utils as loader

        processor = loader.TENSOR_PROCESSORS.get(self._architecture, loader.TensorProcessor)(self._settings)
        names = loader.get_gguf_hf_weights_map(outline, processor)
        # A processor may also put tensors here itself, or fill a part of one.
        weights: dict[str, torch.Tensor] = {}
        parsed = {"config": self._settings, "tensors": weights}

        def add(tensor: Any) -> None:
            floats = dequantized(self._read(tensor), tensor.tensor_type).numpy()
            result = processor.process(
                floats, tensor.name, tensor_key_mapping=names, parsed_parameters=parsed
            )
            if result.name in names:
                weights[names[result.name]] = torch.from_numpy(np.ascontiguousarray(result.weights))

        for tensor in self._tensors.values():
            add(tensor)
            weights |= {name: set_aside(weight, spill) for name, weight in weights.items()}
        return weights

    def _read(self, tensor: Any) -> Any:
        """Returns a copy of a tensor's array. The reader's mapped pages would stay in memory."""
        mapped = tensor.data
        return np.fromfile(self._path, mapped.dtype, mapped.size, offset=tensor.data_offset).reshape(
            mapped.shape
        )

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
