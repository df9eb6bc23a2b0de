"""Decoders with `force_fp16` or a sliding window: what they compute, and the bytes that they move."""

import pytest
import torch
import transformers

import ptekit
from ptekit.backends.vulkan.ir import State
from ptekit.backends.vulkan.kernels.matmul import ATTENTION
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4
from ptekit.backends.vulkan.ops import causal_mask
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import WORDS, small, tokenizer
from ptekit.tests.support.payloads import cpu_kernels, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

FP16 = {"force_fp16": True}
# Each step is a position and a count: a prompt, tokens, a chunk, the last token, a rewind and a new text.
STEPS = [(0, 7), (7, 1), (8, 1), (9, 14), (23, 1), (3, 2), (5, 1), (0, 24), (0, 1)]
# The export's own example does not have this token.
RARE = len(WORDS) - 1
WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}


def as_initialized(family, **settings):
    """Returns a small model with transformers' initial weights, whose activations are tame."""
    config = small(family, **settings).config
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def lower(model, context=24, **settings):
    lowered = ptekit.lower(model, task="text-generation", context=context, tokenizer=tokenizer(), **settings)
    assert (lowered.report.warnings, cpu_kernels(lowered.buffer)) == ([], [])
    return lowered.buffer


def calls_of(buffer):
    (graph,) = vulkan_graphs(buffer)
    return graph.calls


def cache_dtypes(buffer):
    """Returns the dtype of each layer's keys."""
    caches = dict.fromkeys(x for call in calls_of(buffer) for x in call.reads() if isinstance(x, State))
    return [cache.dtype for cache in caches][::2]


def activation_bytes(buffer):
    calls = calls_of(buffer)
    uploaded = {call.result for call in calls if call.name == PREPACK}
    return sum(bytes_moved(call, uploaded)[0] for call in calls if call.name != PREPACK)


def assert_follows(model, buffer, run, tolerance, steps=STEPS):
    model.set_attn_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    text = torch.zeros(1, 0, dtype=torch.int64)
    calls = []
    expected = []
    for position, count in steps:
        new = torch.randint(RARE, (1, count), generator=generator)
        new[0, 1::3] = RARE
        calls.append((new, torch.tensor([position])))
        text = torch.cat([text[:, :position], new], 1)
        expected.append(model(text, use_cache=False).logits[:, -1].detach())
    assert_close(run(buffer, calls), expected, tolerance)


FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "gpt2": {},
    "phi3": {"hidden_size": 64, "partial_rotary_factor": 0.5},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {
        "head_dim": 8,
        "num_key_value_heads": 1,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma2": {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 1.0},
}


@on_each_runner
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("mistral", {"storage_type_override": "buffer"}),
        # This option keeps the writes to the cache apart from attention, as an encoder's output does.
        ("llama", {"skip_memory_planning": True}),
        ("gpt2", {"skip_memory_planning": True}),
    ],
    ids=str,
)
def test_the_cache_is_fp16(family, options, run):
    model = as_initialized(family, **FAMILIES[family])
    # The initial weights make attention nearly uniform, which would hide a wrong key.
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight.data *= 10
    buffer = lower(model, options={"targets": "mali", **options, **FP16})
    assert cache_dtypes(buffer) == [torch.float16] * 2
    assert_follows(model, buffer, run, 1e-2)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_fp16_moves_under_two_thirds_of_the_bytes(quantize):
    model = as_initialized("llama", **WIDE)
    in_fp16 = lower(model, 512, quantize=quantize, options=FP16)
    assert activation_bytes(in_fp16) <= 0.65 * activation_bytes(lower(model, 512, quantize=quantize))
    residual_adds = [call for call in calls_of(in_fp16) if call.name == "aten.add.Tensor"][-4:]
    assert [call.result.dtype for call in residual_adds] == [torch.float16] * 4


