"""What each task's file computes, against transformers' own models with no cache."""

import re

import pytest
import torch
import transformers

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import WORDS, small, tokenizer
from ptekit.tests.support.models import randn
from ptekit.tests.support.payloads import cpu_kernels, gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import loaded_on, on_each_runner

CONTEXT = 24
EXACT = {"exact_gelu": True}
FAMILIES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"hidden_size": 64, "partial_rotary_factor": 0.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    # Its rotary embedding pairs neighbouring elements, and not the two halves of a head.
    "cohere": {"num_hidden_layers": 1},
    # Its heads are not whole texels.
    "qwen2": {"hidden_size": 24, "num_hidden_layers": 1},
    # Its attention has sinks.
    "gpt_oss": {"head_dim": 8, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    # Its attention is within blocks.
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 48},
    "gptj": {"rotary_dim": 4, "num_hidden_layers": 1},
    "bloom": {"num_hidden_layers": 1},
}


def tokens(count, seed=0):
    return torch.randint(len(WORDS), (1, count), generator=torch.Generator().manual_seed(seed))


def lowered(model, task="text-generation", context=CONTEXT, **settings):
    result = ptekit.lower(model, task=task, context=context, tokenizer=tokenizer(), **settings)
    assert (result.report.transfers, cpu_kernels(result.buffer)) == ([], []), result.report.text(
        detailed=True
    )
    return result


def conversation(model):
    """Returns the calls for a prompt, single tokens, chunks to the end and a rewind, with their logits."""
    model.set_attn_implementation("eager")
    text, calls, expected = tokens(0), [], []
    for position, count in (0, 7), (7, 1), (8, 1), (9, 14), (23, 1), (3, 2), (5, 1), (0, CONTEXT), (0, 1):
        calls.append((new := tokens(count, seed=position + count), torch.tensor([position])))
        text = torch.cat([text[:, :position], new], 1)
        expected.append(model(text, use_cache=False).logits[:, -1].detach())
    return calls, expected


@on_each_runner
@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_keeps_its_cache_in_one_partition(family, run):
    result = lowered(model := small(family, **FAMILIES[family]))
    assert len(result.report.partitions) == 1
    calls, expected = conversation(model)
    assert_close(run(result.buffer, calls), expected, 2e-5)


@on_each_runner
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "gptj"])
def test_the_file_refuses_a_gap_a_full_context_and_an_unknown_token(family, run):
    calls, expected = conversation(model := small(family, **FAMILIES[family]))

    def assert_refused(new, position):
        with pytest.raises(CallRejected):
            call(new, torch.tensor([position]))

    with loaded_on(run, lowered(model).buffer) as call:
        assert_refused(tokens(1), 9)
        for (new, position), logits in zip(calls, expected, strict=True):
            assert_close(call(new, position), logits, 2e-5)
            end = int(position) + new.shape[1]
            assert_refused(tokens(1), end + 1)
            assert_refused(tokens(CONTEXT - end + 1), end)
            assert_refused(tokens(1), -1)
            assert_refused(torch.tensor([[len(WORDS)]]), 0)


@on_each_runner
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"quantize": "int8"}, 5e-2), ({"quantize": "fp16"}, 3e-3), ({"options": {"force_fp16": True}}, 2e-2)],
    ids=str,
)
def test_a_decoder_in_fewer_bits(settings, tolerance, run):
    calls, expected = conversation(model := small("llama", **FAMILIES["llama"]))
    assert_close(run(lowered(model, **settings).buffer, calls), expected, tolerance)


@on_each_runner
def test_an_int4_llama_takes_19_calls_a_layer(run):
    def on_a_grid(layers):
        model = small(
            "llama", num_hidden_layers=layers, hidden_size=64, intermediate_size=64, tie_word_embeddings=True
        )
        for weight in (weight for weight in model.parameters() if weight.dim() == 2):
            weight.data = (weight.data * 20).round().clamp(-7, 7).index_fill(
                1, torch.arange(0, weight.shape[1], 16), -8
            ) / 32
        return model

    one, two = lowered(on_a_grid(1), quantize="int4"), lowered(model := on_a_grid(2), quantize="int4")
    counts = [len(gpu_calls(*vulkan_graphs(each.buffer))) for each in (one, two)]
    assert counts[1] - counts[0] == 19
    calls, expected = conversation(model)
    assert_close(run(two.buffer, calls), expected, 2e-5)


