"""A small Llama that keeps its KV cache in buffers."""

import torch
import torch.nn.functional as F
from torch import nn

from ptekit.tests.support.models import seeded

WIDTH, HEADS, KEY_HEADS, CONTEXT, VOCABULARY = 32, 4, 2, 32, 64
HEAD_SIZE = WIDTH // HEADS


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, eps=1e-5) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, KEY_HEADS, CONTEXT, HEAD_SIZE))

    def forward(self, x, positions, angles):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        self.keys[:, :, positions] = rotate(k, angles)
        self.values.index_copy_(2, positions, v)
        visible = torch.arange(CONTEXT) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(
            rotate(q, angles), self.keys, self.values, visible, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class CachedLlama(nn.Module):
    """A decoder that takes tokens and their positions. Its output layer is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        seeded(self).requires_grad_(False)

    def forward(self, tokens, positions):
        angles = positions[:, None] * 10_000 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, positions, angles)
        return self.head(self.norm(x))