def test_a_window_moves_little_more_than_plain_attention():
    plain, windowed = (
        lower(as_initialized("mistral", **WIDE, sliding_window=size), 512) for size in (None, 64)
    )
    assert activation_bytes(windowed) <= 1.3 * activation_bytes(plain)


@on_each_runner
@pytest.mark.parametrize(
    ("context", "window", "has_table"), [(25, 22, True), (140, 3, True), (24, 23, False), (25, 22, False)]
)
def test_a_window_of_any_size(context, window, has_table, run, monkeypatch):
    if not has_table:
        monkeypatch.setattr(causal_mask, "_LARGEST_TABLE", 0)
    model = small("mistral", num_hidden_layers=1, sliding_window=window)
    to_the_end = [(1, context // 2), (context // 2 + 1, context - context // 2 - 2), (context - 1, 1)]
    assert_follows(model, lower(model, context), run, 2e-5, [*STEPS, *to_the_end])


def test_a_layer_in_float32_leaves_the_others_windows_in_fp16():
    model = as_initialized("mistral", sliding_window=5)
    buffer = lower(model, options={"float32_modules": "model.model.layers.0", **FP16})
    attention_dtypes = [call.result.dtype for call in calls_of(buffer) if call.name == ATTENTION]
    assert cache_dtypes(buffer) == attention_dtypes == [torch.float32, torch.float16]


def with_a_rare_feature():
    """Returns a model in which only the rare token has the first feature."""
    model = as_initialized("llama")
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[RARE, 0] = 1
    model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    return model


@on_each_runner
def test_scores_that_only_a_rare_token_overflows(run):
    model = with_a_rare_feature()
    attention = model.model.layers[0].self_attn
    # The last pair of a head rotates slowest, so the product stays large at any distance.
    attention.q_proj.weight.data[3, 0] = attention.k_proj.weight.data[3, 0] = 60
    buffer = lower(model, options=FP16)
    assert cache_dtypes(buffer) == [torch.float32, torch.float16]
    assert_follows(model, buffer, run, 1e-2, [(0, 3), (3, 1), (0, 2)])


@on_each_runner
def test_scores_with_too_few_digits_in_fp16(run):
    model = as_initialized("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e24})
    attention = model.model.layers[0].self_attn
    # Every score gets the same large term, beside which fp16 would round the differences away.
    attention.q_proj.bias.data[3::8] = attention.k_proj.bias.data[3::8] = 60
    attention.q_proj.weight.data *= 10
    attention.k_proj.weight.data *= 10
    attention.k_proj.weight.data[3::4] = 0
    buffer = lower(model, options=FP16)
    assert cache_dtypes(buffer) == [torch.float32, torch.float16]
    assert_follows(model, buffer, run, 1e-2)


@on_each_runner
def test_a_residual_stream_that_only_a_rare_token_overflows(run):
    model = with_a_rare_feature()
    feed_forward = model.model.layers[0].mlp
    feed_forward.gate_proj.weight.data[0] = feed_forward.up_proj.weight.data[0] = torch.eye(32)[0] * 10
    feed_forward.down_proj.weight.data[5, 0] = 100
    buffer = lower(model, options=FP16)
    assert cache_dtypes(buffer) == [torch.float16] * 2
    assert_follows(model, buffer, run, 1e-2)


def test_a_context_too_long_for_sums_in_fp16_keeps_a_float32_cache():
    model = as_initialized("llama", num_hidden_layers=1, max_position_embeddings=8192)
    assert cache_dtypes(lower(model, 8192, options=FP16)) == [torch.float32]


def test_int4_in_groups_of_64_takes_four_bits_and_a_quarter():
    buffer = lower(as_initialized("llama", **WIDE), quantize="int4", options={"group_size": 64, **FP16})
    layers = [call.args for call in calls_of(buffer) if call.name == LINEAR_INT4]
    assert len(layers) == 11
    for layer in layers:
        values, scales = layer["weight"].read(), layer["scales"].read()
        assert 8 * (values.nbytes + scales.nbytes) / (2 * values.numel()) == 4.25
