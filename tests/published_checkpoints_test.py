"""Quantized folders, GGUF files and adapters give the answers of the models that they store."""

import shutil
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torchao import quantization as ao

import ptekit
from ptekit import PtekitError
from ptekit.frontend.sources.models.published.gguf_blocks import quantized_tensor
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import saved, small, tokenizer
from ptekit.tests.support.published import (
    adapter,
    awq,
    compressed,
    edit_json,
    gguf_file,
    gptq,
    llama,
    torchao,
)
from ptekit.tests.support.runners import on_each_runner, simulate

TOKENS = torch.arange(5, 17)[None]
INT4 = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
ASYMMETRIC = {"weights": INT4["weights"] | {"symmetric": False}}
W8A8 = {"weights": {"strategy": "channel"}, "input_activations": {"strategy": "tensor"}}
FP8 = {"weights": {"type": "float", "strategy": "channel"}}
GROUPS_OF_32 = "int4 in groups of 32"


def loaded(path):
    return TaskModel(path).model(transformers.AutoModelForCausalLM)


def assert_same_logits(actual, expected):
    assert_close(actual(TOKENS).logits.detach(), expected(TOKENS).logits.detach(), 2e-5)


def assert_file_answers(run, lowered, model):
    calls = [(TOKENS[:, :-1], torch.tensor([0])), (TOKENS[:, -1:], torch.tensor([11]))]
    assert_close(run(lowered.buffer, calls), list(model(TOKENS).logits.detach()[:, -2:].unbind(1)), 2e-5)


def edit_tensors(file, change):
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)


