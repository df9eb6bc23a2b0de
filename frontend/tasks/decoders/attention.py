"""Learns what each attention layer of a transformers model does, through the library's own hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.sources.models.hubs import library_of

# transformers makes masks only for an implementation that has a function for them.
_WITH_MASKS, _WITHOUT_MASKS = "ptekit_probe", "ptekit"
_handlers: ContextVar[tuple[Callable[..., torch.Tensor], Any]] = ContextVar("handlers")
_MASK_ROWS_TRIED = 17


class OwnAttention(Refusal):
    """The model has no layer that these hooks reach."""


def use_attention(model: torch.nn.Module, name: str) -> None:
    """`set_attn_implementation` would miss the copies of a configuration that T5's halves have."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "get_text_config"):
            config._attn_implementation = name


@contextmanager
def attending(
    model: torch.nn.Module, handler: Callable[..., torch.Tensor], make_mask: Any = None
) -> Iterator[None]:
    """`handler` gets each layer's queries, keys and values, heads first, then its mask and its settings."""
    transformers = library_of("hf")
    for name in (_WITH_MASKS, _WITHOUT_MASKS):
        transformers.AttentionInterface.register(name, _attend)
    transformers.AttentionMaskInterface.register(_WITH_MASKS, lambda **facts: _handlers.get()[1](**facts))
    use_attention(model, _WITH_MASKS if make_mask else _WITHOUT_MASKS)
    token = _handlers.set((handler, make_mask))
    try:
        yield
    finally:
        _handlers.reset(token)


def _attend(_: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **settings: Any) -> Any:
    return _handlers.get()[0](query, key, value, attention_mask, settings), None


@dataclass(frozen=True)
class Layer:
    """Its fields are as `ptekit::attend` takes them."""

    heads: int
    # Heads, and the size of each.
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    # If not, it attends to an encoder's output.
    is_causal: bool
    scale: float
    window: int
    cap: float
    bias: torch.Tensor | None


@torch.no_grad()
def find_layers(
    model: torch.nn.Module, run: Callable[[torch.Tensor], torch.Tensor], context: int
) -> list[Layer]:
    """In the order of their calls. `run` gives the last logits for a row of tokens, with no cache.

    An encoder's output must have a length of 3 there. Raises a Refusal if a cache could not serve the model.
    """
    tokens = torch.arange(1, 5)[None]
    layers, logits = _probe(model, lambda: run(tokens), context)
    if not layers:
        raise OwnAttention("its attention does not go through transformers' AttentionInterface")
    _, others = _probe(model, lambda: run(torch.tensor([[3, 1, 2, 4]])), context)
    require(
        (logits - others).abs().max() <= 1e-5 * logits.abs().max(),
        "it carries state from token to token outside attention, as in a convolution or a recurrence",
    )
    if any(layer.bias is not None for layer in layers):
        layers, _ = _probe(model, lambda: run(torch.ones(1, context, dtype=torch.int64)), context)
    return layers


def _probe(
    model: torch.nn.Module, run: Callable[[], torch.Tensor], context: int
) -> tuple[list[Layer], torch.Tensor]:
    """Attention gives zeros here, so the last logits can depend on earlier tokens only in some other way."""
    layers, masks, tables = list[Layer](), dict[torch.Tensor, Any](), dict[Any, torch.Tensor]()

    def make_mask(q_length: int, kv_length: int, mask_function: Any, **_: Any) -> torch.Tensor:
        masks[mask := torch.zeros(1, 1, q_length, kv_length)] = mask_function
        return mask

    def handler(query: Any, key: Any, value: Any, mask: Any, settings: dict[str, Any]) -> torch.Tensor:
        require(settings.get("s_aux") is None, "its attention has sinks")
        require(mask is None or mask in masks, "it makes attention masks of its own")
        is_causal, bias = key.shape[2] == query.shape[2], settings.get("position_bias")
        window = (
            (_window(masks[mask], context) if mask is not None else settings.get("sliding_window"))
            if is_causal
            else 0
        )
        if bias is not None and bias.any() and bias not in tables:
            tables[bias] = _by_distance(bias, is_causal)
        scale = settings.get("scaling") or query.shape[3] ** -0.5
        shapes = ((x.shape[1], x.shape[3]) for x in (key, value))
        limited, cap = window if window and window < context else 0, settings.get("softcap") or 0
        layers.append(
            Layer(
                query.shape[1],
                next(shapes),
                next(shapes),
                is_causal,
                float(scale),
                limited,
                float(cap),
                tables.get(bias),
            )
        )
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    with attending(model, handler, make_mask):
        return layers, run()


def _window(is_visible: Callable[..., torch.Tensor], context: int) -> int:
    """How many of the last keys a query sees."""
    queries, keys = torch.linspace(0, context - 1, _MASK_ROWS_TRIED).long()[:, None], torch.arange(context)
    zero = torch.zeros((), dtype=torch.int64)
    seen = is_visible(zero, zero, queries, keys).expand(len(queries), context)
    window = int(seen[-1].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise Refusal("its attention is neither causal nor within a sliding window")
    return window


def _by_distance(bias: torch.Tensor, is_causal: bool) -> torch.Tensor:
    is_relative = is_causal and bias[0, :, 1:, 1:].tril().equal(bias[0, :, :-1, :-1].tril())
    require(is_relative, "its attention has a bias that does not follow from the distance alone")
    return bias[0, :, :, 0].clone()
