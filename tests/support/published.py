"""Writes small models in the formats that people publish. Each writer returns the model that was stored."""

import copy
import json

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from ptekit.tests.support.decoders import saved, small

LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "tie_word_embeddings": True}


def llama(**settings):
    return small("llama", **LLAMA | settings)


def edit_json(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def _words(fields, bits):
    """Packs each row of unsigned integers into int32 words, starting with the lowest bit."""
    stream = fields.numpy()[..., None] >> np.arange(bits) & 1
    packed = np.packbits(stream.reshape(len(fields), -1).astype(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def _round_layers(model, folder, settings, pack):
    """Puts the layers on random grids. `pack` gets a layer's integers, zero points and columns' groups."""
    saved(model, folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    levels = 2 ** settings["bits"]
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear | Conv1D) or name == "lm_head":
            continue
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        rows, width = weight.shape
        order = torch.randperm(width) if settings.get("desc_act") else torch.arange(width)
        groups = order // (settings["group_size"] if settings["group_size"] > 0 else width)
        shape = (rows, int(groups.max()) + 1)
        scales = ((1 + torch.rand(shape)) / levels).half()
        zeros = torch.full(shape, levels // 2) if settings.get("sym") else torch.randint(1, levels, shape)
        integers = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, levels - 1)
        weight.copy_((integers - zeros[:, groups]) * scales[:, groups].float())
        del tensors[f"{name}.weight"]
        parts = {**pack(integers, zeros, groups), "scales": scales.T}
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def gptq(model, folder, **settings):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True} | settings
    offset = 0 if settings.get("checkpoint_format") == "gptq_v2" else 1

    def pack(integers, zeros, groups):
        bits = settings["bits"]
        parts = {"qweight": _words(integers, bits).T, "qzeros": _words(zeros.T - offset, bits)}
        return {**parts, "g_idx": groups.int()}

    return _round_layers(model, folder, settings, pack)


def awq(model, folder):
    def interleaved(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def pack(integers, zeros, _groups):
        return {"qweight": interleaved(integers), "qzeros": interleaved(zeros)}

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return _round_layers(model, folder, settings, pack)


def compressed(model, folder, schemes):
    """`schemes` has the arguments of a QuantizationScheme, by the target that it is for."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    stored = copy.deepcopy(model)
    groups = {target: {"targets": [target], **scheme} for target, scheme in schemes.items()}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(stored, config)
    for name, layer in stored.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weights = layer.quantization_scheme.weights
        blocks = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
        scales, zeros = calculate_qparams(blocks.amin(2), blocks.amax(2), weights)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
        rounded = quantization.fake_quantize(layer.weight.data, scales, zeros, weights)
        model.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(stored)
    compressor.compress_model(stored)
    saved(stored, folder)
    compressor.update_config(folder)
    return model


def torchao(model, folder, config):
    saved(model, folder / "float")
    settings = transformers.TorchAoConfig(config)
    stored = type(model).from_pretrained(folder / "float", quantization_config=settings)
    saved(stored, folder)
    for name, weight in stored.named_parameters():
        model.get_parameter(name).data = weight.dequantize().data
    return model


def adapter(model, base, folder, **settings):
    """Saves a LoRA adapter of the model in the folder `base`. The result has the adapter unmerged."""
    import peft

    model.name_or_path = str(base)
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    adapted.save_pretrained(folder)
    return adapted.eval()


def gguf_file(model, path, kind="Q4_0", metadata=None, tensors=None):
    """Writes a Llama as llama.cpp's converter does, with a vocabulary of characters and two merges."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    tokens = ["<pad>", "<s>", "</s>", "<|im_end|>", "ab", "12", "Ġ", *map(chr, range(33, 122))]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if len(token) > 2 else 1 for token in tokens])
    writer.add_token_merges(["a b", "1 2"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    for key, value in ({"tokenizer.ggml.pre": "gpt-2"} | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored_as = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        blocks = gguf.quantize(weight.data.numpy(), stored_as)
        weight.data = torch.from_numpy(gguf.dequantize(blocks, stored_as))
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring rows, where transformers rotates the two halves of a head.
            halves = blocks.reshape(-1, 2, config.head_dim // 2, blocks.shape[-1])
            blocks = halves.swapaxes(1, 2).reshape(blocks.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), blocks, raw_dtype=stored_as)
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
