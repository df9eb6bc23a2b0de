"""Finds a model's recurrent layers, and keeps their state in buffers.

transformers gives each kind of recurrence one function, of which every architecture that has it holds a copy.
The model runs as if it had no cache, with those functions replaced by ones that go on from the last call.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.patches.patch import Patch
from ptekit.frontend import patches
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk, Masks, mask_levels
from ptekit.frontend.tasks.decoders.recurrent.convolution import causal_convolution
from ptekit.frontend.tasks.decoders.recurrent.linear_attention import gated_delta_rule, state_space_duality
from ptekit.frontend.tasks.decoders.recurrent.selective_scan import selective_scan


class _Kind(NamedTuple):
    patch: Patch
    # It takes a `Chunk`, and then the arguments of transformers' function.
    function: Callable[..., Any]
    # Beyond this many tokens in a call, the layer's work or memory for each token grows too much.
    best_chunk: int | None


_KINDS = (
    _Kind(patches.CAUSAL_CONVOLUTION, causal_convolution, best_chunk=None),
    _Kind(patches.GATED_DELTA_RULE, gated_delta_rule, best_chunk=64),
    _Kind(patches.CHANNELWISE_DELTA_RULE, gated_delta_rule, best_chunk=16),
    _Kind(patches.STATE_SPACE_DUALITY, state_space_duality, best_chunk=64),
    _Kind(patches.SELECTIVE_SCAN, selective_scan, best_chunk=32),
)
# The probes of a model give it at most this many tokens.
_PROBED_LENGTH = 4


class RecurrentLayers(torch.nn.Module):
    """The state of all of a model's recurrent layers. `run` calls the model on a row of tokens."""

    levels: Tensor

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, run: Callable[[Tensor], object]) -> None:
        super().__init__()
        python_modules = dict.fromkeys(sys.modules[type(module).__module__] for module in model.modules())
        self._copies = [
            (python_module, kind)
            for python_module in python_modules
            for kind in _KINDS
            if hasattr(python_module, kind.patch.name)
        ]
        self._kinds: list[_Kind] = []
        if self._copies:
            self.take_up_to(_PROBED_LENGTH)
            with self._replaced(self._first_call):
                run(torch.arange(1, _PROBED_LENGTH + 1)[None])

    @property
    def count(self) -> int:
        return len(self._kinds)

    def best_chunk(self, wanted: int) -> int:
        return min([wanted, *(kind.best_chunk for kind in self._kinds if kind.best_chunk)])

    def take_up_to(self, tokens: int) -> None:
        """Sets the most tokens in a call."""
        if self._copies:
            self.register_buffer("levels", mask_levels(max(tokens, _PROBED_LENGTH)))

    def clear(self) -> None:
        for name, state in self.named_buffers():
            if name != "levels":
                state.zero_()

    @contextmanager
    def at(self, position: Tensor, length: int) -> Iterator[None]:
        """Makes a call of the model within the block go on from the last, or start a text at position 0."""
        if not self._kinds:
            yield
            return
        numbers = count()
        masks = Masks(self.levels, length)
        goes_on = position > 0

        def call(kind: _Kind, *args: Any, **kwargs: Any) -> Any:
            name = f"state_{next(numbers)}"
            chunk = Chunk(
                # A product with zero would keep a NaN of the text before.
                read_state=lambda *_: getattr(self, name).where(goes_on, 0),
                write_state=lambda state: getattr(self, name).copy_(state),
                masks=masks,
            )
            return kind.function(chunk, *args, **kwargs)

        with self._replaced(call):
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Makes the layers give zeros within the block, so that no token affects another through them."""
        originals = {kind: getattr(python_module, kind.patch.name) for python_module, kind in self._copies}

        def call(kind: _Kind, *args: Any, **kwargs: Any) -> Any:
            return tree_map_only(Tensor, torch.zeros_like, originals[kind](*args, **kwargs))

        with self._replaced(call):
            yield

    def _first_call(self, kind: _Kind, *args: Any, **kwargs: Any) -> Any:
        """Computes a layer from the start of a text, and gives it a buffer for its state."""
        name = f"state_{self.count}"
        self._kinds.append(kind)
        chunk = Chunk(
            read_state=torch.zeros,
            write_state=lambda state: self.register_buffer(name, torch.zeros(state.shape)),
            masks=Masks(self.levels, _PROBED_LENGTH),
        )
        return kind.function(chunk, *args, **kwargs)

    @contextmanager
    def _replaced(self, call: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for python_module, kind in self._copies:
                stack.enter_context(kind.patch.applied(partial(call, kind), on=python_module))
            yield
