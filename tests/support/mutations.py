"""Damages a model or its file, to learn whether `verify` notices."""

import copy
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded


class Planted(nn.Module):
    """Asks `site` at each place where a sign, a factor or a write could go wrong."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.parts = body, seeded(Function(None, **parts))
        self.fault = None
        self.eval()

    def forward(self, *inputs):
        return self.body(self.parts, self, *inputs)

    def value(self, name, x):
        """`fault` is a site's name, and a factor for it."""
        return x * self.fault[1] if self.fault and self.fault[0] == name else x

    def write(self, name, target, x):
        if not (self.fault and self.fault[0] == name):
            target.copy_(x)


def _classifier(m, at, x):
    features = at.value("features", F.gelu(m.conv(x))).mean((2, 3))
    return at.value("logits", m.linear(features))


def _detector(m, at, x):
    y = m.linear(at.value("hidden", m.first(x).relu()))
    return torch.cat([at.value("boxes", y[:, :4]) * 640, at.value("scores", y[:, 4:]).sigmoid()], 1)


def _attention(m, at, x):
    heads = m.linear(m.norm(x)).view(1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(
        at.value("queries", heads[0]), heads[1], at.value("values", heads[2])
    )
    return x + at.value("mixed", mixed.transpose(1, 2).flatten(2))


def _delay(m, at, x):
    y = m.linear(x + at.value("near", m.near)) + at.value("far", m.line[0])
    at.write("shift", m.line, torch.cat([m.line[1:], m.near[None]]))
    at.write("store", m.near, x.tanh())
    return y


def _writer(m, at, x, total):
    at.write("total", total, total + at.value("added", m.linear(x)))
    return at.value("result", x.sin())


# A way to make the model, its inputs, and its sites.
FAMILIES = {
    "classifier": (
        lambda: Planted(_classifier, conv=nn.Conv2d(3, 6, 3), linear=nn.Linear(6, 5)),
        [(1, 3, 6, 6)],
        ["features", "logits"],
    ),
    "detector": (
        lambda: Planted(_detector, first=nn.Linear(6, 8), linear=nn.Linear(8, 6)),
        [(12, 6)],
        ["hidden", "boxes", "scores"],
    ),
    "attention": (
        lambda: Planted(_attention, norm=nn.LayerNorm(8), linear=nn.Linear(8, 24)),
        [(1, 5, 8)],
        ["queries", "values", "mixed"],
    ),
    "delay line": (
        lambda: Planted(_delay, linear=nn.Linear(4, 4), near=torch.zeros(4), line=torch.zeros(6, 4)),
        [(4,)],
        ["near", "far", "shift", "store"],
    ),
    "writer": (
        lambda: Planted(_writer, linear=nn.Linear(4, 4)),
        [(3, 4), (3, 4)],
        ["total", "added", "result"],
    ),
}


def outcome(seed, options=None):
    """A description of the damage, whether it shows in eager, and whether `verify` fails the file."""
    rng = random.Random(seed)
    make, shapes, sites = FAMILIES[family := rng.choice(list(FAMILIES))]
    model, damaged = make(), make()
    inputs = tuple(randn(*shape, seed=seed + number) for number, shape in enumerate(shapes))
    kind, factor = rng.choice(["site", "weight", "file"]), rng.choice([-1, 0, 1.02, 2])
    if kind == "site":
        damaged.fault = rng.choice(sites), factor
        buffer = ptekit.lower(damaged, inputs, options=options).buffer
    else:
        weight = rng.choice(list(damaged.parameters())).data.view(-1)
        whole = weight.numpy().tobytes()
        weight[rng.randrange(len(weight))] *= factor
        buffer = ptekit.lower(model if kind == "file" else damaged, inputs, options=options).buffer
        if kind == "file" and whole not in buffer:
            # It is stored in another form.
            kind, buffer = "weight", ptekit.lower(damaged, inputs, options=options).buffer
        elif kind == "file":
            buffer = buffer.replace(whole, weight.numpy().tobytes())
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "damaged.pte")).write_bytes(buffer)
        is_caught = not ptekit.verify(path, model, inputs).passed
    return f"{family}, {damaged.fault or kind} by {factor}", _differ(model, damaged, shapes), is_caught


@torch.no_grad()
def _differ(model, damaged, shapes):
    """By over 1e-3 of an output's or an input's largest value, in any of twenty calls on other inputs."""
    pair = copy.deepcopy((model, damaged))
    for call in range(20):
        results = []
        for each in pair:
            inputs = [randn(*shape, seed=10_000 + 10 * call + number) for number, shape in enumerate(shapes)]
            results.append([each(*inputs), inputs])
        try:
            assert_close(*results, tolerance=1e-3)
        except AssertionError:
            return True
    return False
