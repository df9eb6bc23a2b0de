"""Rotary angles that change with the length, against transformers with its own cache."""

import copy

import pytest
import torch
import transformers

import ptekit
from ptekit.frontend.execution import tolerances
from ptekit.frontend.tasks.decoders.causal import causal_decoder
from ptekit.frontend.tasks.decoders.causal_checks import random_call
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.decoders import WORDS, small, tokenizer
from ptekit.tests.support.runners import on_each_runner

ORIGINAL = 16
CONTEXT = 40
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.7], "long_factor": [1.2, 3.0, 5.5, 9.0]}
# The calls end before the original length, at it, and beyond it. The second text crosses it within a call.
SPANS = (0, 14), (14, 1), (15, 1), (16, 1), (17, 9), (26, 13), (39, 1), (0, 3), (3, 20), (23, 1)
CALLS = [random_call(len(WORDS), position, count) for position, count in SPANS]


def model_with(rope_type, original=ORIGINAL):
    rope = {"rope_type": rope_type, "rope_theta": 1e4}
    if rope_type == "dynamic":
        settings = {"rope_parameters": rope | {"factor": 4.0}, "max_position_embeddings": original}
        return small("llama", num_hidden_layers=1, **settings)
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 8 * original}
    return small("phi3", num_hidden_layers=1, rope_parameters=rope | FACTORS, **lengths)


def lowered(model, context=CONTEXT, **settings):
    return ptekit.lower(model, task="text-generation", context=context, tokenizer=tokenizer(), **settings)


@torch.no_grad()
def by_transformers(model, calls):
    """Gives each text to a fresh copy of the model."""
    logits = []
    for tokens, position in calls:
        if position == 0:
            fresh = copy.deepcopy(model)
            cache = transformers.DynamicCache()
        logits.append(fresh(tokens, cache=cache).logits[:, -1])
    return logits


@on_each_runner
@pytest.mark.parametrize("rope_type", ["dynamic", pytest.param("longrope", marks=pytest.mark.extended)])
def test_a_file_matches_transformers_past_the_original_length(run, rope_type):
    model = model_with(rope_type)
    expected = by_transformers(model, CALLS)
    result = lowered(model)
    assert len(result.report.partitions) == 1 and not result.report.cpu_operators
    assert f"change beyond {ORIGINAL} tokens" in result.report.warnings[0]
    assert_close(run(result.buffer, CALLS), expected, tolerances.FLOAT32)


@torch.no_grad()
@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_the_reference_follows_the_cached_model_through_rewinds(rope_type):
    model = model_with(rope_type)
    expected = by_transformers(model, CALLS)
    method = causal_decoder(model, CONTEXT, torch.float32).method
    assert_close([method.module(*inputs) for inputs in CALLS], expected)
    assert method.reference.first_difference(method.module) is None


def test_a_context_within_the_original_length_has_no_warning():
    assert not causal_decoder(model_with("longrope"), ORIGINAL, torch.float32).warnings


@pytest.mark.extended
@on_each_runner
@pytest.mark.parametrize(
    ("rope_type", "options", "tolerance"),
    [("longrope", {}, tolerances.FLOAT32), ("dynamic", {"force_fp16": True, "targets": "adreno7"}, 2e-2)],
)
def test_late_positions_keep_their_digits(run, rope_type, options, tolerance):
    model = model_with(rope_type, original=2048)
    calls = [random_call(len(WORDS), position, 128) for position in range(0, 2304, 128)]
    calls.append(random_call(len(WORDS), 2304, 1))
    expected = by_transformers(model, calls)
    assert_close(run(lowered(model, context=2400, options=options).buffer, calls), expected, tolerance)


@pytest.mark.extended
def test_cuda_matches_too_and_verify_agrees(tmp_path):
    model = model_with("longrope")
    expected = by_transformers(model, CALLS)
    result = lowered(model, backend="cuda")
    assert len(result.report.partitions) == 1 and not result.report.cpu_operators
    assert_close(cuda_simulator(result, CALLS), expected, tolerances.FLOAT32)
    found = ptekit.verify(result.save(tmp_path / "m.pte")[0], model)
    assert found.passed, str(found)
