"""Exports a Hugging Face Llama in int4 with ExecuTorch's Vulkan recipe, which needs the weights renamed."""

import argparse
import json
import os
from pathlib import Path

import torch
from executorch.backends.vulkan.patterns import fusable_patterns
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
from transformers import AutoModelForCausalLM

# The name of each module of a layer in transformers, and its name in ExecuTorch's Llama.
_LAYER_MODULES = {
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def _save_renamed(name: str) -> None:
    """Writes weights.pth and params.json, in ExecuTorch's format, to the current directory."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    modules = {"tok_embeddings": model.model.embed_tokens, "norm": model.model.norm, "output": model.lm_head}
    for number, layer in enumerate(model.model.layers):
        modules |= {f"layers.{number}.{new}": layer.get_submodule(old) for old, new in _LAYER_MODULES.items()}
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


def export(name: str, output: str, group_size: int, fp16: bool) -> None:
    # ExecuTorch searches a checkpoint's whole path for words such as "int8", so the path must be relative.
    os.chdir(Path(output).parent)
    _save_renamed(name)
    # The pinned runtime lacks this operator.
    fusable_patterns.pop("swiglu", None)
    config = LlmConfig()
    config.base.checkpoint = "weights.pth"
    config.base.params = "params.json"
    config.model.use_kv_cache = True
    config.model.use_sdpa_with_kv_cache = True
    config.model.enable_dynamic_shape = True
    config.export.max_seq_length = 128
    config.export.max_context_length = 2048
    config.export.output_name = output
    config.quantization.qmode = "4w"
    config.quantization.group_size = group_size
    config.quantization.embedding_quantize = f"4,{group_size}"
    config.backend.vulkan.enabled = True
    config.backend.vulkan.force_fp16 = fp16
    export_llama(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model on the hub, or the absolute path of its folder")
    parser.add_argument("output")
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--fp16", action="store_true", help="compute in float16")
    export(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
