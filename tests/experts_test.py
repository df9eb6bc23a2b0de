"""Mixtures of experts: the operator in each of its forms, and decoders that use it."""

import pytest
import torch

import ptekit
from ptekit.backends.vulkan.kernels.movement import EMBEDDING
from ptekit.exir_ext.decoder_operators import DEFINITIONS, expert_linear
from ptekit.frontend.tasks.decoders.causal import causal_decoder
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoder_zoo import small_decoder
from ptekit.tests.support.decoders import tokenizer
from ptekit.tests.support.experts import Mixture
from ptekit.tests.support.models import export
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.quantized import lower_quantized
from ptekit.tests.support.runners import on_each_runner

# With two choices, 23 tokens have fewer choices than 48 experts, 24 as many, and 28 more.
LENGTHS = (28, 1, 23, 24, 2)
DYNAMIC = [{0: 28}, {0: 28}]
# Its buffers hold only a part of a table, and its textures only a few experts side by side.
SMALL_TARGET = "small@64/16384/2097152/65535"


def gathers(lowered):
    (graph,) = vulkan_graphs(lowered.buffer)
    assert not lowered.report.cpu_operators
    return gpu_calls(graph).count(EMBEDDING)


def test_the_operator_and_its_definition_match_a_loop_over_the_choices():
    model = Mixture(experts=5, choices=3, width=6, inner=4)
    x, chosen = model.inputs(7)
    chosen[0] = 2
    up, down = (weight.unflatten(0, (5, -1))[chosen] for weight in (model.up, model.down))
    inner = torch.einsum("tcok,tk->tco", up, x)
    results = torch.einsum("tcok,tck->tco", down, inner)
    for function in (expert_linear, DEFINITIONS[expert_linear]):
        torch.testing.assert_close(function(x, model.up, chosen, 5, False), inner)
        torch.testing.assert_close(function(inner, model.down, chosen, 5, False), results)
        torch.testing.assert_close(function(inner, model.down, chosen, 5, True), results.sum(1))


@on_each_runner
@pytest.mark.parametrize(
    ("experts", "options", "tables"),
    [
        (4, {}, 0),
        (48, {}, 3),
        pytest.param(48, {"targets": SMALL_TARGET}, 12, marks=pytest.mark.extended),
        pytest.param(5, {"targets": SMALL_TARGET}, 0, marks=pytest.mark.extended),
        pytest.param(64, {}, 3, marks=pytest.mark.extended),
    ],
    ids=["dense", "gathered", "gathered in pieces", "dense in pieces", "a slot for every choice"],
)
def test_vulkan_gathers_experts_if_a_token_uses_few_of_them(run, experts, options, tables):
    model = Mixture(experts, choices=2, width=126, inner=122, has_unsummed_results=True)
    calls = [model.inputs(length) for length in LENGTHS]
    lowered = ptekit.lower(export(model, *calls[0], dynamic=DYNAMIC), options=options)
    assert gathers(lowered) == tables
    assert_close(run(lowered.buffer, calls), [model(*inputs) for inputs in calls])


@on_each_runner
@pytest.mark.parametrize(
    "quantize", ["int4", *(pytest.param(each, marks=pytest.mark.extended) for each in ("int8", "fp16"))]
)
def test_quantized_experts_stay_dense_and_quantized(run, quantize):
    model = Mixture(experts=48, choices=2, width=128, inner=64)
    calls = [model.inputs(length) for length in LENGTHS]
    program = export(model, *calls[0], dynamic=DYNAMIC)
    lowered, reference = lower_quantized(program, quantize=quantize, options={"targets": "adreno7"})
    assert gathers(lowered) == 0
    bytes_per_weight = {"int4": 0.625, "int8": 1, "fp16": 2}[quantize]
    assert len(lowered.buffer) < 1.2 * bytes_per_weight * (model.up.numel() + model.down.numel())
    assert_close(run(lowered.buffer, calls), [reference(*inputs) for inputs in calls])


@pytest.mark.parametrize("name", ["gpt_oss", "ergo"], ids=["transposed, with biases", "no gate, and a norm"])
def test_each_kind_of_experts_gives_the_models_logits(name):
    model = small_decoder(name)
    shapes = [weight.shape for weight in model.parameters()]
    method = causal_decoder(model, 24, torch.float32).method
    assert method.reference.first_difference(method.module) is None
    assert [weight.shape for weight in model.parameters()] == shapes


def test_a_router_keeps_16_bits_unless_it_is_listed():
    settings = {"task": "text-generation", "context": 8, "tokenizer": tokenizer()}
    options = {"module_encodings": "model.model.layers.1.mlp.gate:int8"}
    lowered = ptekit.lower(small_decoder("qwen3_moe"), quantize="int4", options=options, **settings)
    wider = {each.modules[0]: each.encoding for each in lowered.report.weights if "int4" not in each.encoding}
    assert wider == {"model.model.layers.0.mlp.gate": "fp16", "model.model.layers.1.mlp.gate": "int8"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "backend", "quantize"),
    [("qwen3_moe", "vulkan", None), ("gpt_oss", "vulkan", "int4"), ("qwen3_moe", "xnnpack", None)],
)
def test_a_decoder_with_experts_is_verified(name, backend, quantize, tmp_path):
    sizes = {"num_local_experts": 64, "moe_intermediate_size": 128} if name == "qwen3_moe" else {}
    model = small_decoder(name, **sizes)
    settings = {"task": "text-generation", "context": 24, "tokenizer": tokenizer()}
    lowered = ptekit.lower(model, backend=backend, quantize=quantize, **settings)
    if backend == "vulkan":
        assert gathers(lowered) == (0 if quantize else 5)
    found = ptekit.verify(lowered.save(tmp_path / "m.pte")[0], model)
    assert found.passed, str(found)
