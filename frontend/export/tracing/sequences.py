"""Keeps a length dynamic while a recurrent layer or `istft` is traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ptekit.exir_ext import sequence_operators
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.torch_internals import SEQUENCE_PACKING
from ptekit.frontend.eager.running import model_line

_TWINS: dict[Callable[..., Any], Any] = {
    torch.lstm: sequence_operators.lstm,
    torch.gru: sequence_operators.gru,
    torch.rnn_tanh: sequence_operators.rnn_tanh,
    torch.rnn_relu: sequence_operators.rnn_relu,
    torch.istft: sequence_operators.istft,
    torch.Tensor.istft: sequence_operators.istft,
}


class _PackedSequenceError(Exception):
    """The model packs or unpacks a sequence."""


@contextmanager
def sequences_kept_whole() -> Iterator[None]:
    """Makes those functions call their twins in `sequence_operators`, and refuses a packed sequence."""
    try:
        with _CallingTwins():
            yield
    except _PackedSequenceError as error:
        raise PtekitError(
            "the model uses a PackedSequence, whose sizes depend on the values of its lengths"
            f"{model_line(error)}\nGive the layer the padded batch, or one sequence at a time"
        ) from error


class _CallingTwins(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in SEQUENCE_PACKING:
            raise _PackedSequenceError
        kwargs = dict(kwargs or {})
        if func is torch.istft and "input" in kwargs:
            # The operator's schema has another name for it.
            args = (kwargs.pop("input"),)
        return _TWINS.get(func, func)(*args, **kwargs)
