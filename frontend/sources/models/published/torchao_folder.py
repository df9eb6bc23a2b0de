"""Folders that transformers saved from a model that torchao had quantized."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from ptekit.frontend.sources.models.published.checkpoint import library_for, unreadable
from ptekit.frontend.sources.models.published.folders import FLOAT_ACTIVATIONS, Folder
from ptekit.frontend.sources.models.published.shards import Tensors
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor, from_groups

_INTEGER_CLASSES = ("IntxUnpackedToInt8Tensor", "Int8Tensor")
# These configs lay a weight out for one GPU kernel, and their tensors cannot dequantize themselves.
_GPU_CONFIGS = ("Int4WeightOnlyConfig", "Float8DynamicActivationInt4WeightConfig")


class TorchaoFolder(Folder):
    def check_settings(self) -> None:
        # A config may be nested in one for each layer.
        configs = json.dumps(self.settings.get("quant_type"))
        for config in _GPU_CONFIGS:
            if f'"{config}"' in configs:
                advice = "Quantize with IntxWeightOnlyConfig, or export the model that it was made from"
                raise unreadable(self.name, f"weights of torchao's {config}", advice)
        if "Activation" in configs:
            self.remarks = [FLOAT_ACTIVATIONS]
        # Importing the library also lets `torch.load` rebuild its tensors.
        self._library = library_for(self.name, "torchao.prototype.safetensors.safetensors_support")

    def unpack(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        for name in json.loads(tensors.metadata.get("tensor_names", "[]")):
            if name not in tensors:
                yield from self._rebuilt(name, tensors)
        # A .bin holds whole tensors.
        for name, stored in list(tensors.data.items()):
            if type(stored).__module__.startswith("torchao."):
                yield name, self._dequantized(name, tensors.pop(name))

    def _rebuilt(self, name: str, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        """Has the library join one weight's parts. It yields nothing if some are missing."""
        layer, _, attribute = name.rpartition(".")
        names = [part for part in tensors if part.startswith(f"{layer}._{attribute}_")]
        parts = {part: self.take(tensors, part) for part in names}
        metadata = {"tensor_names": json.dumps([name]), name: tensors.metadata[name]}
        rebuilt, _ = self._library.unflatten_tensor_state_dict(parts, metadata)
        if name in rebuilt:
            yield name, self._dequantized(name, rebuilt[name])

    def _dequantized(self, name: str, weight: Any) -> QuantizedTensor:
        kind = type(weight).__name__
        if kind not in (*_INTEGER_CLASSES, "Float8Tensor"):
            raise unreadable(self.name, f"torchao's {kind} for {name}")
        if getattr(weight, "act_pre_scale", None) is not None:
            raise unreadable(self.name, f"an act_pre_scale for {name}")
        scheme = f"torchao {kind}"
        if kind not in _INTEGER_CLASSES or weight.dim() != 2:
            return QuantizedTensor(scheme, weight.dequantize(torch.float32))
        rows, width = weight.shape
        block_rows, block_width = weight.block_size

        def by_row(per_block: torch.Tensor) -> torch.Tensor:
            return per_block.reshape(rows // block_rows, -1).repeat_interleave(block_rows, dim=0)

        scales = by_row(weight.scale)
        zeros = torch.zeros_like(scales) if weight.zero_point is None else by_row(weight.zero_point)
        # All integers are stored in 8 bits. Packing finds those that fit in 4.
        return from_groups(scheme, 8, weight.qdata, scales, zeros, torch.arange(width) // block_width)
