"""Rewrites that save calls keep eager's answers, and leave alone what they cannot fold."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

ROWS, IMAGE = randn(2, 6, 6), randn(1, 6, 6, 6)
ARITHMETIC = {"add", "sub", "mul", "div", "clamp"}


def model_of(function):
    layers = {
        "linear": nn.Linear(6, 6),
        "plain": nn.Linear(6, 6, bias=False),
        "conv": nn.Conv2d(6, 6, 3, padding=1),
    }
    layers |= {"up": nn.ConvTranspose2d(6, 6, 1), "wide": nn.Linear(6, 24)}
    constants = {"row": randn(6), "channels": randn(6, 1, 1, seed=1), "grid": randn(6, 6)}
    return seeded(Function(function, **layers, **constants))


def calls_of(run, function, x, dynamic=None):
    """Counts the lowered graph's calls by kernel, after checking its answers."""
    model = model_of(function)
    buffer = ptekit.lower(export(model, x, dynamic=dynamic)).buffer
    assert_matches_eager(run, buffer, model, [x], *([[x[:, :3].clone()]] if dynamic else []))
    (graph,) = vulkan_graphs(buffer)
    return Counter(name.split(".")[1] for name in gpu_calls(graph) if name.startswith(("aten", "et_vk")))


FOLDED = {
    "scale and shift": (lambda m, x: m.linear(x) * m.row + 3, ROWS),
    "no bias": (lambda m, x: torch.sub(m.plain(x) / 4, m.row, alpha=2), ROWS),
    "reversed": (lambda m, x: torch.sub(m.row, m.linear(x), alpha=3), ROWS),
    "then a clamp": (lambda m, x: (m.channels * m.conv(x) + m.channels).relu(), IMAGE),
    "through a permute": (lambda m, x: m.channels * m.linear(x).permute(0, 3, 1, 2), IMAGE),
    "through a view": (lambda m, x: m.linear(x).view(3, 4, 6) * m.row, ROWS),
    "a number through any view": (lambda m, x: m.linear(x).view(8, 9) * 0.5, ROWS),
}
KEPT = {
    "another axis": (lambda m, x: m.conv(x) * m.row, IMAGE),
    "two axes": (lambda m, x: m.linear(x) * m.grid, ROWS),
    "a permuted axis": (lambda m, x: m.linear(x).transpose(1, 2) * m.row, ROWS),
    "a view that regroups": (lambda m, x: m.conv(x).view(6, 1, 6, 6) * m.row.view(6, 1, 1, 1), IMAGE),
    "a second user": (lambda m, x: (y := m.linear(x), y * m.row), ROWS),
    "a divisor": (lambda m, x: 2 / (m.linear(x).abs() + 1), ROWS),
    "after a clamp": (lambda m, x: m.conv(x).relu() * m.channels, IMAGE),
    "transposed": (lambda m, x: m.up(x) * m.channels, IMAGE),
    "an infinity": (lambda m, x: m.linear(x) * torch.inf, ROWS),
}


@on_each_runner
@pytest.mark.parametrize("name", [*FOLDED, *KEPT])
def test_arithmetic_per_channel_is_folded_into_the_layer_before(run, name):
    assert ARITHMETIC.isdisjoint(calls_of(run, *(FOLDED | KEPT)[name])) == (name in FOLDED)


@on_each_runner
@pytest.mark.parametrize("dynamic", [None, [{1: 6}]], ids=["fixed", "dynamic"])
def test_a_fused_projection_is_split_into_heads_once_or_into_layers(run, dynamic):
    def attend(m, x):
        parts = m.wide(x.flatten(0, 1)).view(2, -1, 24).split(8, 2)
        return F.scaled_dot_product_attention(*(part.view(2, -1, 2, 4).transpose(1, 2) for part in parts))

    calls = calls_of(run, attend, ROWS, dynamic)
    together = {"linear": 1, "view_copy": 1, "permute_copy": 1, "slice_copy": 3, "sdpa": 1}
    assert calls == (together if dynamic else {"linear": 3, "view_copy": 3, "permute_copy": 3, "sdpa": 1})


@on_each_runner
def test_layers_share_the_preparation_of_their_mask(run):
    def attend(_, x):
        mask, x = x[:, :1] > -1, x[..., :4]
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x

    calls = calls_of(run, attend, IMAGE)
    assert (calls["sdpa"], calls["amax"]) == (3, 1)
