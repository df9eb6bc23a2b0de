"""Random inputs and weights that are the same on every run."""

from typing import TypeVar

import torch

Module = TypeVar("Module", bound=torch.nn.Module)


def randn(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape)) % 2**31))


def seeded(model: Module, seed: int = 0) -> Module:
    """Fills every weight and statistic with seeded random values, since ones and zeros hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point():
                values = torch.randn(tensor.shape, generator=generator) / 2
                tensor.copy_(values.abs() + 0.5 if name.endswith("running_var") else values)
    return model.eval()
