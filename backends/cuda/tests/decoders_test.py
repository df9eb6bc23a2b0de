"""The KV cache and GEMV kernels, and tasks."""

import re

import pytest
import torch
import transformers
from torch import nn
from torchao import quantization as ao

import ptekit
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.tests.programs import check, is_whole, kernels, libraries, lower
from ptekit.backends.cuda.tuning.tiles import MULTIPROCESSORS
from ptekit.exir_ext.decoder_operators import attend
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.experts import Mixture
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.quantized import by_torchao, lower_quantized


def test_attention_reads_only_the_filled_part_of_a_kv_cache_however_it_is_split():
    def attention(m, query, keys, values, position):
        given = query, keys, values, position, query.shape[1]
        return (
            attend(*given, True, 0.3, 0, 0.0, None),
            attend(*given, True, 0.3, 37, 1.5, m.bias, m.sinks),
            attend(*given, False, 0.3, 0, 0.0, None),
        )

    def call(position, count):
        keys, values = randn(1, 100, 2, 12), randn(1, 100, 2, 20)
        keys[:, position + count :] = values[:, position + count :] = torch.nan
        return randn(1, count, 6, 12), keys, values, torch.tensor([position])

    calls = call(60, 11), call(0, 1), call(99, 1), call(31, 2)
    check(
        Function(attention, bias=randn(6, 30), sinks=randn(6) * 3),
        *calls,
        dynamic=[{1: 12}, None, None, None],
    )


def test_one_token_gets_a_block_for_every_multiprocessor():
    cache = torch.zeros(1, 2048, 3, 64).bfloat16()
    model = Function(lambda *inputs: attend(*inputs, 1, True, 0.125, 0, 0.0, None))
    first, _ = kernels(lower(model, randn(1, 1, 9, 64).bfloat16(), cache, cache + 1, torch.tensor([7])))
    assert 3 * min(first.constants["SLOTS"], first.constants["MOST_PARTS"]) >= MULTIPROCESSORS


def test_one_row_or_many_in_every_encoding():
    """The widths are no multiples of a tile, and a group of 48 is no power of two."""
    asymmetric = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(48), mapping_type=ao.MappingType.ASYMMETRIC)

    def layers(m, x):
        m.calls.add_(1)
        odd = x[:, :75]
        return (
            m.int4(odd),
            m.int8(odd),
            m.half_(odd),
            m.arrived(x),
            m.plain(odd),
            torch.addmm(m.bias, x, m.turned),
        )

    model = Function(
        layers,
        **{
            name: seeded(nn.Linear(75, 9, bias=name != "int8")) for name in ("int4", "int8", "half_", "plain")
        },
        arrived=by_torchao(seeded(nn.Linear(96, 5)), asymmetric),
        turned=nn.Parameter(randn(96, 35)),
        bias=randn(35),
        calls=torch.zeros(1),
    )
    options = {"module_encodings": "int8:int8,half_:fp16,plain:float32"}
    calls = [(randn(rows, 96),) for rows in (34, 1)]
    program = export(model, *calls[0], dynamic=[{0: 40}])
    lowered, reference = lower_quantized(program, backend="cuda", quantize="int4", options=options)
    products = [each for each in kernels(lowered) if "row_product" in each.name]
    assert sum(each.token_launches for each in products) == 6 and not any(each.launches for each in products)
    for actual, (x,) in zip(cuda_simulator(lowered, calls), calls, strict=True):
        assert_close(actual, reference(x)[-6:])


@pytest.mark.extended
@pytest.mark.parametrize("quantize", [None, "int4", "int8"])
def test_experts_take_one_token_or_many_and_read_only_the_chosen_weights(quantize):
    """70 tokens have more choices than one scan covers, and give an expert more rows than a tile has."""
    model = Mixture(experts=4, choices=2, width=40, inner=36)
    calls = [model.inputs(70), model.inputs(1)]
    calls = [(x, chosen.clamp(max=2)) for x, chosen in calls]
    program = export(model, *calls[0], dynamic=[{0: 80}, {0: 80}])
    if quantize:
        lowered, reference = lower_quantized(program, backend="cuda", quantize=quantize)
    else:
        model.up[-36:] = model.down[-40:] = torch.nan
        lowered, reference = ptekit.lower(program, backend="cuda"), model
    assert sum(each.launches for each in kernels(lowered) if "expert_product" in each.name) == 2
    assert_close(cuda_simulator(lowered, calls), [reference(*inputs) for inputs in calls])


@pytest.mark.parametrize(
    ("family", "settings", "dtype", "quantize"),
    [
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, "int4"),
        ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 3}, None, "int8"),
        pytest.param("mixtral", {"num_local_experts": 3}, torch.bfloat16, "int4", marks=pytest.mark.extended),
        pytest.param("mixtral", {"num_local_experts": 3}, None, None, marks=pytest.mark.extended),
    ],
)
def test_a_decoder_is_one_partition_whose_kv_cache_is_written_in_place(
    family, settings, dtype, quantize, tmp_path
):
    model = small(
        family, **settings, num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2
    )
    lowered = ptekit.lower(
        model,
        task="text-generation",
        context=10,
        tokenizer=tokenizer(),
        backend="cuda",
        dtype=dtype,
        quantize=quantize,
    )
    assert is_whole(lowered.report) and len(lowered.report.transfers) == 4 and not lowered.report.warnings
    # No kernel goes over all of a cache's 160 elements.
    assert not any(re.search(r"xnumel = 160\b", each.source) for each in kernels(lowered))
    found = ptekit.verify(lowered.save(tmp_path / "m.pte")[0], model)
    assert found.passed and len(found.trials) == 7, str(found)
    assert next(model.parameters()).dtype == torch.float32
    if quantize == "int8":
        with pytest.raises(CallRejected):
            cuda_simulator(lowered, [(torch.tensor([[1, 2]]), torch.tensor([9]))])


def test_identical_layers_share_their_kernels():
    model = seeded(nn.Sequential(*(nn.Linear(20, 20) for _ in range(3))))
    (manifest,) = map(Manifest.of, libraries(check(model, (randn(1, 20),))))
    assert [(each.function, each.launches) for each in manifest.kernels] == [("ptekit_row_product", 3)]
    assert manifest.moved_bytes == 3 * 4 * (20 * 20 + 3 * 20)


def test_only_a_decoder_takes_a_dtype():
    model = small("bert", transformers.AutoModel)
    with pytest.raises(ptekit.PtekitError, match="feature-extraction computes in float32"):
        ptekit.explain(
            model, backend="cuda", task="feature-extraction", tokenizer=tokenizer(), dtype=torch.bfloat16
        )
