"""One decoder of each unusual kind, with its cache, against the model with no cache."""

import pytest
import torch

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.tasks.decoders.causal import causal_decoder
from ptekit.tests.support.decoder_zoo import small_decoder
from ptekit.tests.support.decoders import tokenizer

CONTEXT = 24
KINDS = {
    "an indexer": "deepseek_v32",
    "layers that drop queries": "gemma4_text",
    "a mask that looks up each token": "gemma4_unified",
    "rotary settings that the model reads": "granite_swa",
    "a gated linear recurrence": "recurrent_gemma",
    "lightning attention": "minimax",
    "a stored mask with a window": "gpt_neo",
    "a static cache with convolutions": "inkling_text",
}


def lowered(name, **settings):
    model = small_decoder(name, **settings)
    return ptekit.lower(model, task="text-generation", context=CONTEXT, tokenizer=tokenizer())


@pytest.mark.parametrize("name", KINDS.values(), ids=KINDS)
def test_the_cached_model_gives_the_models_logits(name):
    method = causal_decoder(small_decoder(name), CONTEXT, torch.float32).method
    assert method.reference.first_difference(method.module) is None


@torch.no_grad()
def test_counted_positions_skip_the_padding_of_earlier_calls():
    model = small_decoder("roberta")
    decoder = causal_decoder(model, CONTEXT, torch.float32).method.module
    tokens = torch.tensor([[5, model.config.pad_token_id, 6, 7]])
    decoder(tokens[:, :3], torch.tensor([0]))
    torch.testing.assert_close(decoder(tokens[:, 3:], torch.tensor([3])), model(tokens).logits[:, -1])


@pytest.mark.parametrize("name", ["mvp", "megatron-bert"], ids=["arange", "slice"])
def test_positions_that_start_at_the_caches_length_are_traced(name):
    assert len(lowered(name).report.partitions) == 1


@pytest.mark.extended
@pytest.mark.parametrize("name", ["mpt", "xmod"], ids=["a slice from max(0, 1 - n)", "adapters under masks"])
def test_what_only_seems_to_vary_stays_in_the_partition(name):
    report = lowered(name).report
    assert len(report.partitions) == 1 and not report.cpu_operators


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("deepseek_v32", {"index_topk": 16}, "give a context of 16 or less"),
        ("zaya", {}, "in an unknown kind of layer"),
        ("prophetnet", {}, "does not work with a KV cache of fixed length"),
        ("roberta", {"max_position_embeddings": CONTEXT}, "beyond the 22 positions"),
    ],
)
def test_a_refusal_names_its_cause(name, settings, cause):
    with pytest.raises(UsageError, match=cause):
        lowered(name, **settings)
