"""Exports a Llama's folder in int4 with stock's recipe for Vulkan, which needs the weights renamed."""

import json
import os
import sys
from pathlib import Path

import torch
from executorch.backends.vulkan.patterns import fusable_patterns
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
from transformers import AutoModelForCausalLM

_IN_A_LAYER = {
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{at}" for at, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def _save_renamed(name: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    modules = {"tok_embeddings": model.model.embed_tokens, "norm": model.model.norm, "output": model.lm_head}
    for number, layer in enumerate(model.model.layers):
        modules |= {f"layers.{number}.{new}": layer.get_submodule(old) for old, new in _IN_A_LAYER.items()}
    torch.save({f"{path}.weight": module.weight.detach() for path, module in modules.items()}, "weights.pth")
    config = model.config
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    Path("params.json").write_text(json.dumps(sizes))


def main(name: str, output: str) -> None:
    # Stock reads a checkpoint's whole path for words such as "int8".
    os.chdir(Path(output).parent)
    _save_renamed(name)
    # The pinned runtime lacks this operator.
    fusable_patterns.pop("swiglu", None)
    config = LlmConfig()
    config.base.checkpoint, config.base.params = "weights.pth", "params.json"
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = config.model.enable_dynamic_shape = True
    config.export.max_seq_length, config.export.max_context_length, config.export.output_name = (
        128,
        2048,
        output,
    )
    config.quantization.qmode, config.quantization.group_size = "4w", 32
    config.quantization.embedding_quantize, config.backend.vulkan.enabled = "4,32", True
    export_llama(config)


if __name__ == "__main__":
    main(*sys.argv[1:])
