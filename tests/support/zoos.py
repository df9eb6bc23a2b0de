"""The architectures of transformers, timm and torchvision, each built small, with seeded weights."""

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
_SMALL = {name: size for size, names in _SMALL_SIZES.items() for name in names.split()}
_MOST_WEIGHTS = 40e6


def transformers_names():
    listed = (getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in _KINDS)
    return sorted({name for names in listed for name in names} & modeling_auto.MODEL_MAPPING_NAMES.keys())


def _small_config(name):
    """Through its constructor, which derives some settings from others."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()

    def shrunk(settings):
        changes = {
            key: shrunk(value)
            for key, value in settings.items()
            if key.endswith("_config") and isinstance(value, dict)
        }
        changes = {key: settings[key] | value for key, value in changes.items() if key != "backbone_config"}
        whole = {key: value for key, value in settings.items() if type(value) is int}
        changes |= {key: min(value, _SMALL[key]) for key, value in whole.items() if key in _SMALL}
        changes |= {key: 1 for key, value in whole.items() if key.endswith("token_id") and value >= 512}
        layers = settings.get("num_hidden_layers")
        for key, value in settings.items():
            if isinstance(value, list) and key.endswith("types") and len(value) == layers:
                other = next((each for each in value if each != value[0]), value[0])
                changes[key] = [value[0], other][:layers]
        return changes

    return transformers.AutoConfig.for_model(name, **shrunk(defaults))


def transformers_model(name):
    config = _small_config(name)
    config.use_cache = False
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it stays large")
    net = transformers.AutoModel.from_config(config, dtype=torch.float32)
    x = main_input(net)
    x = x if x.is_floating_point() else x[:, :16].clamp(min=3)
    decodes = config.is_encoder_decoder and not x.is_floating_point()

    def forward(m, x):
        return tree_leaves(
            m.net(**{net.main_input_name: x}, **({"decoder_input_ids": x[:, :8]} if decodes else {}))[0]
        )[-1]

    return Function(forward, net=net), x


def timm_names():
    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def _weights_of(name):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())
    except Exception:
        return _MOST_WEIGHTS


def timm_model(family):
    """The smallest of the family's first few, by name."""
    hints = ("test", "atto", "nano", "tiny", "xxs", "xs", "small", "mini", "_s", "_t", "0", "18", "26", "")
    names = sorted(
        timm.list_models(module=family), key=lambda name: [hint in name for hint in hints].index(True)
    )
    if _weights_of(name := min(names[:4], key=_weights_of)) > 2 * _MOST_WEIGHTS:
        raise ValueError("it stays large")
    net = timm.create_model(name)
    return Function(lambda m, x: m.net(x), net=net), randn(1, *net.pretrained_cfg["input_size"])


def torchvision_names():
    """The smallest of each module. Its detectors take lists of images and give results of any length."""
    groups = torchvision.models, torchvision.models.segmentation, torchvision.models.video
    builders = {
        name: torchvision.models.get_model_builder(name)
        for group in groups
        for name in torchvision.models.list_models(group)
    }
    smallest = sorted(
        builders, key=lambda name: -torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]
    )
    return sorted({builders[name].__module__: name for name in smallest}.values())


def torchvision_model(name):
    net, (x,), _ = from_hub("torchvision", name, False, torch.float32)
    return Function(lambda m, x: tree_leaves(m.net(x))[0], net=net), x


ZOOS = {
    "transformers": (transformers_names, transformers_model),
    "timm": (timm_names, timm_model),
    "torchvision": (torchvision_names, torchvision_model),
}


@torch.no_grad()
def built(zoo, name):
    """The exported program, its input and eager's output. It raises if PyTorch cannot give those."""
    torch.manual_seed(0)
    model, x = ZOOS[zoo][1](name)
    # Many start with zeros or tiny scales, which would hide all of a branch.
    for weight in model.parameters():
        if weight.dim() < 2 or not weight.any():
            weight += torch.randn_like(weight) / 20
    if not (expected := model(x)).isfinite().all():
        raise ValueError("its output is not finite")
    return torch.export.export(model, (x,)), x, expected
