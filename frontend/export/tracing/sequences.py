"""Keeps a length dynamic while a recurrent layer or `istft` is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from ptekit.exir_ext import sequence_operators
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.patches.sequences import ISTFT, PACKING_FUNCTIONS, RECURRENT_FUNCTIONS
from ptekit.frontend.eager.running import model_line


@contextmanager
def sequences_kept_whole() -> Iterator[None]:
    """Makes the model call the twins in `sequence_operators`, and refuses a packed sequence."""
    try:
        with (
            RECURRENT_FUNCTIONS.applied(_RecurrentFunctions()),
            PACKING_FUNCTIONS.applied(_PackingFunctions()),
            ISTFT.applied(_istft, on=torch),
        ):
            yield
    except _PackedSequenceError as error:
        raise PtekitError(
            "the model uses a PackedSequence, whose sizes depend on the values of its lengths"
            f"{model_line(error)}\nGive the layer the padded batch, or one sequence at a time"
        ) from error


class _RecurrentFunctions:
    """Has a twin for each layer's function, and PyTorch's own for the cells."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sequence_operators, name, None) or getattr(torch, name)


class _PackedSequenceError(Exception):
    """The model packs or unpacks a sequence."""


class _PackingFunctions:
    def __getattr__(self, name: str) -> NoReturn:
        raise _PackedSequenceError


def _istft(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Takes the spectrum under the name that `torch.istft` has for it, which is not the operator's."""
    return sequence_operators.istft(input, *args, **kwargs)
