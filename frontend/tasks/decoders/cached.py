"""A transformers decoder whose keys and values stay in buffers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.decoder_operators import attend, attend_ring, rows_at, write_ring, write_rows
from ptekit.exir_ext.offload.mapped_files import untouched_zeros
from ptekit.frontend.tasks.decoders.attention import attending, find_layers
from ptekit.frontend.tasks.decoders.compact_cache import CompactCache
from ptekit.frontend.tasks.decoders.experts import use_expert_operator
from ptekit.frontend.tasks.decoders.indexers import Indexers
from ptekit.frontend.tasks.decoders.rotary import Rotary

# A key's mark takes a whole texel. The penalty fits float16, and leaves a key no weight at any usual scale.
_MARK_SIZE = 4
_PENALTY = 2.0**15


class Position:
    """A stub of transformers' cache that has only a length, from which many models take their position."""

    def __init__(self, position: torch.Tensor) -> None:
        self._position = position

    def get_seq_length(self, *_: object, **__: object) -> torch.Tensor:
        return self._position

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object) -> Any:
        return key, value


class CachedDecoder(torch.nn.Module):
    """Wraps a model, which it modifies, with a KV cache for each attention layer.

    `run` is as for `find_layers`. `encoded_length` is the upper bound on the length of an encoder's output.
    """

    def __init__(
        self,
        model: Any,
        run: Callable[[torch.Tensor], torch.Tensor],
        context: int,
        encoded_length: int = 0,
        *,
        may_lack_attention: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        _keep_every_query(model)
        use_expert_operator(model)
        run_briefly = partial(run, torch.arange(1, 5)[None])
        self._indexers = Indexers(model, run_briefly, context)
        with self._indexers.skipped():
            self.layers = find_layers(model, run, context, may_lack_attention)
            with attending(model, _stub_attention):
                self._rotary = Rotary(model, run_briefly, context)
        self.rescaled_beyond = self._rotary.rescaled_beyond
        biases: dict[torch.Tensor, str] = {}
        for number, layer in enumerate(self.layers):
            length = context if layer.is_causal else encoded_length
            heads, key_size = layer.key_shape
            if layer.is_blocked:
                key_size += _MARK_SIZE
                self.register_buffer(f"marks_{layer.window}", _block_marks(layer.window, context))
            self.register_buffer(f"keys_{number}", untouched_zeros(1, length, heads, key_size))
            self.register_buffer(f"values_{number}", untouched_zeros(1, length, *layer.value_shape))
            if layer.bias is not None and layer.bias not in biases:
                biases[layer.bias] = f"bias_{number}"
                self.register_buffer(biases[layer.bias], layer.bias)
        self._bias_names = [None if layer.bias is None else biases[layer.bias] for layer in self.layers]
        # The numbers of the layers whose caches are rings.
        self.rings: list[int] = []
        # How many attention layers the current call has passed.
        self.attention_calls = 0

    def ring_lengths(self, chunk: int) -> dict[int, int]:
        """Returns, by layer, each ring that would be shorter than its cache, for calls of `chunk` tokens.

        A call writes all its rows before it attends, so its last row must not replace its first one's window.
        """
        lengths = {
            number: layer.window + chunk - 1 for number, layer in enumerate(self.layers) if layer.window
        }
        return {
            number: length
            for number, length in lengths.items()
            if length < getattr(self, f"keys_{number}").shape[1]
        }

    def keep_rings(self, lengths: Mapping[int, int]) -> None:
        """Replaces some layers' caches with empty rings, of the lengths from `ring_lengths`."""
        for number, length in lengths.items():
            self.rings.append(number)
            for name in (f"keys_{number}", f"values_{number}"):
                cache = getattr(self, name)
                setattr(self, name, cache.new_zeros(1, length, *cache.shape[2:]))

    def cached(self, call: Callable[[], Any], position: torch.Tensor, encoded_position: Any = None) -> Any:
        """Runs `call`, and writes the model's new keys and values into the caches at these positions."""
        self.attention_calls = 0

        def handler(
            query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: Any, settings: dict[str, Any]
        ) -> torch.Tensor:
            number = self.attention_calls
            self.attention_calls += 1
            start = position if self.layers[number].is_causal else encoded_position
            if self.layers[number].is_blocked:
                query, key = self._marked(self.layers[number].window, query, key, start)
            return self._attend(number, query, key, value, start, settings.get("s_aux"))

        with attending(self.model, handler), self._rotary.at(position), self._indexers.skipped():
            return call()

    def causal_caches(self) -> list[torch.Tensor]:
        """Returns the self-attention KV caches, each as (1, positions, heads, head size)."""
        return [self.get_buffer(name) for name in self._causal_cache_names()]

    @contextmanager
    def using_compact_caches(self) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
        """Gives self-attention empty compact caches within the block, so that its own stay untouched.

        It yields the buffer that each stands for.
        """
        buffers = {name: self.get_buffer(name) for name in self._causal_cache_names()}
        for name, buffer in buffers.items():
            setattr(self, name, CompactCache.zeros_like(buffer))
        try:
            yield {self.get_buffer(name): buffer for name, buffer in buffers.items()}
        finally:
            for name, buffer in buffers.items():
                setattr(self, name, buffer)

    def _causal_cache_names(self) -> list[str]:
        numbers = [number for number, layer in enumerate(self.layers) if layer.is_causal]
        return [f"{name}_{number}" for number in numbers for name in ("keys", "values")]

    def _attend(
        self,
        number: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        start: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Writes one layer's new keys and values at `start`, and attends to its cache."""
        layer = self.layers[number]
        write, read = (write_ring, attend_ring) if number in self.rings else (write_rows, attend)
        keys = self._write(write, f"keys_{number}", key, start)
        values = self._write(write, f"values_{number}", value, start)
        bias_name = self._bias_names[number]
        bias = getattr(self, bias_name) if bias_name else None
        settings = (layer.is_causal, layer.scale, layer.window, layer.cap, bias, sinks)
        return read(query.transpose(1, 2), keys, values, start, key.shape[2], *settings)

    def _marked(
        self, block: int, query: torch.Tensor, key: torch.Tensor, start: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appends columns whose product is 0 within a block, and rules out a key of the block before.

        A window of a block's length hides all earlier blocks. So any backend's sliding window will do.
        """
        marks = rows_at(getattr(self, f"marks_{block}"), start, key.shape[2])
        penalties = (marks - 1) * _PENALTY
        return (
            torch.cat([query, penalties.expand(*query.shape[:3], -1)], -1),
            torch.cat([key, marks.expand(*key.shape[:3], -1)], -1),
        )

    def _write(
        self, write: Callable[..., torch.Tensor], name: str, rows: torch.Tensor, position: torch.Tensor
    ) -> torch.Tensor:
        cache = getattr(self, name)
        updated = write(cache, rows.transpose(1, 2), position)
        cache.copy_(updated)
        return updated


def _keep_every_query(model: torch.nn.Module) -> None:
    """Tells only the head that one token's logits are wanted. Other layers might then drop queries."""
    for module in model.modules():
        is_inner = module is not model and not hasattr(module, "lm_head")
        if is_inner and "logits_to_keep" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"logits_to_keep": slice(None)}), with_kwargs=True
            )


def _block_marks(block: int, context: int) -> torch.Tensor:
    """Returns a row for each position, with a one in the column of its block's parity."""
    return torch.nn.functional.one_hot(torch.arange(context) // block % 2, _MARK_SIZE).float()


def _stub_attention(query: torch.Tensor, _key: torch.Tensor, value: torch.Tensor, *_: object) -> torch.Tensor:
    """Returns zeros in the shape of the attention's output."""
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
