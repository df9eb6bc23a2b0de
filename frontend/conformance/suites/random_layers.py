"""Seeded random chains of layers, with odd sizes, broadcasts, mixed dtypes and a dynamic axis."""

from dataclasses import dataclass
from random import Random

import torch
from torch import nn

from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.seeding import randn, seeded
from ptekit.frontend.conformance.suites import layer_kinds
from ptekit.frontend.eager.running import varied

# Each of these is beyond a limit that devices commonly have.
_LONG_SIZES = (2049, 2500, 4100, 8400)
_MOST_RANK = 6
_MOST_MAGNITUDE = 100
_MOST_ATTENTION_SCORES = 10**7


@dataclass(frozen=True)
class Chain:
    model: nn.Module
    # The largest input, and then a smaller one if the chain has a dynamic axis.
    inputs: list[torch.Tensor]
    dynamic_axis: int | None
    # Whether one axis is thousands of elements long.
    has_long_axis: bool


def case(seed: int) -> Case:
    chain = random_chain(Random(seed), seed)
    again, _ = varied(((chain.inputs[0],), {}), seed)
    return Case(chain.model, [*((x,) for x in chain.inputs), again])


def random_chain(rng: Random, seed: int) -> Chain:
    image_shape = [rng.choice([1, 1, 2, 3]), *(rng.choice([1, 3, 4, 5, 8, 11]) for _ in range(3))]
    shape = image_shape[rng.choice([0, 0, 0, 1, 2]) :]
    axis = rng.randrange(len(shape))
    has_long_axis = seed % 8 == 3
    if has_long_axis:
        shape = [min(size, 3) for size in shape]
        length = rng.choice(_LONG_SIZES)
        shape[rng.choice([axis, rng.randrange(len(shape))])] = length
    inputs = [randn(*shape, seed=seed)]
    is_dynamic = shape[axis] > 2 and rng.random() < 0.5
    if is_dynamic:
        inputs.append(randn(*shape[:axis], rng.randint(2, shape[axis] - 1), *shape[axis + 1 :]))
    return Chain(_random_model(rng, inputs), inputs, axis if is_dynamic else None, has_long_axis)


@torch.no_grad()
def _random_model(rng: Random, inputs: list[torch.Tensor]) -> nn.Module:
    """Builds a model of random steps. It tries each on every input, and skips those that do not apply."""
    steps: list[nn.Module] = []
    length = rng.randint(2, 6)
    most_elements = max(50_000, 4 * inputs[0].numel())

    def is_moderate(y: torch.Tensor) -> bool:
        return (
            0 < y.numel() < most_elements and y.dim() <= _MOST_RANK and y.abs().max().item() < _MOST_MAGNITUDE
        )

    while len(steps) < length and inputs[0].dim():
        x = inputs[0]
        mixes_dtypes = not steps and rng.random() < 0.3
        kind = layer_kinds.mixed_dtypes if mixes_dtypes else rng.choice(layer_kinds.KINDS)
        try:
            if kind is layer_kinds.attention and x.numel() * x.size(-2) > _MOST_ATTENTION_SCORES:
                continue
            step = seeded(kind(rng, x), rng.randrange(1000))
            outputs = list(map(step, inputs))
        except (IndexError, RuntimeError, ValueError):
            continue
        if all(map(is_moderate, outputs)):
            steps.append(step)
            inputs = outputs
    return nn.Sequential(*steps).eval()
