"""A quantized language model is exported from its checkpoint's files, with no copy of it in memory."""

import ctypes
import gc
import re
from pathlib import Path

import pytest
import torch
import transformers

import ptekit
from ptekit.exir_ext.channels import advance, announce
from ptekit.exir_ext.offload import linear, mapped_files
from ptekit.frontend.sources.models import lazy_checkpoints
from ptekit.tests.support.decoders import saved, small, tokenizer

SETTINGS = {"task": "text-generation", "context": 16}


@pytest.fixture
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(linear, "LARGE_WEIGHT", 256)
    monkeypatch.setattr(lazy_checkpoints, "LARGE_WEIGHT", 256)
    monkeypatch.setattr(mapped_files, "_SMALLEST_SPILLED", 1)


@pytest.mark.usefixtures("small_weights_count_as_large")
@pytest.mark.parametrize(
    ("family", "settings", "dtype", "export"),
    [
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, {"quantize": "int4"}),
        # Its weights are transposed, and it has a table of positions.
        ("gpt2", {}, torch.float32, {"quantize": "int8", "calibration": "w1 w2 w3 " * 12}),
        # transformers stacks its experts as it loads them.
        ("mixtral", {"num_local_experts": 3}, torch.float16, {"quantize": "int4"}),
    ],
)
def test_shards_give_the_same_file_as_the_model_in_memory(tmp_path, family, settings, dtype, export):
    model = small(family, num_hidden_layers=1, **settings).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    in_memory = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = ptekit.lower(in_memory, **SETTINGS, **export)
    assert ptekit.lower(tmp_path, **SETTINGS, **export).buffer == expected.buffer


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_no_step_of_an_export_holds_the_weights(tmp_path):
    def export(intermediate_size):
        model = small("llama", hidden_size=512, intermediate_size=intermediate_size, num_hidden_layers=2)
        weights = model.num_parameters()
        name = saved(model.bfloat16(), tmp_path / str(intermediate_size))
        del model
        gc.collect()
        before = resident_bytes()
        during, shares = [], []
        with announce.listening(lambda _: during.append(resident_bytes())), advance.listening(shares.append):
            ptekit.lower(name, **SETTINGS, quantize="int4")
        assert (shares[0], shares[-2:]) == (0, [1, None])
        return (max(during) - before) / weights

    # The first export of a process pages the libraries in.
    export(512)
    # The quantized weights alone take 0.625 bytes each.
    assert export(16_384) < 0.5


@pytest.mark.usefixtures("small_weights_count_as_large")
def test_a_damaged_checkpoint_is_refused(tmp_path):
    model = small("llama", num_hidden_layers=1)
    name = saved(model, tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ptekit.PtekitError, match=r"cannot load hf:.*not fully covered"):
        ptekit.lower(name, **SETTINGS, quantize="int4")
