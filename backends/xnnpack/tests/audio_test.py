"""Recurrent layers and spectra, for which ExecuTorch's own exporter finds no kernels."""

import torch
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.runners import real_runtime


def test_a_recurrent_denoiser_with_a_dynamic_length():
    def forward(m, x):
        spectrum = torch.stft(x, 16, 8, window=m.window, return_complex=True)
        mask = m.rnn(spectrum.abs().mT)[0].mT
        return torch.istft(spectrum * mask, 16, 8, window=m.window, length=x.shape[0])

    model = Function(forward, rnn=seeded(nn.RNN(9, 9)), window=torch.hann_window(16).sqrt())
    shapes = torch.export.ShapesCollection()
    shapes[x := randn(20)] = {0: Dim("n", min=9, max=26)}
    lowered = ptekit.lower(model, (x,), "xnnpack", dynamic_shapes=shapes)
    assert_matches_eager(real_runtime, lowered.buffer, model, [x], [randn(9)], [randn(26)])
