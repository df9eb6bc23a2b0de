"""Damages a model or its file, to learn whether `verify` notices."""

import copy
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded


class Fault(NamedTuple):
    """A fault to inject. At a site that is a write, the write is dropped and `factor` is unused."""

    site: str
    factor: float


class Faultable(nn.Module):
    """A model with named sites, at each of which a fault can scale a value or drop a write.

    `body` takes the module that holds `parts`, this model, and the inputs.
    """

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        self.parts = seeded(Function(None, **parts))
        self.fault = None
        self.eval()

    def forward(self, *inputs):
        return self.body(self.parts, self, *inputs)

    def value(self, site, x):
        return x * self.fault.factor if self._is_faulty(site) else x

    def write(self, site, target, x):
        if not self._is_faulty(site):
            target.copy_(x)

    def _is_faulty(self, site):
        return self.fault is not None and self.fault.site == site


def _classifier(m, sites, x):
    features = sites.value("features", F.gelu(m.conv(x))).mean((2, 3))
    return sites.value("logits", m.linear(features))


def _detector(m, sites, x):
    y = m.linear(sites.value("hidden", m.first(x).relu()))
    return torch.cat([sites.value("boxes", y[:, :4]) * 640, sites.value("scores", y[:, 4:]).sigmoid()], 1)


def _attention(m, sites, x):
    heads = m.linear(m.norm(x)).view(1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(
        sites.value("queries", heads[0]), heads[1], sites.value("values", heads[2])
    )
    return x + sites.value("mixed", mixed.transpose(1, 2).flatten(2))


def _delay(m, sites, x):
    y = m.linear(x + sites.value("near", m.near)) + sites.value("far", m.line[0])
    sites.write("shift", m.line, torch.cat([m.line[1:], m.near[None]]))
    sites.write("store", m.near, x.tanh())
    return y


def _writer(m, sites, x, total):
    sites.write("total", total, total + sites.value("added", m.linear(x)))
    return sites.value("result", x.sin())


class Family(NamedTuple):
    make_model: Callable[[], Faultable]
    input_shapes: list[tuple[int, ...]]
    sites: list[str]


FAMILIES = {
    "classifier": Family(
        lambda: Faultable(_classifier, conv=nn.Conv2d(3, 6, 3), linear=nn.Linear(6, 5)),
        [(1, 3, 6, 6)],
        ["features", "logits"],
    ),
    "detector": Family(
        lambda: Faultable(_detector, first=nn.Linear(6, 8), linear=nn.Linear(8, 6)),
        [(12, 6)],
        ["hidden", "boxes", "scores"],
    ),
    "attention": Family(
        lambda: Faultable(_attention, norm=nn.LayerNorm(8), linear=nn.Linear(8, 24)),
        [(1, 5, 8)],
        ["queries", "values", "mixed"],
    ),
    "delay line": Family(
        lambda: Faultable(_delay, linear=nn.Linear(4, 4), near=torch.zeros(4), line=torch.zeros(6, 4)),
        [(4,)],
        ["near", "far", "shift", "store"],
    ),
    "writer": Family(
        lambda: Faultable(_writer, linear=nn.Linear(4, 4)),
        [(3, 4), (3, 4)],
        ["total", "added", "result"],
    ),
}


def outcome(seed):
    """Returns a description of a seed's damage, whether it shows in eager, and whether `verify` fails."""
    rng = random.Random(seed)
    name = rng.choice(list(FAMILIES))
    family = FAMILIES[name]
    model = family.make_model()
    damaged = family.make_model()
    inputs = tuple(randn(*shape, seed=seed + number) for number, shape in enumerate(family.input_shapes))
    kind = rng.choice(["site", "weight", "file"])
    factor = rng.choice([-1, 0, 1.02, 2])
    buffer = None
    if kind == "site":
        damaged.fault = Fault(rng.choice(family.sites), factor)
    else:
        weight = rng.choice(list(damaged.parameters())).data.view(-1)
        original_bytes = weight.numpy().tobytes()
        weight[rng.randrange(len(weight))] *= factor
        if kind == "file":
            intact = ptekit.lower(model, inputs).buffer
            if original_bytes in intact:
                buffer = intact.replace(original_bytes, weight.numpy().tobytes())
            else:
                # The file stores this weight transformed, so the damage goes in before lowering.
                kind = "weight"
    if buffer is None:
        buffer = ptekit.lower(damaged, inputs).buffer
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "damaged.pte")
        path.write_bytes(buffer)
        is_caught = not ptekit.verify(path, model, inputs).passed
    place = f"site {damaged.fault.site}" if damaged.fault else kind
    return f"{name}, {place} by {factor}", _differ(model, damaged, family.input_shapes), is_caught


@torch.no_grad()
def _differ(model, damaged, shapes):
    """Says whether an output or a written input differs by over 1e-3, in any of 20 calls on new inputs."""
    pair = copy.deepcopy((model, damaged))
    for call in range(20):
        results = []
        for module in pair:
            inputs = [randn(*shape, seed=10_000 + 10 * call + number) for number, shape in enumerate(shapes)]
            results.append([module(*inputs), inputs])
        try:
            assert_close(*results, tolerance=1e-3)
        except AssertionError:
            return True
    return False
