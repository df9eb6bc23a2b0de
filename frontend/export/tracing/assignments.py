"""`self.buffer = x`, in the forms that `torch.export` fails on, or drops without a word."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.graph.aliases import storage_of


@contextmanager
def assignments_copied(module: torch.nn.Module) -> Iterator[None]:
    """It fails where x is an input, or another buffer."""
    own = set(module.modules())

    def copy(owner: torch.nn.Module, name: str, value: Any) -> Any:
        is_new = owner in own and value is not None and value is not getattr(owner, name, None)
        return value.clone() if is_new else None

    with register_module_buffer_registration_hook(copy):
        yield


@contextmanager
def inner_assignments_stored(module: torch.nn.Module) -> Iterator[None]:
    """It sees only the outermost module's. Each of the others becomes a write in place, as the call ends."""
    before: list[tuple[torch.nn.Module, str, torch.Tensor]] = []

    def remember(*_: Any) -> None:
        inner = (owner for owner in module.modules() if owner is not module)
        before[:] = [(owner, *named) for owner in inner for named in owner.named_buffers(recurse=False)]

    def store(_module: Any, _inputs: Any, outputs: Any) -> Any:
        now = ((owner, name, old, getattr(owner, name, None)) for owner, name, old in before)
        assigned = [(owner, name, old, new) for owner, name, old, new in now if _can_replace(old, new)]
        if not assigned:
            return None
        stale = {storage_of(old) for *_, old, _new in assigned}
        outputs, values = tree_map_only(
            torch.Tensor,
            lambda x: x.clone() if storage_of(x) in stale else x,
            (outputs, [new for *_, new in assigned]),
        )
        for (owner, name, old, _), value in zip(assigned, values, strict=True):
            old.copy_(value)
            setattr(owner, name, old)
        return outputs

    with module.register_forward_pre_hook(remember), module.register_forward_hook(store):
        yield


def _can_replace(old: torch.Tensor, new: Any) -> bool:
    """If a buffer changes its shape instead, running the model shows whether that matters."""
    is_fixed = torch.is_tensor(new) and all(isinstance(size, int) for size in new.shape)
    return new is not old and is_fixed and (new.shape, new.dtype) == (old.shape, old.dtype)
