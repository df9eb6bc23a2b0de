"""A transformers decoder whose keys and values stay in buffers."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.frontend.tasks.decoders.attention import attending, find_layers
from ptekit.frontend.tasks.decoders.rotary import Rotary


class Position:
    """Passes for a cache, from which many models learn where their tokens stand. It keeps nothing."""

    def __init__(self, position: torch.Tensor) -> None:
        self._position = position

    def get_seq_length(self, *_: object, **__: object) -> torch.Tensor:
        return self._position

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object) -> Any:
        return key, value


class CachedDecoder(torch.nn.Module):
    """It takes over the model. `run` is as for `find_layers`. `encoded_length` bounds an encoder's output."""

    def __init__(
        self, model: Any, run: Callable[[torch.Tensor], torch.Tensor], context: int, encoded_length: int = 0
    ) -> None:
        super().__init__()
        self.model, self.layers = model, find_layers(model, run, context)
        with attending(model, lambda query, _, value, *__: _stand_in(query, value)):
            self._rotary = Rotary(model, lambda: run(torch.arange(1, 5)[None]), context)
        biases: dict[torch.Tensor, str] = {}
        for number, layer in enumerate(self.layers):
            length = context if layer.is_causal else encoded_length
            self.register_buffer(f"keys_{number}", torch.zeros(1, length, *layer.key_shape))
            self.register_buffer(f"values_{number}", torch.zeros(1, length, *layer.value_shape))
            if layer.bias is not None and layer.bias not in biases:
                self.register_buffer(biases.setdefault(layer.bias, f"bias_{number}"), layer.bias)
        self._bias_names = [None if layer.bias is None else biases[layer.bias] for layer in self.layers]

    def cached(self, call: Callable[[], Any], position: torch.Tensor, encoded_position: Any = None) -> Any:
        """Makes a call of the model, whose new keys and values go into the caches at these positions."""
        numbers = count()

        def handler(query: Any, key: Any, value: Any, *_: object) -> torch.Tensor:
            layer, bias = self.layers[number := next(numbers)], self._bias_names[number]
            at = position if layer.is_causal else encoded_position
            keys, values = self._write(f"keys_{number}", key, at), self._write(f"values_{number}", value, at)
            settings = layer.is_causal, layer.scale, layer.window, layer.cap, bias and getattr(self, bias)
            return attend(query.transpose(1, 2), keys, values, at, key.shape[2], *settings)

        with attending(self.model, handler), self._rotary.at(position):
            return call()

    def causal_caches(self) -> list[torch.Tensor]:
        """Gives views of the caches of the decoder's own tokens, positions first."""
        numbers = [number for number, layer in enumerate(self.layers) if layer.is_causal]
        return [getattr(self, f"{name}_{number}")[0] for number in numbers for name in ("keys", "values")]

    def _write(self, name: str, rows: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        updated = write_rows(cache := getattr(self, name), rows.transpose(1, 2), position)
        cache.copy_(updated)
        return updated


def _stand_in(query: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Anything of the right shape."""
    return query.new_ones(1, query.shape[2], query.shape[1], value.shape[3])
