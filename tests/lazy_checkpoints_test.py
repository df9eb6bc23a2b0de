"""A quantized language model is exported from its checkpoint's files, with no copy of it in memory."""

import errno
import os
import resource

import pytest
import torch
import transformers
from torchao import quantization as ao

import ptekit
from ptekit.exir_ext import chunks, decoder_operators
from ptekit.exir_ext.channels import advance, announce
from ptekit.exir_ext.offload import lazy_tensor, linear, mapped_files
from ptekit.frontend.sources.models import lazy_checkpoints, task_model
from ptekit.frontend.tasks.decoders import causal_checks
from ptekit.frontend.tasks.decoders.repeated_rows import RepeatedRows
from ptekit.tests.support import published
from ptekit.tests.support.commands import invoke
from ptekit.tests.support.decoders import saved, small, tokenizer
from ptekit.tests.support.models import randn
from ptekit.tests.support.resident import most_growth

SETTINGS = {"task": "text-generation", "context": 16}


@pytest.fixture
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(linear, "LARGE_WEIGHT", 256)
    monkeypatch.setattr(lazy_tensor, "LARGE_WEIGHT", 256)
    monkeypatch.setattr(lazy_checkpoints, "LARGE_WEIGHT", 256)
    monkeypatch.setattr(mapped_files, "_SMALLEST_MAPPED", 1)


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


def floats(model, folder):
    saved(model.bfloat16(), folder)
    return folder


def in_folder(write, *arguments, **settings):
    def writer(model, folder):
        write(model, folder, *arguments, **settings)
        return folder

    return writer


def gguf_file(model, folder):
    folder.mkdir()
    published.gguf_file(model, folder / "model.gguf")
    return folder / "model.gguf"


def adapter(write_base=floats, vocabulary=None, **settings):
    def writer(model, folder):
        base = write_base(model, folder / "base")
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        published.adapter(model, base, folder / "adapter", **settings)
        return folder / "adapter"

    return writer


FP8 = {"Linear": {"weights": {"type": "float", "strategy": "channel"}}}
# Each writes a model as a checkpoint, and returns the path to export.
WRITERS = {
    "gptq": in_folder(published.gptq, group_size=8, desc_act=True),
    "awq": in_folder(published.awq),
    "fp8": in_folder(published.compressed, FP8),
    "torchao": in_folder(published.torchao, ao.Int8WeightOnlyConfig(version=2)),
    "gguf": gguf_file,
    "lora": adapter(target_modules="all-linear"),
    "dora": adapter(use_dora=True),
    "lora on a tied head": adapter(target_modules=["lm_head", "embed_tokens"]),
    "lora with new tokens": adapter(vocabulary=100),
    "lora over gptq": adapter(in_folder(published.gptq)),
}


@pytest.mark.usefixtures("small_weights_count_as_large")
@pytest.mark.parametrize("name", WRITERS)
def test_a_published_checkpoint_gives_the_same_file_as_from_memory(name, tmp_path, monkeypatch):
    path = WRITERS[name](published.llama(), tmp_path / "checkpoint")
    model = task_model.TaskModel(path).model(transformers.AutoModelForCausalLM, is_lazy=True)
    matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
    assert all(isinstance(each, lazy_tensor.LazyTensor) and not each.shared.is_written for each in matrices)
    quantize = "int4" if "lora" in name else None
    from_files = ptekit.lower(f"hf:{path}", **SETTINGS, quantize=quantize).buffer
    monkeypatch.setattr(task_model, "Spill", lambda: None)
    assert ptekit.lower(f"hf:{path}", **SETTINGS, quantize=quantize).buffer == from_files


@pytest.mark.parametrize(
    "write",
    [floats, in_folder(published.awq), gguf_file, WRITERS["lora"]],
    ids=["floats", "awq", "gguf", "lora"],
)
def test_no_step_of_an_export_holds_the_weights(write, tmp_path):
    def export(intermediate_size):
        model = small("llama", hidden_size=512, intermediate_size=intermediate_size, num_hidden_layers=2)
        weights = model.num_parameters()
        path = write(model, tmp_path / str(intermediate_size))
        del model
        return most_growth(lambda: ptekit.lower(f"hf:{path}", **SETTINGS, quantize="int4")) / weights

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


@pytest.fixture
def checkpoint(tmp_path, small_weights_count_as_large):
    return saved(small("llama", num_hidden_layers=1).bfloat16(), tmp_path / "checkpoint")


@pytest.fixture
def export(checkpoint):
    return lambda: ptekit.lower(checkpoint, **SETTINGS, quantize="int4")


