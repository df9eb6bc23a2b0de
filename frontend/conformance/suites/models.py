"""Small models of real architectures, with seeded weights, so that nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.outcomes import skipped

_VOCABULARY = 100
_WIDTH = 32
_HEADS = 4


def case(name: str) -> Case:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return MODELS[name]()


def _lenet() -> Case:
    features = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    classifier = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return _on_images(nn.Sequential(*features, *classifier), 1, 28, 28)


class _StreamingRnn(nn.Module):
    """An Elman network that takes one frame a call, and keeps its hidden state in a buffer."""

    hidden: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.from_frame = nn.Linear(16, _WIDTH, bias=False)
        self.from_hidden = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.head = nn.Linear(_WIDTH, 4)
        self.register_buffer("hidden", torch.randn(1, _WIDTH))

    def forward(self, frame: Tensor) -> Tensor:
        hidden = torch.tanh(self.from_frame(frame) + self.from_hidden(self.hidden))
        self.hidden.copy_(hidden)
        return self.head(hidden)


def _streaming_rnn() -> Case:
    return Case(_StreamingRnn().eval(), [(torch.randn(1, 16),) for _ in range(3)])


class _LinearAttention(nn.Module):
    """Attention over a stream, which adds the outer product of each key and value to its memory."""

    memory: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.register_buffer("memory", torch.zeros(_WIDTH, _WIDTH))

    def forward(self, frames: Tensor) -> Tensor:
        queries, keys, values = self.qkv(frames).chunk(3, dim=-1)
        self.memory.add_(keys.relu().T @ values)
        return queries.relu() @ self.memory


def _linear_attention() -> Case:
    return Case(_LinearAttention().eval(), [(torch.randn(length, _WIDTH),) for length in (6, 3, 4)])


def _normalized(conv: nn.Conv2d) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))


def _pooled_classifier(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def _keyword_spotter() -> Case:
    """Returns a depthwise separable CNN, on 49 frames of 10 cepstral coefficients."""
    layers = [_normalized(nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1))), nn.ReLU()]
    for _ in range(4):
        layers += [_normalized(nn.Conv2d(64, 64, 3, padding=1, groups=64)), nn.ReLU()]
        layers += [_normalized(nn.Conv2d(64, 64, 1)), nn.ReLU()]
    return _on_images(nn.Sequential(*layers, _pooled_classifier(64, 12)), 1, 49, 10)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normalized(nn.Conv2d(inputs, outputs, 3, stride, padding=1))
        self.second = _normalized(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def _resnet8() -> Case:
    stem = [_normalized(nn.Conv2d(3, 16, 3, padding=1)), nn.ReLU()]
    blocks = [_ResidualBlock(16, 16, 1), _ResidualBlock(16, 32, 2), _ResidualBlock(32, 64, 2)]
    return _on_images(nn.Sequential(*stem, *blocks, _pooled_classifier(64, 10)), 3, 32, 32)


class _CachedDecoder(nn.Module):
    """One layer of a GPT, which keeps its keys and values in a KV cache."""

    keys: Tensor
    values: Tensor

    def __init__(self, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(context, _WIDTH)
        self.norm = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, _HEADS, context, _WIDTH // _HEADS))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        parts = self.qkv(self.norm(x)).chunk(3, dim=-1)
        queries, keys, values = (part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in parts)
        self.keys.index_copy_(2, positions, keys)
        self.values.index_copy_(2, positions, values)
        is_visible = torch.arange(self.keys.shape[2]) <= positions[:, None]
        attended = F.scaled_dot_product_attention(queries, self.keys, self.values, is_visible)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def _cached_decoder() -> Case:
    """Returns a decoder that reads a prompt, then one token, and then two."""
    positions = torch.arange(8).split([5, 1, 2])
    return Case(_CachedDecoder(context=12).eval(), [(_tokens(len(part)), part.clone()) for part in positions])


def _from_torchvision(name: str) -> Case:
    model = _library("torchvision").models.get_model(name, weights=None, num_classes=10)
    return _on_images(model, 3, 64, 64)


class _LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


def _from_transformers(family: str) -> Case:
    transformers = _library("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_attention_heads=_HEADS,
        num_hidden_layers=2,
        use_cache=False,
        # With the default, attention would be almost uniform.
        initializer_range=0.2,
    )
    model = _LastHiddenState(transformers.AutoModel.from_config(config))
    return Case(model.eval(), [(_tokens(length),) for length in (12, 5)])


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise skipped(f"it needs {name}, which ptekit[models] installs") from None


def _tokens(length: int) -> Tensor:
    return torch.randint(_VOCABULARY, (1, length))


@torch.no_grad()
def _on_images(model: nn.Module, *shape: int) -> Case:
    """Returns two calls of a CNN. Its batch norms are fitted first, or its activations would fade away."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.uniform_(-0.5, 0.5)
            norm.momentum = 1.0
    model.train()(torch.randn(8, *shape))
    return Case(model.eval(), [(torch.randn(1, *shape),) for _ in range(2)])


# The quickest come first, since a count takes the first.
MODELS: dict[str, Callable[[], Case]] = {
    "lenet": _lenet,
    "linear_attention": _linear_attention,
    "streaming_rnn": _streaming_rnn,
    "cached_decoder": _cached_decoder,
    "resnet8": _resnet8,
    "keyword_spotter": _keyword_spotter,
    **{
        name: partial(_from_torchvision, name)
        for name in ("squeezenet1_1", "resnet18", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x0_5")
    },
    **{family: partial(_from_transformers, family) for family in ("bert", "llama")},
}
