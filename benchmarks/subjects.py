"""The models that exporters are compared on."""

from collections.abc import Callable
from typing import Any

import torch

from ptekit.frontend.sources.models.input_specs import InputSpec
from ptekit.frontend.sources.models.loading import load_model

Subject = tuple[torch.nn.Module, tuple[Any, ...]]
IMAGE_MODELS = (
    "resnet18",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "convnext_tiny",
    "shufflenet_v2_x1_0",
)
TOKENS = InputSpec((1, 32), torch.int64)


class _WhisperEncoder(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import WhisperModel

        super().__init__()
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features)[0]


def _from_hub(name: str, *inputs: InputSpec) -> Subject:
    model = load_model(name, inputs, pretrained=name.startswith("hf:"))
    assert isinstance(model.source, torch.nn.Module)
    return model.source, model.example_inputs


def _image_model(name: str) -> Subject:
    from ptekit.tests.support.vision import calibrated

    module, inputs = _from_hub(f"torchvision:{name}")
    return calibrated(module), inputs


_OTHERS: dict[str, Callable[[], Subject]] = {
    "all-MiniLM-L6-v2": lambda: _from_hub("hf:sentence-transformers/all-MiniLM-L6-v2"),
    # ExecuTorch's exporter fails on this model without a mask, which is the second input.
    "distilgpt2": lambda: _from_hub("hf:distilbert/distilgpt2", TOKENS, TOKENS),
    # This is the image size that the model was trained on, which gives attention a long sequence.
    "dinov2-small": lambda: _from_hub("hf:facebook/dinov2-small", InputSpec((1, 3, 518, 518), torch.float32)),
    "whisper-tiny": lambda: (_WhisperEncoder().eval(), (torch.randn(1, 80, 3000),)),
}
NAMES = (*IMAGE_MODELS, *_OTHERS)


def load(name: str) -> Subject:
    """Returns a model and its inputs. `name` is one of NAMES, or a MODEL as `ptekit export` takes it."""
    torch.manual_seed(0)
    if name in IMAGE_MODELS:
        return _image_model(name)
    return _OTHERS[name]() if name in _OTHERS else _from_hub(name)
