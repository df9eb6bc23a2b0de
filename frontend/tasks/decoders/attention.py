"""Learns what each attention layer of a transformers model does, through the library's own hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.sources.models.hubs import library_of

# transformers makes masks only for an implementation that has a function for them.
_WITH_MASKS = "ptekit_probe"
_WITHOUT_MASKS = "ptekit"
# A mask is tested at this many query positions, spread over the context.
_MASK_ROWS_TRIED = 17
UNKNOWN_STATE = "it carries state from token to token outside attention, in an unknown kind of layer"


class _Handlers(NamedTuple):
    attention: Callable[..., torch.Tensor]
    make_mask: Any


_handlers: ContextVar[_Handlers] = ContextVar("handlers")


class OwnAttention(Refusal):
    """The model computes attention in its own code, or gives it masks or biases of an unknown kind."""


def use_attention(model: torch.nn.Module, name: str) -> None:
    """Selects an attention implementation in every config of a model.

    `set_attn_implementation` would miss the copies of the config that T5's encoder and decoder have.
    """
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "get_text_config"):
            config._attn_implementation = name


@contextmanager
def attending(
    model: torch.nn.Module, handler: Callable[..., torch.Tensor], make_mask: Any = None
) -> Iterator[None]:
    """Makes `handler` compute the model's attention within the block.

    It gets each layer's queries, keys and values, heads first, and then the layer's mask and settings.
    """
    transformers = library_of("hf")
    for name in (_WITH_MASKS, _WITHOUT_MASKS):
        transformers.AttentionInterface.register(name, _attend)
    transformers.AttentionMaskInterface.register(_WITH_MASKS, _make_mask)
    use_attention(model, _WITH_MASKS if make_mask else _WITHOUT_MASKS)
    token = _handlers.set(_Handlers(handler, make_mask))
    try:
        yield
    finally:
        _handlers.reset(token)


def _attend(_: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **settings: Any) -> Any:
    return _handlers.get().attention(query, key, value, attention_mask, settings), None


def _make_mask(**arguments: Any) -> torch.Tensor:
    return _handlers.get().make_mask(**arguments)


@dataclass(frozen=True)
class Layer:
    """The settings of one attention layer, as `ptekit::attend` takes them."""

    heads: int
    # Each shape is the number of heads, and the size of one.
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    # A layer that is not causal attends to an encoder's output.
    is_causal: bool
    scale: float
    # The sliding window, and the soft cap on the scores. Each is 0 if the layer has none.
    window: int
    cap: float
    # Whether the text is cut into blocks of the window's length, and a query sees only its own block.
    is_blocked: bool
    # The position bias, by head and by the distance from query to key.
    bias: torch.Tensor | None


@torch.no_grad()
def find_layers(
    model: torch.nn.Module,
    run: Callable[[torch.Tensor], torch.Tensor],
    context: int,
    may_have_none: bool = False,
) -> list[Layer]:
    """Returns a model's attention layers, in the order of their calls.

    `run` returns the last logits for a row of tokens, with no KV cache. An encoder's output must have a
    length of 3 there. Raises a Refusal if a KV cache could not serve the model.
    """
    tokens = torch.arange(1, 5)[None]
    layers, last_rows, is_complete = _probe(model, lambda: run(tokens), context)
    if not (layers or may_have_none):
        raise OwnAttention("its attention does not go through transformers' AttentionInterface")
    after_other_tokens = _probe(model, lambda: run(torch.tensor([[3, 4, 2, 4]])), context).last_rows
    for row, other in zip(last_rows, after_other_tokens, strict=True):
        require((row - other).abs().max() <= 1e-5 * row.abs().max(), UNKNOWN_STATE)
    if is_complete:
        return layers
    return _probe(model, lambda: run(torch.ones(1, context, dtype=torch.int64)), context).layers


class _Findings(NamedTuple):
    layers: list[Layer]
    # The last token's queries, keys, values and logits.
    last_rows: list[torch.Tensor]
    # Whether the layers' settings hold for the whole context. Some biases and masks end with the tokens.
    is_complete: bool


def _probe(model: torch.nn.Module, run: Callable[[], torch.Tensor], context: int) -> _Findings:
    """Calls `run`, and describes the attention layers that it reached.

    Attention gives zeros here, so the last token's rows can depend on earlier tokens only in some other way.
    """
    has_short_mask = False
    layers: list[Layer] = []
    last_rows: list[torch.Tensor] = []
    mask_functions: dict[torch.Tensor, Callable[..., torch.Tensor]] = {}
    bias_tables: dict[torch.Tensor, torch.Tensor] = {}

    def make_mask(q_length: int, kv_length: int, mask_function: Any, **_: Any) -> torch.Tensor:
        mask = torch.zeros(1, 1, q_length, kv_length)
        mask_functions[mask] = mask_function
        return mask

    def handler(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        settings: dict[str, Any],
    ) -> torch.Tensor:
        nonlocal has_short_mask
        if mask is not None and not mask.numel():
            # The layer's indexer has been taken out.
            mask = None
        if not (mask is None or mask in mask_functions):
            raise OwnAttention("it makes attention masks of its own")
        _, heads, length, head_size = query.shape
        is_causal = key.shape[2] == length
        if is_causal:
            last_rows.extend(x[0, :, -1].clone() for x in (query, key, value))
        is_blocked = False
        if not is_causal:
            window = 0
        elif mask is None:
            window = settings.get("sliding_window") or 0
        else:
            try:
                window, is_blocked = _window(mask_functions[mask], context)
            except IndexError:
                # The mask's function looks something up for each of the tokens.
                window, is_blocked = _window(mask_functions[mask], length)
                has_short_mask = True
        bias = settings.get("position_bias")
        if bias is not None and bias.any() and bias not in bias_tables:
            bias_tables[bias] = _by_distance(bias, is_causal)
        layers.append(
            Layer(
                heads=heads,
                key_shape=(key.shape[1], key.shape[3]),
                value_shape=(value.shape[1], value.shape[3]),
                is_causal=is_causal,
                scale=float(settings.get("scaling") or head_size**-0.5),
                window=window if window < context else 0,
                cap=float(settings.get("softcap") or 0),
                is_blocked=is_blocked,
                bias=None if bias is None else bias_tables.get(bias),
            )
        )
        return query.new_zeros(1, length, heads, value.shape[3])

    with attending(model, handler, make_mask):
        logits = run()
    return _Findings(layers, [*last_rows, logits], is_complete=not (bias_tables or has_short_mask))


def _window(is_visible: Callable[..., torch.Tensor], context: int) -> tuple[int, bool]:
    """Returns the most keys that a query sees under a mask function, and whether those are a fixed block."""
    queries = torch.linspace(0, context - 1, _MASK_ROWS_TRIED).long()[:, None]
    keys = torch.arange(context)
    # The function also takes the index of a batch and of a head.
    zero = torch.zeros((), dtype=torch.int64)
    seen = is_visible(zero, zero, queries, keys).expand(len(queries), context)
    window = int(is_visible(zero, zero, keys[:, None], keys[:1]).sum())
    if seen.equal((keys <= queries) & (keys > queries - window)):
        return window, False
    if window and seen.equal((keys <= queries) & (keys // window == queries // window)):
        return window, True
    raise Refusal("its attention is not causal over the whole text, a sliding window or fixed blocks")


def _by_distance(bias: torch.Tensor, is_causal: bool) -> torch.Tensor:
    """Turns a position bias into a table by head and distance, or refuses one that is not relative."""
    is_relative = is_causal and bias[0, :, 1:, 1:].tril().equal(bias[0, :, :-1, :-1].tril())
    if not is_relative:
        raise OwnAttention("its attention has a bias that does not follow from the distance alone")
    return bias[0, :, :, 0].clone()
