"""Exports beside other threads, and what a loaded program knows of a delegate."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import randn, seeded

X = randn(2, 8)


def test_threads_lower_and_call_at_once(tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    models = [seeded(nn.Sequential(nn.Linear(8, 8 + extra), nn.ReLU())) for extra in range(4)]
    alone = [ptekit.lower(model, (X,)) for model in models]
    expected = models[0](X)
    with ptekit.load(alone[0].save(tmp_path / "m.pte")[0]) as program, ThreadPoolExecutor(4) as pool:
        exports = [pool.submit(ptekit.lower, model, (X,)) for model in models * 2]
        for export in exports:
            assert_close(program(X), expected)
            export.result()
    assert [each.result().buffer for each in exports] == [each.buffer for each in alone * 2]


class Summing(nn.Embedding):
    def __init__(self):
        super().__init__(10, 4)
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, token):
        return self.total.add_(super().forward(token)) * 2


def test_the_interpreter_rejects_a_call_and_keeps_a_delegates_state(tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    model, token = seeded(Summing()), torch.tensor([3])
    lowered = ptekit.lower(model, (token,), options={"operator_blocklist": "aten.embedding"})
    with ptekit.load(lowered.save(tmp_path / "m.pte")[0]) as program:
        assert program.inspection.method().delegates[0].facts.has_state
        assert_close(program(token), model(token))
        with pytest.raises(CallRejected) as rejected:
            program(torch.tensor([500]))
        assert rejected.value.instruction is not None
        assert_close(program(token), model(token))


def test_a_delegate_with_no_state_says_so(tmp_path):
    (path,) = ptekit.lower(seeded(nn.Linear(8, 8)), (X,)).save(tmp_path / "m.pte")
    assert ptekit.inspect(path).method().delegates[0].facts.has_state is False
