"""Every causal language model of transformers, built small, with seeded weights that all matter."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
WINDOW = 12
_MOST_PARAMETERS = 20e6

# Each size is the upper limit for the config settings that are named beside it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size "
    "ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size pronunciation_vocab_size",
    96: "intermediate_size d_ff ffn_dim n_inner d_inner dff dim_ff encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size feed_forward_size",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size ple_embed_dim hidden_size_global adapter_in_dim "
    "adapter_out_dim adapter_input_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank o_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "shared_experts_intermediate_size router_hidden_size global_head_dim",
    16: "head_dim d_head dim_head kv_channels v_head_dim swa_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim indexer_head_dim hidden_size_per_layer_input hc_lowrank "
    "laurel_rank adapter_rank shape_embed_dim pronunciation_embed_dim chunk_size mamba_chunk_size rel_extent",
    WINDOW: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size "
    "local_attention",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim state_size ssm_state_size mamba_d_state mamba_dt_rank "
    "time_step_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads num_key_value_heads num_kv_heads num_query_groups index_n_heads index_num_heads "
    "indexer_n_heads num_attention_heads_per_layer num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads n_groups o_groups "
    "swa_num_key_value_heads zero_expert_num split_ngram_parts heads_per_ngram hc_sinkhorn_iters "
    "L_cycles loop_num_passes",
    1: "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers",
}
_LIMITS = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "num_blocks",
    "num_layers_per_stack",
    "conf_num_hidden_layers",
    "depth",
]
# These settings list layers by their numbers.
_LAYER_LISTS = ("mlp_only_layers", "moe_layers", "hybrid_layer_ids", "index_layers", "cross_attention_layers")

_MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
# What limits cannot give: sizes that must agree, defaults that are incomplete, and a layer of each kind.
_SETTINGS = {
    "bamba": {**_MAMBA_HEADS, "attn_layer_indices": [1]},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
    },
    "dots1": {**_EXPERTS, "n_shared_experts": 1},
    "falcon_h1": {**_MAMBA_HEADS, "mamba_d_ssm": 128},
    "gemma3n_text": {**_SHARED_KV, "intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "blenderbot": {"max_position_embeddings": 256},
    "gemma3n_vision": {"architecture": "mobilenetv4_conv_small_035"},
    "gemma4_text": {**_SHARED_KV, "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA_HEADS, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {"kv_source_layers": [0, 1], "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"], "index_n_heads": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": True, "is_decoder": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def small_decoder(name, **settings):
    """Returns the causal language model of this type, with any further `settings` in its config."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    config = transformers.AutoConfig.for_model(name, **_overrides(defaults) | settings)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    # The other implementations of attention leave out soft-capping.
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    # The defaults leave biases at zero and norms at one, and make attention nearly uniform.
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 8
    return model.eval()


def _overrides(settings):
    """Returns the settings that make a config, and the configs nested in it, small."""
    overrides = _fewer_layers(settings)
    for key, value in (settings | overrides).items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            overrides[key] = value | _overrides(value)
        elif key in _LIMITS and type(value) is int:
            overrides[key] = min(value, _LIMITS[key])
        elif key in _LIMITS and isinstance(value, list):
            overrides[key] = [min(size, _LIMITS[key]) for size in value]
        elif key.endswith("token_id") and type(value) is int and value >= VOCABULARY:
            overrides[key] = 1
    if 1 < (settings.get("num_key_value_heads") or 0) < settings.get("num_attention_heads", 0):
        overrides["num_key_value_heads"] = 2
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        overrides["head_dim"] = overrides["qk_rope_head_dim"]
    if "qk_head_dim" in settings:
        overrides["qk_head_dim"] = 16
    if "is_decoder" in settings:
        overrides["is_decoder"] = True
    return overrides | _SETTINGS.get(settings.get("model_type"), {})


def _fewer_layers(settings):
    """Returns the settings that keep the first layer of each kind, and at least two layers."""
    depths = {key: settings[key] for key in _DEPTHS if type(settings.get(key)) is int}
    depth = next(iter(depths.values()), len(settings.get("layers_block_type", ())))
    by_layer = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list) and len(value) == depth > 2 and key not in _LAYER_LISTS
    }
    kinds = list(zip(*(value for key, value in by_layer.items() if "type" in key), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) < 2:
        kept = [0, 1]
    overrides = {key: min(value, len(kept)) for key, value in depths.items()}
    overrides |= {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
    if own := settings.get("per_layer_config"):
        own = {int(layer): each | _overrides(each) for layer, each in own.items()}
        overrides["per_layer_config"] = {new: own[old] for new, old in enumerate(kept) if old in own}
    for key in _LAYER_LISTS:
        if isinstance(settings.get(key), list):
            overrides[key] = [kept.index(layer) for layer in settings[key] if layer in kept]
    return overrides
