"""GPTQ and AWQ folders, which hold `qweight`, `qzeros` and `scales` for each layer.

Their own libraries come with GPU kernels to compile. Both pack unsigned fields into 32-bit words from the
lowest bit up, as compressed-tensors does, so that library unpacks them. It subtracts half of their range.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import library_for, unreadable
from ptekit.frontend.sources.models.published.folders import Folder, layers_with
from ptekit.frontend.sources.models.published.shards import Tensors
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor, from_groups

# For each of eight neighbouring outputs, its place in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class _PackedFolder(Folder):
    # For each setting that changes what the tensors mean, the values that can be read.
    readable: dict[str, tuple[Any, ...]]

    def check_settings(self) -> None:
        for key, values in self.readable.items():
            value = self.settings.get(key)
            if value and (value.lower() if isinstance(value, str) else value) not in values:
                raise unreadable(self.name, f"{self.settings['quant_method']} weights with {key}={value}")
        self._library = library_for(self.name, "compressed_tensors.compressors")

    def is_stored_transposed(self, layer: torch.nn.Module) -> bool:
        return isinstance(layer, library_of("hf").Conv1D)

    def fields(self, words: torch.Tensor, bits: int) -> torch.Tensor:
        """Unpacks each row of words into signed integers."""
        shape = (len(words), words.shape[1] * 32 // bits)
        return self._library.unpack_from_int32(words, bits, shape)


class GptqFolder(_PackedFolder):
    readable = {  # noqa: RUF012
        "bits": (2, 3, 4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "rotation": (),
        "adapter": (),
    }

    def unpack(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        version = self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq"
        for layer in layers_with(tensors, "qweight"):
            scales = self.take(tensors, f"{layer}.scales").T
            zero_words = self.take(tensors, f"{layer}.qzeros")
            # A layer may have other bits than the settings give.
            bits = zero_words.shape[1] * 32 // len(scales)
            integers = self.fields(self.take(tensors, f"{layer}.qweight").T, bits)
            zeros = self.fields(zero_words, bits).T.int()
            if version.lower() == "gptq":
                # The first version stores one less than the zero point, which wraps around.
                half = 2 ** (bits - 1)
                zeros = (zeros + half + 1) % (2 * half) - half
            if f"{layer}.g_idx" in tensors or self.settings.get("desc_act"):
                groups = self.take(tensors, f"{layer}.g_idx")
            else:
                size = self.settings["group_size"]
                groups = torch.arange(integers.shape[1]) // (size if size > 0 else integers.shape[1])
            yield f"{layer}.weight", from_groups(f"GPTQ int{bits}", bits, integers, scales, zeros, groups)


class AwqFolder(_PackedFolder):
    readable = {  # noqa: RUF012
        "bits": (4,),
        "version": ("gemm",),
        "format": ("gemm",),
        "checkpoint_format": ("gemm",),
        "pack_dtype": ("int32",),
        "rotation": (),
        "adapter": (),
    }

    def unpack(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        for layer in layers_with(tensors, "qweight"):
            integers = self._by_output(self.take(tensors, f"{layer}.qweight"))
            zeros = self._by_output(self.take(tensors, f"{layer}.qzeros"))
            scales = self.take(tensors, f"{layer}.scales").T
            width = integers.shape[1]
            groups = torch.arange(width) // (width // scales.shape[1])
            yield f"{layer}.weight", from_groups("AWQ int4", 4, integers, scales, zeros, groups)

    def _by_output(self, words: torch.Tensor) -> torch.Tensor:
        """Unpacks words into a matrix with a row for each of the layer's outputs."""
        return self.fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
