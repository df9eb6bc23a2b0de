"""Handles the cases of `self.buffer = x` that `torch.export` fails on, or silently drops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.graph.aliases import storage_of


class _Buffer(NamedTuple):
    owner: torch.nn.Module
    name: str
    # The tensor that the buffer held at the start of the call.
    original: torch.Tensor

    @property
    def current(self) -> Any:
        return getattr(self.owner, self.name, None)


@contextmanager
def assignments_copied(module: torch.nn.Module) -> Iterator[None]:
    """Clones each value that is assigned to a buffer within the block.

    `torch.export` fails when the value is an input, or another buffer.
    """
    submodules = set(module.modules())

    def copy(owner: torch.nn.Module, name: str, value: Any) -> Any:
        is_new = owner in submodules and value is not None and value is not getattr(owner, name, None)
        return value.clone() if is_new else None

    with register_module_buffer_registration_hook(copy):
        yield


@contextmanager
def inner_assignments_stored(module: torch.nn.Module) -> Iterator[None]:
    """Turns each assignment to a submodule's buffer into an in-place write at the end of the call.

    `torch.export` sees only the assignments to the outermost module's buffers.
    """
    before: list[_Buffer] = []

    def remember(*_: Any) -> None:
        before.clear()
        for owner in module.modules():
            if owner is not module:
                for name, tensor in owner.named_buffers(recurse=False):
                    before.append(_Buffer(owner, name, tensor))

    def store(_module: Any, _inputs: Any, outputs: Any) -> Any:
        assigned = [buffer for buffer in before if _can_replace(buffer.original, buffer.current)]
        if not assigned:
            return None
        overwritten = {storage_of(buffer.original) for buffer in assigned}

        def preserved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if storage_of(tensor) in overwritten else tensor

        values = [buffer.current for buffer in assigned]
        outputs, values = tree_map_only(torch.Tensor, preserved, (outputs, values))
        for buffer, value in zip(assigned, values, strict=True):
            buffer.original.copy_(value)
            setattr(buffer.owner, buffer.name, buffer.original)
        return outputs

    with module.register_forward_pre_hook(remember), module.register_forward_hook(store):
        yield


def _can_replace(old: torch.Tensor, new: Any) -> bool:
    """Says whether `new` is another tensor that can be copied into `old`.

    If a buffer changes its shape instead, running the model shows whether that matters.
    """
    is_fixed = torch.is_tensor(new) and all(isinstance(size, int) for size in new.shape)
    return new is not old and is_fixed and (new.shape, new.dtype) == (old.shape, old.dtype)
