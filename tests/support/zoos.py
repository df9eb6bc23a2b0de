"""The architectures of transformers, timm and torchvision, each built small, with seeded weights."""

from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from ptekit.frontend.sources.models.hubs import from_hub
from ptekit.frontend.sources.models.transformers_calls import main_input
from ptekit.tests.support.models import Function, randn

_KINDS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION")
# Each size is the upper limit for the config settings that are named beside it.
_SMALL_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim",
    96: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank",
    16: "head_dim d_kv v_head_dim qk_rope_head_dim qk_nope_head_dim",
    8: "rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok num_experts_per_token moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    512: "vocab_size",
}
_SIZE_LIMITS = {name: size for size, names in _SMALL_SIZES.items() for name in names.split()}
_MAX_PARAMETERS = 40e6


def transformers_names():
    listed = (getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in _KINDS)
    return sorted({name for names in listed for name in names} & modeling_auto.MODEL_MAPPING_NAMES.keys())


def small_config(name):
    """Returns a small config. It is built by its constructor, which derives some settings from others."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    return transformers.AutoConfig.for_model(name, **_small_overrides(defaults))


def _small_overrides(settings):
    """Returns the settings to change so that a config, and the configs nested in it, become small."""
    layers = settings.get("num_hidden_layers")
    overrides = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "backbone_config":
            overrides[key] = value | _small_overrides(value)
        elif type(value) is int and key in _SIZE_LIMITS:
            overrides[key] = min(value, _SIZE_LIMITS[key])
        elif type(value) is int and key.endswith("token_id") and value >= _SIZE_LIMITS["vocab_size"]:
            overrides[key] = 1
        elif isinstance(value, list) and key.endswith("types") and len(value) == layers:
            # Keep two different types of layer, if the model has them.
            first = value[0]
            second = next((layer_type for layer_type in value if layer_type != first), first)
            overrides[key] = [first, second][:layers]
    return overrides


def transformers_model(name):
    config = small_config(name)
    config.use_cache = False
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("it stays large")
    net = transformers.AutoModel.from_config(config, dtype=torch.float32)
    x = main_input(net)
    takes_tokens = not x.is_floating_point()
    if takes_tokens:
        # The lowest ids are usually special tokens.
        x = x[:, :16].clamp(min=3)

    def forward(m, x):
        inputs = {net.main_input_name: x}
        if config.is_encoder_decoder and takes_tokens:
            inputs["decoder_input_ids"] = x[:, :8]
        return tree_leaves(m.net(**inputs)[0])[-1]

    return Function(forward, net=net), x


def timm_names():
    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def _parameter_count(name):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())
    except Exception:
        return _MAX_PARAMETERS


def timm_model(family):
    """Returns the smallest of the four models of a family whose names sound smallest, and its input."""
    hints = ("test", "atto", "nano", "tiny", "xxs", "xs", "small", "mini", "_s", "_t", "0", "18", "26", "")
    names = sorted(
        timm.list_models(module=family), key=lambda name: [hint in name for hint in hints].index(True)
    )
    name = min(names[:4], key=_parameter_count)
    if _parameter_count(name) > 2 * _MAX_PARAMETERS:
        raise ValueError("it stays large")
    net = timm.create_model(name)
    return Function(lambda m, x: m.net(x), net=net), randn(1, *net.pretrained_cfg["input_size"])


def torchvision_names():
    """Returns the name of the smallest model in each of torchvision's modules.

    Detectors are left out, since they take lists of images and give results of any length.
    """
    groups = torchvision.models, torchvision.models.segmentation, torchvision.models.video
    builders = {
        name: torchvision.models.get_model_builder(name)
        for group in groups
        for name in torchvision.models.list_models(group)
    }
    largest_first = sorted(
        builders, key=lambda name: -torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]
    )
    smallest_by_module = {builders[name].__module__: name for name in largest_first}
    return sorted(smallest_by_module.values())


def torchvision_model(name):
    net, (x,), _ = from_hub("torchvision", name, pretrained=False, dtype=torch.float32)
    return Function(lambda m, x: tree_leaves(m.net(x))[0], net=net), x


class Zoo(NamedTuple):
    # Lists the zoo's models.
    names: Callable
    # Takes one of the names, and returns the model and its input.
    build: Callable


ZOOS = {
    "transformers": Zoo(transformers_names, transformers_model),
    "timm": Zoo(timm_names, timm_model),
    "torchvision": Zoo(torchvision_names, torchvision_model),
}


@torch.no_grad()
def built(zoo, name):
    """Returns the exported program, its input and eager's output. Raises if PyTorch cannot give them."""
    torch.manual_seed(0)
    model, x = ZOOS[zoo].build(name)
    # Many models start with zeros or tiny scales, which would hide a whole branch.
    for weight in model.parameters():
        if weight.dim() < 2 or not weight.any():
            weight += torch.randn_like(weight) / 20
    expected = model(x)
    if not expected.isfinite().all():
        raise ValueError("its output is not finite")
    return torch.export.export(model, (x,)), x, expected
