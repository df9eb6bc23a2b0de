"""Decoders with state outside attention, against the model with no cache."""

import math

import pytest
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.frontend.tasks.decoders.causal_checks import random_call
from ptekit.frontend.tasks.decoders.generator import Generator
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk, Masks, mask_levels
from ptekit.frontend.tasks.decoders.recurrent.linear_attention import gated_delta_rule
from ptekit.frontend.tasks.decoders.references import Uncached
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import RECURRENT, WORDS, small, tokenizer
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import loaded_on, on_each_runner

CONTEXT = 24
# A prompt, tokens, a further chunk, and two new texts.
SPANS = (0, 7), (7, 1), (8, 1), (9, 15), (0, 1), (1, 2), (0, CONTEXT)


def lowered(model, **settings):
    return ptekit.lower(model, task="text-generation", context=CONTEXT, tokenizer=tokenizer(), **settings)


@pytest.fixture(scope="module", params=RECURRENT)
def exported(request):
    model = small(request.param, **RECURRENT[request.param])
    return model, lowered(model)


@on_each_runner
@torch.no_grad()
def test_the_state_stays_in_one_partition_and_is_never_rewound(exported, run):
    model, result = exported
    assert (len(result.report.partitions), result.report.transfers, cpu_kernels(result.buffer)) == (1, [], [])
    reference = Uncached(model)
    with loaded_on(run, result.buffer) as call:
        for position, count in SPANS:
            inputs = random_call(len(WORDS), position, count)
            assert_close(call(*inputs), reference(*inputs), 2e-5)
            for refused in {position + count + 1, position + count - 1, -1} - {0}:
                with pytest.raises(CallRejected):
                    call(*random_call(len(WORDS), 0, 1)[:1], torch.tensor([refused]))


@torch.no_grad()
def test_a_new_text_forgets_a_state_that_has_overflowed():
    model = small("mamba2", **RECURRENT["mamba2"])
    generator = Generator(model, CONTEXT)
    inputs = random_call(len(WORDS), position=0, count=3)
    expected = generator(*inputs)
    generator.recurrent.state_1.fill_(math.nan)
    assert generator(*inputs).equal(expected)


def test_a_calibrated_chat_starts_again_where_its_template_rewrites_a_turn(tmp_path):
    model = small("lfm2", **RECURRENT["lfm2"])
    (program, *_) = lowered(model, quantize="int8", calibration="w1 w2 w3 " * 20).save(tmp_path / "m.pte")
    # The template shows only the first message, so the second turn has the first one's prompt.
    first, second = result_of("run", program, "--prompt", "w1", "--prompt", "w2", "--max-tokens", 3)["turns"]
    assert first["tokens"] == second["tokens"] != []
    with ptekit.load(program) as loaded:
        loaded(*random_call(len(WORDS), position=0, count=3))
        with pytest.raises(UsageError, match="cannot go back to position 2: go on at 3"):
            loaded(*random_call(len(WORDS), position=2, count=1))


@pytest.mark.parametrize("channels", [1, 16], ids=["by head", "by channel"])
@pytest.mark.parametrize("forgetting", [0, 1e-3, 300])
def test_the_delta_rule_keeps_its_digits_with_alike_keys_and_sudden_forgetting(channels, forgetting):
    torch.manual_seed(0)
    shape = (1, 1024, 2, 16)
    query = torch.randn(shape)
    key = torch.randn(16) + torch.randn(shape) / 100
    value = torch.randn(shape)
    logs = -forgetting * torch.rand(*shape[:3], channels) ** 20
    rates = 1 - torch.rand(shape[:3]) / 100
    states = [torch.zeros(2, 16, 16)]
    chunk = Chunk(lambda *_: states[-1], states.append, Masks(mask_levels(64), 64))

    operands = (query, key, value, logs, rates)
    chunks = zip(*(x.split(64, 1) for x in operands), strict=True)
    actual = torch.cat([gated_delta_rule(chunk, *each, True)[0] for each in chunks], 1)
    expected, state = recurrent_kimi_delta_attention(*operands, None, True, use_qk_l2norm_in_kernel=True)
    assert_close([actual, states[-1]], [expected, state[0]], 1e-5)
