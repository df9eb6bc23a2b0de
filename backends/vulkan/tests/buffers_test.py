"""A model's own buffers stay in the delegate, however it writes to them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

import ptekit
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_AND_READ_CACHE, UPDATE_CACHE
from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import through_each_flow
from ptekit.tests.support.llama import CachedLlama
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.payloads import cpu_kernels, gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

CACHE = (1, 12, 2, 8)
# Each step is a position and a count of rows: a prompt, two tokens, the very end, and a rewind.
STEPS = [(0, 4), (4, 1), (5, 1), (6, 3), (9, 3), (2, 2), (4, 1)]
CALLS = [(randn(1, count, 2, 8, seed=at), torch.tensor([at])) for at, count in STEPS]


def start_of(position, x):
    start = position[0].item()
    torch._check(start >= 0)
    torch._check(start + x.shape[1] <= CACHE[1])
    return start


def by_index_copy(m, x, position):
    m.keys.index_copy_(1, position + torch.arange(x.shape[1]), x)
    return m.keys * 2


def by_negative_indices(m, x, position):
    m.keys[:, position + torch.arange(x.shape[1]) - CACHE[1]] = x
    return m.keys * 2


def by_a_slice_at_a_position(m, x, position):
    start = start_of(position, x)
    before = m.keys.narrow(1, start, x.shape[1]) * 2
    m.keys[:, start : start + x.shape[1]] = x
    return before, m.keys + 1


def by_a_row_at_a_position(m, x, position):
    start = start_of(position, x)
    torch._check(start < CACHE[1])
    m.keys.select(1, start).copy_(x[:, 0])
    return m.keys + 1


def by_fixed_slices(m, x, position):
    m.keys[:, 1:] = m.keys[:, :-1].clone()
    m.keys[:, 0] = x[:, 0]
    m.values[:, 1::3] += x[:, :1]
    return m.keys + m.values


def by_a_slice_of_dynamic_length(m, x, position):
    m.keys[:, 2 : 2 + x.shape[1]] = x
    return m.keys + 1


def by_swapping(m, x, position):
    old = m.keys.clone()
    m.keys.copy_(m.values)
    m.values.copy_(old + x[:, :1])
    return old + m.keys


def by_llamas_joint_operator(m, x, position):
    query, start = torch.cat([x, -x], 2), start_of(position, x)
    return torch.ops.llama.sdpa_with_kv_cache(
        query, x.sin(), x.cos(), m.keys, m.values, start, x.shape[1], None, 0.0, True
    )


def by_llamas_separate_operators(m, x, position, *settings):
    start = start_of(position, x)
    torch.ops.llama.update_cache(x.sin(), m.keys, start)
    torch.ops.llama.update_cache(x.cos(), m.values, start)
    return torch.ops.llama.custom_sdpa(x, m.keys, m.values, start, *(settings or (None, 0.0, True, 0.9)))


def by_llamas_operators_with_no_mask(m, x, position):
    return by_llamas_separate_operators(m, x, position, None, 0.0, False)


def by_llamas_operators_with_a_mask(m, x, position):
    return by_llamas_separate_operators(m, x, position, x[0, :, 0, :1] * torch.arange(CACHE[1]), 0.0, False)


WRITERS = [value for name, value in dict(globals()).items() if name.startswith("by_")]


def with_caches(function, make=torch.zeros):
    return Function(function, keys=make(*CACHE), values=make(*CACHE) * 2)


def lowered(model, **settings):
    return ptekit.lower(export(model, *CALLS[0], dynamic=[{1: 4}, None]), **settings)


def assert_is_inside(result):
    found = len(result.report.partitions), result.report.transfers, cpu_kernels(result.buffer)
    assert found == (1, [], []), result.report.text(detailed=True)


@on_each_runner
@pytest.mark.parametrize("write", WRITERS)
def test_a_buffer_stays_inside_with_its_first_values(write, run):
    model = with_caches(write, randn)
    assert_is_inside(result := lowered(model))
    assert_matches_eager(run, result.buffer, model, *CALLS)


@on_each_runner
@pytest.mark.parametrize("options", [{}, {"skip_memory_planning": True}, {"force_fp16": True}], ids=str)
def test_an_empty_cache_takes_no_bytes_of_the_file(options, run):
    model = with_caches(by_llamas_joint_operator)
    result = lowered(model, options=options)
    (graph,) = vulkan_graphs(result.buffer)
    assert len(gpu_calls(graph)) == len(graph.calls)
    assert (UPDATE_CACHE if "skip_memory_planning" in options else UPDATE_AND_READ_CACHE) in gpu_calls(graph)
    assert_matches_eager(
        run, result.buffer, model, *CALLS, tolerance=5e-3 if "force_fp16" in options else 1e-5
    )


@on_each_runner
@through_each_flow
@pytest.mark.parametrize("write", [by_index_copy, by_fixed_slices])
def test_state_through_each_flow(write, flow, run):
    model = with_caches(write, randn)
    buffer = flow(export(model, *CALLS[0], dynamic=[{1: 4}, None]))[0]
    assert_matches_eager(run, buffer, model, *CALLS)


@on_each_runner
def test_infinities_pass_through_a_write_by_index(run):
    model = with_caches(by_index_copy, lambda *shape: torch.full(shape, -torch.inf))
    assert_matches_eager(run, lowered(model).buffer, model, *CALLS)


@on_each_runner
@pytest.mark.parametrize("shape", [(), (2, 1, 3, 1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_state_of_any_rank(shape, dtype, run):
    model = Function(lambda m, x: m.total.add_(1) * x, total=torch.full(shape, 3, dtype=dtype))
    assert_is_inside(result := ptekit.lower(model, (randn(2),)))
    assert_matches_eager(run, result.buffer, model, *[(randn(2),)] * 3)


@on_each_runner
def test_a_llama_with_buffers_of_its_own(run):
    model = CachedLlama()
    calls = [(torch.arange(count)[None] + at, torch.arange(count) + at) for at, count in STEPS]
    assert_is_inside(result := ptekit.lower(export(model, *calls[0], dynamic=[{1: 4}, {0: 4}])))
    assert_matches_eager(run, result.buffer, model, *calls)


@on_each_runner
def test_the_static_cache_of_transformers(run):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(config).eval()
    net.generation_config.update(
        cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 16}
    )
    wrapper = transformers.TorchExportableModuleWithStaticCache(net)
    model = Function(
        lambda m, tokens, places: m.wrapper(input_ids=tokens, cache_position=places), wrapper=wrapper
    )
    calls = [(torch.arange(count)[None] + at, torch.arange(count) + at) for at, count in STEPS]
    assert_is_inside(result := ptekit.lower(export(model, *calls[0], dynamic=[{1: 4}, {0: 4}])))
    assert_matches_eager(run, result.buffer, model, *calls)


def attention_with(window=0, cap=0.0, bias=None, shift=0):
    def forward(m, x, position):
        position = position + shift if shift else position
        keys, values = write_rows(m.keys, x.sin(), position), write_rows(m.values, x.cos(), position)
        m.keys.copy_(keys), m.values.copy_(values)
        return attend(torch.cat([x, -x], 2), keys, values, position, x.shape[1], True, 0.7, window, cap, bias)

    return with_caches(forward)


def attention_by_hand(window=0, cap=0.0, bias=None):
    rows = torch.zeros(CACHE)

    def forward(x, position):
        end = int(position) + x.shape[1]
        rows[:, int(position) : end] = x
        results = []
        for at in range(int(position), end):
            seen = rows[0, max(at + 1 - window, 0) if window else 0 : at + 1].repeat_interleave(2, 1)
            scores = torch.einsum("hd,khd->hk", torch.cat([rows[0, at], -rows[0, at]]), seen.sin()) * 0.7
            scores = cap * torch.tanh(scores / cap) if cap else scores
            scores = scores if bias is None else scores + bias[:, : len(seen)].flip(1)
            results.append(torch.einsum("hk,khd->hd", F.softmax(scores, 1), seen.cos()))
        return torch.stack(results)[None]

    return forward


SETTINGS = [{}, {"window": 3}, {"window": 1}, {"cap": 1.5}, {"window": 5, "cap": 1.5, "bias": randn(4, 12)}]


@on_each_runner
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: " ".join(settings))
@pytest.mark.parametrize(
    "options", [{}, {"operator_blocklist": "ptekit.attend"}], ids=["whole", "by-definition"]
)
def test_attention_over_a_cache(settings, options, run):
    assert_matches_eager(
        run,
        lowered(attention_with(**settings), options=options).buffer,
        attention_by_hand(**settings),
        *CALLS,
    )


@on_each_runner
def test_a_position_that_is_computed(run):
    assert_is_inside(result := lowered(model := attention_with(shift=-3)))
    assert_matches_eager(run, result.buffer, model, *[(x, at + 3) for x, at in CALLS])


@on_each_runner
def test_state_that_cannot_stay_is_listed_with_its_bytes(run):
    def forward(m, x):
        m.flags.copy_(~m.flags)
        m.held.add_(x)
        y = m.held * m.flags + m.shared
        m.shared.copy_(y.atan() * 2)
        return y + 1

    model = Function(forward, flags=torch.ones(4, dtype=torch.bool), held=randn(3, 4), shared=randn(3, 4))
    result = ptekit.lower(model, (x := randn(3, 4),))
    assert [(each.tensor, each.source, each.destination, each.bytes) for each in result.report.transfers] == [
        ("flags", "cpu", "vulkan", 4),
        ("flags", "vulkan", "cpu", 4),
        ("shared", "cpu", "vulkan", 48),
        ("shared", "vulkan", "cpu", 48),
    ]
    assert "48 bytes, cpu to vulkan: shared is state outside the delegate, since several" in str(
        result.report
    )
    assert_matches_eager(run, result.buffer, model, (x,), (x,), (x,))


@on_each_runner
@through_each_flow
@pytest.mark.parametrize("read", [lambda x: x.atan() * 2, lambda x: x], ids=["by the CPU", "as an output"])
def test_state_whose_new_value_leaves_its_partition(read, flow, run):
    model = Function(lambda m, x: (read(m.total.add_(x.sin())), x.cos()), total=randn(6))
    buffer, _ = flow(export(model, randn(6)), keep_small_partitions=True)
    assert_matches_eager(run, buffer, model, *([randn(6, seed=seed)] for seed in range(3)))
