"""A small latent diffusion model: one step of its U-Net, and its decoder, which upsamples eight times."""

import torch
import torch.nn.functional as F
from torch import nn

from ptekit.tests.support.models import randn

_TIME, _TEXT = 64, 48


def _layer(before, after):
    return nn.Sequential(nn.GroupNorm(8, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))


def _doubling(before, after):
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(before, after, 3, padding=1))


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = _layer(before, after), _layer(after, after)
        self.time, self.skip = nn.Linear(_TIME, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time=None):
        shift = 0 if time is None else self.time(F.silu(time))[..., None, None]
        return self.skip(x) + self.second(self.first(x) + shift)


class Attention(nn.Module):
    """Self-attention over the pixels, cross-attention to the text, and a gated feed-forward layer."""

    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own = nn.MultiheadAttention(width, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(width, 2, kdim=_TEXT, vdim=_TEXT, batch_first=True)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, image, text):
        x = image.flatten(2).mT
        x = x + self.own(*[self.norms[0](x)] * 3, need_weights=False)[0]
        x = x + self.cross(self.norms[1](x), text, text, need_weights=False)[0]
        value, gate = self.up(self.norms[2](x)).chunk(2, -1)
        return (x + self.down(value * F.gelu(gate))).mT.reshape(image.shape)


class DenoiseAndDecode(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.text = nn.Buffer(torch.tensor([421.0])), nn.Buffer(randn(1, 77, _TEXT))
        self.stem, self.halve = nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 64, 3, 2, 1)
        self.outer, self.inner, self.joined = Residual(32, 32), Residual(64, 64), Residual(64, 32)
        self.wide, self.narrow = Attention(32), Attention(64)
        self.enlarge, self.head = _doubling(64, 32), _layer(32, 4)
        stages = [(Residual(a, a), _doubling(a, b)) for a, b in ((64, 32), (32, 32), (32, 16))]
        self.decoder = nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), *sum(stages, ()), _layer(16, 3))

    def forward(self, latents):
        angles = self.step[:, None] * 1e4 ** -torch.linspace(0, 1, _TIME // 2)
        time = torch.cat([angles.cos(), angles.sin()], 1)
        outer = self.wide(self.outer(self.stem(latents), time), self.text)
        inner = self.narrow(self.inner(self.halve(outer), time), self.text)
        noise = self.head(self.joined(torch.cat([self.enlarge(inner), outer], 1), time))
        return self.decoder(latents - 0.5 * noise)
