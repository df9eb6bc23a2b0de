"""Named data is stored once by content, where and how the backend asks."""

import hashlib

import pytest
import torch

from ptekit.exir_ext.named_data import NamedData


def test_equal_bytes_are_stored_once_and_later_writes_do_not_reach_them():
    data = NamedData(alignment=64)
    weight = torch.arange(6, dtype=torch.int8).view(2, 3)
    key = data.add(weight.T)
    assert key == data.add(bytes([0, 3, 1, 4, 2, 5])) != data.add(weight)
    weight.zero_()
    output = data.output()
    entry = output.pte_data[key]
    assert len(output.buffers) == 2
    assert (bytes(output.buffers[entry.buffer_index]), entry.alignment) == (bytes([0, 3, 1, 4, 2, 5]), 64)


def test_a_blob_goes_into_its_own_file_under_its_own_key():
    data = NamedData()
    inside = data.add(b"code", suffix=".so")
    outside = data.add(b"weight", prefix="w:", file="weights")
    assert outside == f"w:{hashlib.sha256(b'weight').hexdigest()}"
    output = data.output()
    assert (list(output.pte_data), list(output.external_data["weights"])) == ([inside], [outside])


def test_the_same_bytes_have_one_key_whatever_holds_them():
    data = NamedData()
    column = torch.tensor([[7, 8, 9]], dtype=torch.int16)[:, 0]
    buffer = bytearray([7, 0])
    (key,) = {data.add(holder) for holder in (buffer, memoryview(buffer), column, column.numpy())}
    buffer[0] = 0
    assert data[key] == bytes([7, 0])


def test_a_bad_alignment_is_refused():
    with pytest.raises(ValueError, match="alignment"):
        NamedData(0)
