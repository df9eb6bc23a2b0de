"""The models of the stored files. Each file is kept as a release wrote it, so these must never change."""

import torch
import transformers
from torch import nn


def _fixed(module):
    """Weights that depend on no random number generator."""
    with torch.no_grad():
        for number, parameter in enumerate(module.parameters()):
            parameter.copy_((torch.arange(parameter.numel()) * 0.7 + number).sin().view_as(parameter) / 2)
    return module.eval()


def _ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 1.3).cos().view(shape)


class Counter(nn.Module):
    """State, a dynamic size, and an operator that Vulkan leaves on the CPU."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = self.linear(x).tanh().cumsum(0)
        self.total.add_(y.mean(0))
        return y * self.total


def image():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5), nn.Softmax(1)
    return _fixed(nn.Sequential(*layers)), (_ramp(1, 3, 8, 8),)


def counter():
    return _fixed(Counter()), (_ramp(3, 8),)


def chat():
    """A task's file has inputs of its own, so this gives no example."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return (_fixed(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=26, **sizes))),)