def test_the_bytes_depend_on_neither_the_threads_nor_the_room_on_disk(export, monkeypatch):
    monkeypatch.setattr(linear, "_ELEMENTS_PER_BLOCK", 1)
    monkeypatch.setattr(linear, "_ROW_MULTIPLE", 8)
    monkeypatch.setattr(chunks.chunks, "__defaults__", (256,))
    expected = export().buffer
    pwrite = os.pwrite
    writes = []

    def filling_up(*arguments):
        writes.append(arguments[2])
        if len(writes) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", filling_up)
    before = torch.get_num_threads()
    torch.set_num_threads(before + 2)
    try:
        assert export().buffer == expected
    finally:
        torch.set_num_threads(before)
    assert len(writes) > 5


def test_the_checks_and_the_quantizer_report_their_progress(export, monkeypatch):
    # The checks are then those of a large model.
    monkeypatch.setattr(causal_checks, "_MOST_UNCACHED_MULTIPLICATIONS", 1)
    shares = []
    with advance.listening(shares.append):
        export()
    end_of_checks = shares.index(None)
    checks, quantizing = shares[:end_of_checks], shares[end_of_checks + 1 : -1]
    assert checks == sorted(set(checks)) and checks[0] == 0 and 0.85 < checks[-1] < 1
    assert quantizing == sorted(set(quantizing)) and (quantizing[0], quantizing[-1]) == (0, 1)
    assert shares[-1] is None


def test_the_checks_and_calibration_share_one_run_of_the_long_prompt(export, monkeypatch):
    monkeypatch.setattr(causal_checks, "_MOST_UNCACHED_MULTIPLICATIONS", 1)
    lengths = []
    compute = lazy_tensor.linear_in_blocks

    def recorded(x, weight, bias):
        lengths.append((x.shape[:-1].numel(), weight.data_ptr()))
        return compute(x, weight, bias)

    monkeypatch.setattr(lazy_tensor, "linear_in_blocks", recorded)
    export()
    on_long_prompts = [weight for length, weight in lengths if length > 4]
    # The probes have given the first three some of the same tokens, so calibration repeats those.
    assert [on_long_prompts.count(weight) for weight in dict.fromkeys(on_long_prompts)] == [2] * 3 + [1] * 4


@pytest.mark.parametrize(
    ("is_faulty", "cause"),
    [
        (lambda position, count: count == 1, "when decoding"),
        (lambda position, count: count > 8, "when given 16 tokens"),
        (lambda position, count: position == 2, "when rewinding"),
        (lambda position, count: position == 15, "at position 15"),
    ],
)
def test_remembered_rows_hide_no_fault_of_the_trace(export, monkeypatch, is_faulty, cause):
    monkeypatch.setattr(causal_checks, "_MOST_UNCACHED_MULTIPLICATIONS", 1)
    attend = decoder_operators._attend

    def faulty(query, keys, values, position, count, *settings):
        result = attend(query, keys, values, position, count, *settings)
        return result * 1.01 if is_faulty(int(position), count) else result

    monkeypatch.setattr(decoder_operators, "_attend", faulty)
    with pytest.raises(ptekit.PtekitError, match=f"its logits are off by .* {cause}"):
        export()


@pytest.mark.parametrize("fault", ["an interrupt", "a full disk"])
def test_a_failed_export_leaves_the_old_files_whole(checkpoint, tmp_path, fault):
    (folder := tmp_path / "exported").mkdir()
    old = {folder / "model.pte": b"old program", folder / "model.tokenizer.json": b"old tokenizer"}
    for path, contents in old.items():
        path.write_bytes(contents)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def strike(step):
        if fault == "an interrupt" and step.startswith("quantizing weight 3"):
            raise KeyboardInterrupt
        if fault == "a full disk" and step.startswith("writing"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))

    flags = ("--task", "text-generation", "--context", 16, "--quantize", "int4")
    try:
        with announce.listening(strike):
            result = invoke("export", checkpoint, *flags, "-o", folder / "model.pte")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("interrupted" if fault == "an interrupt" else "File too large") in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == old


def test_the_model_is_checked_on_a_long_cache_that_holds_few_rows():
    keys, values = randn(2, 1, 2, 4, 8)
    plain = transformers.cache_utils.DynamicLayer()
    plain.update(keys[:, :, :3], values[:, :, :3])
    rows = torch.arange(1000) % 3
    repeated = RepeatedRows(plain, rows)
    plain.keys, plain.values = keys[:, :, rows], values[:, :, rows]
    new = keys[:, :, 3:], values[:, :, 3:]
    assert all(map(torch.equal, repeated.update(*new), plain.update(*new)))
    assert repeated.get_mask_sizes(1) == plain.get_mask_sizes(1)
    assert max(len(each.flatten()) for each in vars(repeated).values() if torch.is_tensor(each)) == 1001