def test_the_model_is_left_as_it_was():
    model = small("llama").to(torch.bfloat16).train()
    before = repr(model), model.config.to_json_string(), model.config._attn_implementation
    lowered(model)
    assert (repr(model), model.config.to_json_string(), model.config._attn_implementation) == before
    assert model.training and model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("rwkv", {}, "outside attention|no cache of keys"),
        ("bert", {}, "it is an encoder"),
    ],
)
def test_a_model_that_a_cache_cannot_serve_is_refused_by_name(family, settings, cause):
    with pytest.raises(ptekit.PtekitError, match=rf"\({family}\) does not suit text-generation: .*({cause})"):
        lowered(small(family, **settings))


def test_a_file_names_the_models_source_lines_and_none_of_ptekits():
    named = set(re.findall(rb"(\w+\.py):\d+", lowered(small("llama", num_hidden_layers=1)).buffer))
    assert named == {b"activations.py", b"modeling_llama.py"}


def test_a_cached_model_that_differs_from_its_own_is_refused():
    model = small("llama")
    model.model.norm.register_forward_hook(lambda _, __, x: x * x.shape[1] ** 0.01)
    with pytest.raises(ptekit.PtekitError, match=r"its logits are off by .* when decoding"):
        lowered(model)


LATE_LLAMA_4 = {"floor_scale": 12, "no_rope_layers": [0, 1], "moe_layers": [], "intermediate_size_mlp": 48}


@on_each_runner
def test_a_model_that_asks_its_cache_for_the_position_is_right(run):
    calls, expected = conversation(model := small("llama4_text", head_dim=8, attn_scale=1.0, **LATE_LLAMA_4))
    assert_close(run(lowered(model).buffer, calls), expected, 2e-5)


def test_what_changes_with_the_length_of_a_text_is_refused():
    model = small("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _, __, x: x * 2 if x.shape[1] > 200 else x)
    with pytest.raises(ptekit.PtekitError, match=r"off by .* given 300 tokens"):
        lowered(model, context=300)


def scale_from(start, module):
    """From this position on, the module's output doubles. It finds the position in the cache's own rows."""

    def hook(_, args, kwargs, output):
        cache = kwargs.get("cache")
        rows = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
        length = rows[0].keys.shape[2] if rows else output[0].shape[1]
        return (output[0] * 2 if length > start else output[0], *output[1:])

    module.register_forward_hook(hook, with_kwargs=True)


def test_what_starts_beyond_any_prompt_that_the_export_tries_is_refused():
    model = small("llama", num_hidden_layers=1, max_position_embeddings=8192)
    scale_from(8000, model.model.layers[0].self_attn)
    with pytest.raises(ptekit.PtekitError, match=r"off by .* at position 8191"):
        lowered(model, context=8192)


ENCODER_DECODER_SIZES = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
SEQUENCES = {
    "t5": {
        "d_kv": 8,
        "d_ff": 48,
        "num_decoder_layers": 2,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 16,
    },
    "bart": ENCODER_DECODER_SIZES,
    "whisper": {
        **ENCODER_DECODER_SIZES,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "decoder_start_token_id": 1,
    },
}


@on_each_runner
@pytest.mark.parametrize("family", SEQUENCES)
def test_a_decoder_is_given_its_encoders_output_once(family, run):
    is_speech = family == "whisper"
    kind = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    model = small(family, kind, **SEQUENCES[family])
    result = lowered(
        model, "automatic-speech-recognition" if is_speech else "text2text-generation", options=EXACT
    )
    assert [partition.method for partition in result.report.partitions] == ["encoder", "decoder"]

    inputs = (
        [randn(1, 8, 20), randn(1, 8, 20, seed=1)] if is_speech else [tokens(CONTEXT), tokens(5), tokens(1)]
    )
    outputs, calls, expected = run(result.buffer, [(x,) for x in inputs], "encoder"), [], []
    for x, (encoded,) in zip(inputs, outputs, strict=True):
        reply, last = tokens(CONTEXT if x is inputs[0] else 3, seed=3), encoded.shape[1] - 1
        expected += model(x, decoder_input_ids=reply, use_cache=False).logits.detach().unbind(1)
        for position in range(reply.shape[1]):
            start = last if position else 0
            given = reply[:, position, None].clone(), torch.tensor([position]), encoded[:, start:].clone()
            calls.append((*given, torch.tensor([start])))
    assert_close(run(result.buffer, calls, "decoder"), expected, 5e-5)


def test_what_starts_late_in_a_decoder_with_an_encoder_is_refused():
    model = small("bart", transformers.AutoModelForSeq2SeqLM, **ENCODER_DECODER_SIZES)
    scale_from(20, model.model.decoder.layers[0].self_attn)
    with pytest.raises(ptekit.PtekitError, match=r"off by .* at position 23"):
        lowered(model, "text2text-generation")
