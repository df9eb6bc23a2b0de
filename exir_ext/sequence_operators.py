"""Twins of the ATen operators whose tracing would fix a dynamic length.

PyTorch finds a recurrent layer's shapes by running its steps, and `aten.istft` takes only a fixed `length`.
A twin has the same name and parameters, and computes its shapes directly. `functional_copy` decomposes it,
so no backend sees one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.torch_internals import check_sizes

aten = torch.ops.aten

_RECURRENT_SETTINGS = (
    "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, "
    "bool batch_first"
)
_library = torch.library.Library("ptekit", "FRAGMENT")
# Maps each twin to its ATen operator.
ORIGINALS: dict[Any, Any] = {}


def _define_twin(original: Any, signature: str, shapes: Callable[..., Any]) -> Any:
    name = original.overloadpacket.__name__
    _library.define(name + signature)
    _library.impl(name, original, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ptekit::{name}", shapes, lib=_library)
    twin = getattr(torch.ops.ptekit, name).default
    ORIGINALS[twin] = original
    return twin


def _recurrent_shapes(x: Tensor, initial: Tensor | list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = initial if isinstance(initial, list) else [initial]
    swap = partial(torch.transpose, dim0=0, dim1=1 if batch_first else 0)
    # Eager refuses an empty sequence too. A length that depends on data is then checked in the file.
    check_sizes(swap(x).shape[0] >= 1)
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    # As in eager, the output is stored step by step, whichever axis comes first.
    output = swap(x.new_empty(*swap(x).shape[:2], width))
    return output, *(state.new_empty(state.shape) for state in states)


def _istft_shape(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if length is None:
        covered = n_fft + (hop_length or n_fft // 4) * (spectrum.shape[-1] - 1)
        length = covered - n_fft // 2 * 2 if center else covered
    dtype = spectrum.dtype if return_complex else spectrum.dtype.to_real()
    return spectrum.new_empty(*spectrum.shape[:-2], length, dtype=dtype)


lstm = _define_twin(
    aten.lstm.input,
    f"(Tensor input, Tensor[] hx, {_RECURRENT_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    _recurrent_shapes,
)
gru, rnn_tanh, rnn_relu = (
    _define_twin(
        op, f"(Tensor input, Tensor hx, {_RECURRENT_SETTINGS}) -> (Tensor, Tensor)", _recurrent_shapes
    )
    for op in (aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
)
istft = _define_twin(
    aten.istft.default,
    "(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, "
    "bool center=True, bool normalized=False, bool? onesided=None, SymInt? length=None, "
    "bool return_complex=False) -> Tensor",
    _istft_shape,
)
