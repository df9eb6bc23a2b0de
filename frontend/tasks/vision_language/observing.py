"""Observes what a model of images with text gives to its language model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.verdict import require

_EVERY_DECODERS_INPUTS = ("inputs_embeds", "attention_mask", "position_ids")


class _Reached(Exception):
    """The model has come to call its language model."""


def decoder_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Runs a model up to its language model, and returns the keyword arguments of that."""
    given: dict[str, Any] = {}

    def stop(_module: object, _args: object, kwargs: dict[str, Any]) -> NoReturn:
        given.update(kwargs)
        raise _Reached

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        model(**inputs, use_cache=False)
    require(given.get("inputs_embeds") is not None, "it does not give its language model rows of embeddings")
    return given


def require_rows_alone(given: Mapping[str, Any]) -> None:
    """Refuses a language model that takes features beside its rows, as for each of its layers."""
    others = [
        name
        for name, value in given.items()
        if name not in _EVERY_DECODERS_INPUTS
        and any(torch.is_tensor(leaf) and leaf.is_floating_point() for leaf in tree_leaves(value))
    ]
    require(
        not others,
        f"its language model takes {' and '.join(others)} beside its embeddings, "
        "and the runner passes it only those",
    )


def image_span(tokens: torch.Tensor, image_token: int) -> slice:
    """Returns the positions from a prompt's first image token to its last."""
    places = (tokens[0] == image_token).nonzero()
    return slice(int(places[0]), int(places[-1]) + 1)
