"""A text model with its head, as a module that takes tokens, a mask and perhaps token types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class TextHead(torch.nn.Module):
    """Calls a model that takes its tokenizer's keywords, and returns the outputs with these names."""

    def __init__(self, model: Any, output_names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.output_names = output_names

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, token_types: torch.Tensor | None = None
    ) -> Any:
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if token_types is not None:
            inputs["token_type_ids"] = token_types
        results = self.results(inputs)
        outputs = tuple(results[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def results(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return self.model(**inputs, return_dict=True)


class SequenceHead(TextHead):
    """A classifier of whole texts, with no size that depends on the tokens' values."""

    def results(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        with _LastSelectedRow():
            return super().results(inputs)


class _LastSelectedRow(TorchFunctionMode):
    """Makes `states[mask, :]` give only the last row that the mask selects, in a batch of one text.

    An encoder-decoder classifies the state of its last end token. It selects those of all its end tokens
    first, whose number a delegate cannot know. The export checks that the result is still the model's.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and _selects_tokens(*args):
            states, (mask, _) = args
            return _last_selected(states, mask)
        if func is torch.unique_consecutive and args[0].shape == (1,):
            # The model checks that each text of the batch has as many end tokens.
            return args[0]
        return func(*args, **(kwargs or {}))


def _selects_tokens(states: torch.Tensor, index: Any) -> bool:
    match index:
        case (torch.Tensor(dtype=torch.bool, ndim=2), slice(start=None, stop=None, step=None)):
            return states.ndim == 3
    return False


def _last_selected(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns one row. It is NaN if nothing is selected, where the model would raise an error."""
    selected = mask.float()
    ranks = selected * torch.arange(mask.shape[1]).float()
    weights = (selected * (ranks == ranks.amax(1, keepdim=True)).float())[..., None]
    return (states * weights).sum(1) / weights.sum(1)
