"""Small helpers for writing the models of tests."""

import torch

from ptekit.frontend.conformance.seeding import randn, seeded

__all__ = ["Function", "export", "randn", "seeded"]


class Function(torch.nn.Module):
    """A module that calls a function. If state is given by keyword, the function takes the module first."""

    def __init__(self, function, **state):
        super().__init__()
        self.function, self.has_state = function, bool(state)
        for name, value in state.items():
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_state else self.function(*inputs)


def export(model, *inputs, dynamic=None):
    """Exports a model. `dynamic` has, for each input, None or the upper bound of each dynamic axis."""
    if dynamic is None:
        return torch.export.export(model, inputs)
    shapes = torch.export.ShapesCollection()
    for tensor, bounds in zip(inputs, dynamic, strict=True):
        shapes[tensor] = {axis: torch.export.Dim.DYNAMIC(max=bound) for axis, bound in (bounds or {}).items()}
    return torch.export.export(model, inputs, dynamic_shapes=shapes)
