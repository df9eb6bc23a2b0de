"""Folders of compressed-tensors, as llm-compressor writes them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from ptekit.frontend.sources.models.published.checkpoint import library_for, unreadable
from ptekit.frontend.sources.models.published.folders import FLOAT_ACTIVATIONS, Folder, layers_with
from ptekit.frontend.sources.models.published.shards import Tensors
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor, from_groups

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# These tensors serve only to round activations and the KV cache.
_FOR_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)


class CompressedFolder(Folder):
    def check_settings(self) -> None:
        settings = self.settings
        if settings.get("transform_config"):
            raise unreadable(self.name, "a transform_config, with rotations of its activations")
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unreadable(self.name, f"weights in the format {sparsity}")
        groups = copy.deepcopy(list((settings.get("config_groups") or {}).values()))
        rounded = [group.get("input_activations") or group.get("output_activations") for group in groups]
        if any(rounded) or settings.get("kv_cache_scheme"):
            self.remarks = [FLOAT_ACTIVATIONS]

        self._compressors = library_for(self.name, "compressed_tensors.compressors")
        self._matching = library_for(self.name, "compressed_tensors.utils.match")
        scheme_class = library_for(self.name, "compressed_tensors.quantization").QuantizationScheme
        # The scheme of each target, which is a layer's name, a pattern or a class.
        self._schemes: dict[str, Any] = {}
        for group in groups:
            if not group.get("weights"):
                continue
            layout = group.get("format") or settings.get("format")
            if layout not in _FORMATS:
                raise unreadable(self.name, f"weights in the format {layout}")
            # The library no longer accepts reordered groups, which `weight_g_idx` describes in full.
            group["weights"].pop("actorder", None)
            scheme = scheme_class(targets=group["targets"], weights=group["weights"], format=layout)
            self._schemes |= dict.fromkeys(group["targets"], scheme)

    def unpack(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedTensor]]:
        for name in [name for name in tensors if name.rpartition(".")[2] in _FOR_ACTIVATIONS]:
            del tensors[name]
        for layer in layers_with(tensors, "weight_scale"):
            scheme = self._scheme_of(layer, tensors)
            is_on_grid = scheme.weights.type == "int" and scheme.weights.strategy != "block"
            read = self._from_integers if is_on_grid else self._decompressed
            yield f"{layer}.weight", read(layer, scheme, tensors)

    def _scheme_of(self, layer: str, tensors: Tensors) -> Any:
        # A target may be a class, which a checkpoint does not record. A table has a row for each token.
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", None)
        is_table = "embed" in layer or layer.endswith("wte")
        is_table = is_table and len(tensors[f"{layer}.weight_scale"]) in (vocabulary, 1)
        module = (torch.nn.Embedding if is_table else torch.nn.Linear)(1, 1, device="meta")
        targets = self._matching.match_targets(layer, module, self._schemes)
        if not targets:
            raise unreadable(self.name, f"a quantized layer that no group of its config names, {layer}")
        return self._schemes[targets[0]]

    def _from_integers(self, layer: str, scheme: Any, tensors: Tensors) -> QuantizedTensor:
        bits = scheme.weights.num_bits
        unpack = self._compressors.unpack_from_int32
        scales = self.take(tensors, f"{layer}.weight_scale")
        if scheme.format == "pack-quantized":
            shape = self.take(tensors, f"{layer}.weight_shape").tolist()
            integers = unpack(self.take(tensors, f"{layer}.weight_packed"), bits, shape)
        else:
            integers = self.take(tensors, f"{layer}.weight")
        rows, width = integers.shape
        scales = scales.reshape(-1, 1).expand(rows, 1) if scales.dim() < 2 else scales
        if scheme.weights.symmetric:
            zeros = tensors.pop(f"{layer}.weight_zero_point", torch.zeros(1))
        else:
            zeros = self.take(tensors, f"{layer}.weight_zero_point")
        if zeros.dtype == torch.int32 and zeros.dim() == 2 and len(zeros) < rows:
            zeros = unpack(zeros, bits, scales.shape, packed_dim=0)
        in_turn = torch.arange(width) // (scheme.weights.group_size if scales.shape[1] > 1 else width)
        groups = tensors.pop(f"{layer}.weight_g_idx", in_turn)
        # The library marks the groups as -1 until it has reordered them.
        groups = in_turn if groups.min() < 0 else groups
        name = f"compressed-tensors int{bits}"
        return from_groups(name, bits, integers, scales, zeros.expand_as(scales), groups)

    def _decompressed(self, layer: str, scheme: Any, tensors: Tensors) -> QuantizedTensor:
        compressor = self._compressors.BaseCompressor.get_value_from_registry(scheme.format)
        names = compressor.compression_param_names(scheme)
        parts = {name: self.take(tensors, f"{layer}.{name}") for name in names}
        # The library computes in the dtype of the scales.
        parts["weight_scale"] = parts["weight_scale"].float()
        name = f"compressed-tensors {scheme.weights.type}{scheme.weights.num_bits}"
        return QuantizedTensor(name, compressor.decompress(parts, scheme)["weight"])
