"""Finds a model's recurrent layers, and keeps their state in buffers.

transformers gives each kind of recurrence one function, of which every architecture that has it holds a copy.
The model runs as if it had no cache, with those functions replaced by ones that go on from the last call.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.patches.patch import Patch
from ptekit.frontend import patches
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk, Masks, mask_levels
from ptekit.frontend.tasks.decoders.recurrent.convolution import (
    causal_convolution,
    is_padded_to_be_causal,
    padded_convolution,
)
from ptekit.frontend.tasks.decoders.recurrent.linear_attention import (
    gated_delta_rule,
    has_fixed_decay,
    lightning_attention,
    state_space_duality,
)
from ptekit.frontend.tasks.decoders.recurrent.positions import counted_positions, counts_positions
from ptekit.frontend.tasks.decoders.recurrent.selective_scan import gated_linear_recurrence, selective_scan


class _Kind(NamedTuple):
    patch: Patch
    # It takes a `Chunk`, and then the arguments of transformers' function. For a method, the layer is first.
    function: Callable[..., Any]
    # Beyond this many tokens in a call, the layer's work or memory for each token grows too much.
    best_chunk: int | None
    # If the patch is of a method, this says whether a layer that has a method of that name is of this kind.
    is_layer: Callable[[torch.nn.Module], bool] | None = None


class _Copy(NamedTuple):
    """One place where a model has a kind of recurrence."""

    # A Python module with the function, or a layer with the method.
    owner: Any
    kind: _Kind

    def compute(self, chunk: Chunk, *args: Any, **kwargs: Any) -> Any:
        layer = [self.owner] if self.kind.is_layer else []
        return self.kind.function(*layer, chunk, *args, **kwargs)


_KINDS = (
    _Kind(patches.CAUSAL_CONVOLUTION, causal_convolution, best_chunk=None),
    _Kind(patches.GATED_DELTA_RULE, gated_delta_rule, best_chunk=64),
    _Kind(patches.CHANNELWISE_DELTA_RULE, gated_delta_rule, best_chunk=16),
    _Kind(patches.STATE_SPACE_DUALITY, state_space_duality, best_chunk=64),
    _Kind(patches.LIGHTNING_ATTENTION, lightning_attention, best_chunk=64, is_layer=has_fixed_decay),
    _Kind(patches.SELECTIVE_SCAN, selective_scan, best_chunk=32),
    _Kind(patches.GATED_LINEAR_RECURRENCE, gated_linear_recurrence, best_chunk=None, is_layer=lambda _: True),
    _Kind(patches.PADDED_CONVOLUTION, padded_convolution, best_chunk=None, is_layer=is_padded_to_be_causal),
    _Kind(patches.COUNTED_POSITIONS, counted_positions, best_chunk=None, is_layer=counts_positions),
)
# The probes of a model give it at most this many tokens.
_PROBED_LENGTH = 4


class RecurrentLayers(torch.nn.Module):
    """The state of all of a model's recurrent layers. `run` calls the model on a row of tokens."""

    levels: Tensor

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, run: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._copies = _copies_in(model)
        # The copy that each of the model's calls reaches, in order.
        self._calls: list[_Copy] = []
        # How many of those the current call of the model has made.
        self.calls_made = 0
        if self._copies:
            self.take_up_to(_PROBED_LENGTH)
            with self._replaced(self._first_call):
                run(torch.arange(1, _PROBED_LENGTH + 1)[None])
            self._copies = list(dict.fromkeys(self._calls))

    @property
    def count(self) -> int:
        return len(self._calls)

    def best_chunk(self, wanted: int) -> int:
        return min([wanted, *(kind.best_chunk for _, kind in self._copies if kind.best_chunk)])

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
        if not self._calls:
            yield
            return
        self.calls_made = 0
        masks = Masks(self.levels, length)
        goes_on = position > 0

        def call(copy: _Copy, *args: Any, **kwargs: Any) -> Any:
            name = f"state_{self.calls_made}"
            self.calls_made += 1
            chunk = Chunk(
                # A product with zero would keep a NaN of the text before.
                read_state=lambda *_: getattr(self, name).where(goes_on, 0),
                write_state=lambda state: getattr(self, name).copy_(state),
                masks=masks,
            )
            return copy.compute(chunk, *args, **kwargs)

        with self._replaced(call):
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Makes the layers give zeros within the block, so that no token affects another through them."""
        originals = {copy: getattr(copy.owner, copy.kind.patch.name) for copy in self._copies}

        def call(copy: _Copy, *args: Any, **kwargs: Any) -> Any:
            return tree_map_only(Tensor, torch.zeros_like, originals[copy](*args, **kwargs))

        with self._replaced(call):
            yield

    def _first_call(self, copy: _Copy, *args: Any, **kwargs: Any) -> Any:
        """Computes a layer from the start of a text, and gives it a buffer for its state."""
        name = f"state_{self.count}"
        self._calls.append(copy)
        chunk = Chunk(
            read_state=torch.zeros,
            write_state=lambda state: self.register_buffer(name, torch.zeros(state.shape)),
            masks=Masks(self.levels, _PROBED_LENGTH),
        )
        return copy.compute(chunk, *args, **kwargs)

    @contextmanager
    def _replaced(self, call: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for copy in self._copies:
                stack.enter_context(copy.kind.patch.applied(partial(call, copy), on=copy.owner))
            yield


def _copies_in(model: torch.nn.Module) -> list[_Copy]:
    python_modules = dict.fromkeys(sys.modules[type(module).__module__] for module in model.modules())
    copies = []
    for kind in _KINDS:
        owners = filter(kind.is_layer, model.modules()) if kind.is_layer else python_modules
        copies += [_Copy(owner, kind) for owner in owners if hasattr(owner, kind.patch.name)]
    return copies
