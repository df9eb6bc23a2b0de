"""Large weights wait on disk between lowering and saving."""

import gc
import tempfile

import pytest
import torch
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.runners import simulate

X = randn(1, 1500)


def transposed():
    return seeded(Function(lambda m, x: x @ m.weight, weight=nn.Parameter(torch.empty(1500, 1500))))


def test_a_large_weight_is_a_snapshot_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = transposed()
    lowered, expected = ptekit.lower(model, (X,)), model(X).detach()
    assert [file.stat().st_size for file in tmp_path.glob("ptekit-*")] == [model.weight.nbytes]
    model.weight.data.zero_()
    assert_close(simulate(lowered.buffer, [[X]]), expected)
    del lowered
    gc.collect()
    assert not list(tmp_path.glob("ptekit-*"))


def test_with_no_room_on_disk_the_bytes_are_the_same(monkeypatch):
    expected = ptekit.lower(transposed(), (X,)).buffer

    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("ptekit.exir_ext.blobs.tempfile", type("Full", (), {"mkstemp": staticmethod(full)}))
    assert ptekit.lower(transposed(), (X,)).buffer == expected


def test_a_size_beyond_the_format_is_named():
    with pytest.raises(ptekit.PtekitError, match=r"aten\.expand.* has a size of 2147483648.*32 bits"):
        ptekit.lower(Function(lambda x: x.expand(2**31)), (torch.ones(1, dtype=torch.uint8),))
