"""The workaround that lets transformers' vision models be traced at a dynamic size."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ptekit.exir_ext.patches.patch import Patch, shadowing_builtin

INTEGER_SIZES = Patch(
    "transformers.utils.generic:torch_int",
    reason="It calls `int` on sizes, as the models' own code does, which fixes them at the example's.",
    reviewed="d6d7c687bb85",
)


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(args[0])
        return int(*args, **kwargs)


class _SymbolicInt(metaclass=_LikeInt):
    """Stands in for `int`, but leaves a dynamic size dynamic."""


@contextmanager
def sizes_kept_dynamic(model: torch.nn.Module) -> Iterator[None]:
    """Shadows `int` in those of transformers' modules that define the model's layers."""
    names = {type(layer).__module__ for layer in model.modules()}
    modules = [sys.modules[name] for name in names if name.startswith("transformers.")]
    helpers, _ = INTEGER_SIZES.location()
    with ExitStack() as stack:
        for module in (*modules, helpers):
            stack.enter_context(shadowing_builtin(module, "int", _SymbolicInt))
        yield
