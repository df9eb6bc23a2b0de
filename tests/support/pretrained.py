"""Transformers, a segmentation network and a diffusion model, each returning one tensor."""

import torch
import torchvision
import transformers

from ptekit.tests.support.diffusion import DenoiseAndDecode
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.vision import calibrated

TEXT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
)
OTHERS = (
    "openai/whisper-tiny",
    "google/vit-base-patch16-224",
    "deeplabv3_mobilenet_v3_large",
    "facebook/detr-resnet-50",
    "facebook/wav2vec2-base-960h",
    "diffusion",
)


def tokens(batch, length):
    """Returns token ids, and a mask under which every sequence but the first is padded."""
    ids = torch.randint(1000, 5000, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, length // 2 + 1 :] = 0
    return ids, mask


def text_model(name):
    """Returns a pretrained model that takes token ids and, optionally, a mask."""
    kind = transformers.AutoModelForCausalLM if "gpt" in name else transformers.AutoModel
    return _from_ids(kind.from_pretrained(name))


def small_text_model(family):
    """Returns a model like `text_model`'s, with two narrow layers of seeded weights."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=5000, intermediate_size=48, **sizes)
    return _from_ids(seeded(transformers.AutoModel.from_config(config)))


def _from_ids(net):
    net.config.use_cache = False
    return Function(lambda m, ids, mask=None: m.net(input_ids=ids, attention_mask=mask)[0], net=net)


def other_model(name):
    """Returns one of the models in OTHERS, and its input."""
    if "whisper" in name:
        return Function(
            lambda m, x: m.net(x)[0], net=transformers.AutoModel.from_pretrained(name).encoder
        ), randn(1, 80, 3000)
    if "vit" in name:
        net = transformers.AutoModelForImageClassification.from_pretrained(name)
        return Function(lambda m, x: m.net(x)[0], net=net), randn(1, 3, 224, 224)
    if "detr" in name:
        net = transformers.AutoModelForObjectDetection.from_pretrained(name)
        return Function(lambda m, x: torch.cat(m.net(x)[:2], -1), net=net), randn(1, 3, 480, 640)
    if "wav2vec2" in name:
        net = transformers.AutoModelForCTC.from_pretrained(name)
        return Function(lambda m, x: m.net(x)[0], net=net), randn(1, 5 * 16000)
    if name == "diffusion":
        return seeded(DenoiseAndDecode()), randn(1, 4, 64, 64)
    torch.manual_seed(0)
    net = calibrated(torchvision.models.get_model(name, weights_backbone=None))
    return Function(lambda m, x: m.net(x)["out"], net=net), randn(1, 3, 224, 224)