# How to write each folder, and the encodings that hold its weights with no loss.
FOLDERS = {
    "gptq int3": (lambda to: gptq(llama(), to, bits=3, sym=False), {f"{GROUPS_OF_32}, asymmetric"}),
    "gptq int8": (lambda to: gptq(llama(), to, bits=8, group_size=-1), {"int8"}),
    "gptq v2": (lambda to: gptq(llama(), to, checkpoint_format="gptq_v2"), {GROUPS_OF_32}),
    "awq": (lambda to: awq(llama(), to), {f"{GROUPS_OF_32}, asymmetric"}),
    "compressed": (
        lambda to: compressed(llama(), to, {"Linear": ASYMMETRIC, "re:.*up_proj": W8A8, "re:.*o_proj": FP8}),
        {f"{GROUPS_OF_32}, asymmetric", "int8", None},
    ),
    "torchao int4": (
        lambda to: torchao(llama(), to, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
        {GROUPS_OF_32},
    ),
    "torchao int8": (lambda to: torchao(llama(), to, ao.Int8WeightOnlyConfig(version=2)), {"int8"}),
    "torchao fp8": (lambda to: torchao(llama(), to, ao.Float8WeightOnlyConfig()), {None}),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_loads_as_the_model_that_it_stores(name, tmp_path):
    write, encodings = FOLDERS[name]
    model = write(tmp_path)
    assert_same_logits(loaded(tmp_path), model)
    packed = [tensor.packed() for tensor in TaskModel(tmp_path).published.quantized_tensors()]
    assert {each and each.encoding for each in packed} == encodings


@on_each_runner
def test_reordered_groups_keep_their_integers(run, tmp_path):
    # GPT-2 stores its weights transposed, and its rows here end in half a group.
    model = gptq(small("gpt2", hidden_size=48, num_hidden_layers=1), tmp_path, desc_act=True)
    lowered = ptekit.lower(tmp_path, task="text-generation", context=16)
    assert lowered.report.checkpoint == [f"4 x GPTQ int4: kept with no loss, as {GROUPS_OF_32}"]
    assert [weight.encoding for weight in lowered.report.weights] == [GROUPS_OF_32] * 4
    assert len(lowered.report.partitions) == 1
    assert_file_answers(run, lowered, model)


@on_each_runner
def test_a_gguf_file_keeps_its_integers_and_its_tied_table(run, tmp_path):
    model = gguf_file(llama(), file := tmp_path / "model.gguf")
    lowered = ptekit.lower(f"hf:{file}", task="text-generation", context=16)
    assert lowered.report.checkpoint == [f"8 x Q4_0: kept with no loss, as {GROUPS_OF_32}"]
    assert [weight.encoding for weight in lowered.report.weights] == [GROUPS_OF_32] * 8
    assert_file_answers(run, lowered, model)


def test_what_suits_no_kernel_is_converted_on_request_and_verified(tmp_path):
    wide = {"weights": INT4["weights"] | {"num_bits": 6}}
    compressed(llama(), tmp_path, {"Linear": INT4, "re:.*up_proj": wide})
    samples = tmp_path / "samples.ptd"
    flags = ("--task", "text-generation", "--context", 8, "--quantize", "int8", "--samples", samples)
    report = result_of("export", f"hf:{tmp_path}", *flags, "-o", tmp_path / "model.pte")
    assert sorted(report["checkpoint"]) == [
        "1 x compressed-tensors int6: dequantized for --quantize, with the error under weights",
        f"6 x compressed-tensors int4: kept with no loss, as {GROUPS_OF_32}",
    ]
    assert samples.is_file()
    (converted,) = [weight for weight in report["weights"] if "up_proj" in weight["name"]]
    assert converted["encoding"] == "int8" and 0 < converted["error"] < 1e-2
    verification = result_of("verify", tmp_path / "model.pte", f"hf:{tmp_path}")
    assert verification["passed"] and not verification["unchecked"]


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    model = awq(llama(), tmp_path)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"{number % 2}.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(shards.values()):
        safetensors.torch.save_file(
            {name: tensors[name] for name in shards if shards[name] == file}, tmp_path / file
        )
    (index := tmp_path / "model.safetensors.index.json").write_text("{}")
    edit_json(index, weight_map=shards)
    assert_same_logits(loaded(tmp_path), model)
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(PtekitError, match=r"lacks 1\.safetensors"):
        loaded(tmp_path)


def test_only_a_bias_of_zeros_may_be_left_over(tmp_path):
    model = gptq(llama(), tmp_path)
    name = "model.layers.0.mlp.down_proj.bias"
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: torch.zeros(64)})
    assert_same_logits(loaded(tmp_path), model)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(PtekitError, match=f"no place for {name}"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "novel"}, "novel"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed scheme"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "version=GEMV"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotations"),
        ({"quant_method": "compressed-tensors", "format": "lut-b", "config_groups": {"a": INT4}}, "lut-b"),
        ({"quant_method": "torchao", "quant_type": {"_type": "Int4WeightOnlyConfig"}}, "Int4WeightOnly"),
    ],
)
def test_an_unknown_scheme_is_refused_from_its_config_alone(settings, cause, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(PtekitError, match=f"{cause}.*does not read"):
        ptekit.lower(tmp_path, task="text-generation")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(PtekitError, match="needs gguf: install ptekit with its `models` extra"):
        loaded(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
)
def test_the_integers_of_any_gguf_block_are_found(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(
        256, size=(400, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(1)]
    packed = quantized_tensor(blocks, kind).packed()
    assert packed.bits == (4 if name[1] <= "4" else 8)
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))
    peaks = expected.abs().amax(1, keepdim=True) + 1e-30
    assert_close(packed.decode() / peaks, expected / peaks, 1e-6)


@pytest.mark.parametrize("scaling", ["llama3", "linear", "yarn"])
def test_a_gguf_file_keeps_the_rotary_scaling_that_transformers_drops(scaling, tmp_path):
    rope = {"rope_type": scaling, "rope_theta": 1e4, "factor": 8.0}
    metadata = {"llama.rope.scaling.type": scaling, "llama.rope.scaling.factor": 8.0}
    if scaling != "linear":
        rope["original_max_position_embeddings"] = metadata["llama.rope.scaling.original_context_length"] = 16
    if scaling == "llama3":
        model = llama(rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
        factors = llama().model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
        gguf_file(model, tmp_path / "model.gguf", "F16", tensors={"rope_freqs.weight": factors})
    else:
        gguf_file(model := llama(rope_parameters=rope), tmp_path / "model.gguf", "F16", metadata)
    assert_same_logits(loaded(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ({"metadata": {"llama.expert_count": 8}}, "expert_count=8"),
        ({"metadata": {"split.count": 2}}, "several files"),
        ({"tensors": {"blk.0.attn_q.bias": torch.ones(64)}}, "no place for 64 of its values"),
    ],
)
def test_no_part_of_a_gguf_file_is_left_out(extras, cause, tmp_path):
    gguf_file(llama(), tmp_path / "model.gguf", **extras)
    with pytest.raises(PtekitError, match=cause):
        loaded(tmp_path / "model.gguf")


def test_a_gguf_file_splits_text_by_its_own_rule(tmp_path):
    def pieces(rule):
        gguf_file(llama(), file := tmp_path / f"{rule}.gguf", metadata={"tokenizer.ggml.pre": rule})
        source = TaskModel(file)
        assert source.model(transformers.AutoModelForCausalLM).generation_config.eos_token_id == [2, 3]
        return source.tokenizer.tokenize("ab12")

    assert (pieces("gpt-2"), pieces("smollm")) == (["ab", "12"], ["ab", "1", "2"])
    with pytest.raises(PtekitError, match=r"pre-tokenizer novel.*--tokenizer"):
        pieces("novel")


@pytest.mark.parametrize(
    ("place", "settings"),
    [("base", {}), ("adapter", {"use_dora": True}), ("adapter", {"target_modules": ["lm_head", "v_proj"]})],
    ids=["beside its base", "DoRA", "on a tied head"],
)
def test_an_adapter_is_merged(place, settings, tmp_path):
    saved(model := llama(), tmp_path / "base")
    adapted = adapter(model, tmp_path / "base", tmp_path / place, **settings)
    assert_same_logits(loaded(tmp_path / place), adapted)


def test_an_adapter_may_add_tokens(tmp_path):
    saved(model := llama(), tmp_path / "base")
    model.resize_token_embeddings(100, mean_resizing=False)
    adapted = adapter(model, tmp_path / "base", tmp_path / "adapter")
    assert_same_logits(loaded(tmp_path / "adapter"), adapted)


def test_an_adapter_leaves_the_other_integers_of_its_base(tmp_path):
    adapted = adapter(gptq(llama(), tmp_path / "base"), tmp_path / "base", tmp_path / "adapter")
    lowered = ptekit.lower(tmp_path / "adapter", task="text-generation", context=16)
    assert sorted(lowered.report.checkpoint) == [
        "2 x GPTQ int4: dequantized, since no linear layer or embedding uses it unchanged",
        f"5 x GPTQ int4: kept with no loss, as {GROUPS_OF_32}",
        "a LORA adapter, merged into its base",
    ]
    assert_file_answers(simulate, lowered, adapted)


def test_an_adapter_that_cannot_be_merged_whole_is_refused(tmp_path):
    def assert_refused(cause):
        with pytest.raises(PtekitError, match=cause):
            ptekit.lower(folder, task="text-generation", tokenizer=tokenizer())

    saved(model := llama(), tmp_path / "base")
    adapter(model, tmp_path / "base", folder := tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    assert_refused(r"no weights for .*v_proj.*\n.*no place for .*down_proj")
    shutil.rmtree(tmp_path / "base")
    assert_refused("base_model_name_or_path")
    (folder / "adapter_config.json").write_text('{"peft_type": "PREFIX_TUNING"}')
    assert_refused("PREFIX_TUNING, which cannot be merged")
