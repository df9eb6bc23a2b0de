"""Large weights wait on disk between lowering and saving."""

import gc
import hashlib
import multiprocessing
import pickle
import tempfile
import threading

import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.named_data import blobs
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.processes import open_files_in
from ptekit.tests.support.runners import simulate

X = randn(1, 1500)


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Otherwise this test's weights would be appended to a file that an earlier test left open.
    monkeypatch.setattr(blobs, "_thread", threading.local())


def transposed():
    return seeded(Function(lambda m, x: x @ m.weight, weight=nn.Parameter(torch.empty(1500, 1500))))


def test_a_large_weight_is_a_snapshot_and_leaves_no_file(tmp_path):
    model = transposed()
    lowered, expected = ptekit.lower(model, (X,)), model(X).detach()
    assert (open_files_in(tmp_path), list(tmp_path.glob("ptekit-*"))) == ([model.weight.nbytes], [])
    model.weight.data.zero_()
    assert_close(simulate(lowered.buffer, [[X]]), expected)
    del lowered
    gc.collect()
    assert not open_files_in(tmp_path)


def test_many_weights_share_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "_LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(blobs, "_FULL_SPOOL_BYTES", 16_000)
    weights = randn(3000, 4)
    stored = [blobs.blob_of(row)[1] for row in weights]
    assert open_files_in(tmp_path) == [16_000] * 3
    assert b"".join(blob.to_bytes() for blob in stored) == weights.numpy().tobytes()
    assert pickle.loads(pickle.dumps(stored[7])) == weights[7].numpy().tobytes()
    del stored[1:]
    assert open_files_in(tmp_path) == [16_000]


def test_a_spilled_weight_is_not_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "_CHUNK_BYTES", 1 << 20)
    weight = randn(1000, 1000)
    spilled = Spill().moved(weight)
    files = open_files_in(tmp_path)
    digest, blob = blobs.blob_of(spilled[1:])
    expected = weight[1:].numpy().tobytes()
    assert open_files_in(tmp_path) == files
    assert blobs.blob_of(spilled.T)[1].to_bytes() == weight.T.numpy().tobytes()
    del spilled
    assert (digest, blob.prefix(5)) == (hashlib.sha256(expected).hexdigest(), expected[:5])
    assert pickle.loads(pickle.dumps(blob)) == expected


def test_neither_side_of_a_fork_loses_weights(tmp_path):
    held = [ptekit.lower(transposed(), (X,))]
    expected = hashlib.sha256(held[0].save(tmp_path / "m.pte")[0].read_bytes()).hexdigest()
    ones, twos = torch.ones(1 << 19), torch.full((1 << 19,), 2.0)
    parent, child = multiprocessing.Pipe()

    def in_child():
        child.recv()
        own = blobs.blob_of(twos)[1]
        child.send((held.pop().sha256(), own.to_bytes() == twos.numpy().tobytes()))
        gc.collect()

    (process := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.close()
    written_meanwhile = blobs.blob_of(ones)[1]
    parent.send("go on")
    assert parent.recv() == (expected, True)
    process.join()
    assert (held[0].sha256(), written_meanwhile.to_bytes()) == (expected, ones.numpy().tobytes())


def test_with_no_room_on_disk_the_bytes_are_the_same(monkeypatch):
    expected = ptekit.lower(transposed(), (X,)).buffer

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.pwrite", full)
    assert ptekit.lower(transposed(), (X,)).buffer == expected


@pytest.mark.extended
def test_a_size_beyond_the_format_is_named():
    with pytest.raises(ptekit.PtekitError, match=r"aten\.expand.* has a size of 2147483648.*32 bits"):
        ptekit.lower(Function(lambda x: x.expand(2**31)), (torch.ones(1, dtype=torch.uint8),))
