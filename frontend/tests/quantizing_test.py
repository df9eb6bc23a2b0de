"""`quantize` and `calibration` around the backends: options, the report, `verify` and the commands."""

import json
import math

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig

import ptekit
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.cli import commands
from ptekit.frontend.sources.inputs.calibration import load_calibration
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.quantized import TiedDecoder, by_torchao, lower_quantized, small_cnn, token_ids
from ptekit.tests.support.runners import simulate

X, IMAGE = randn(16, 64), randn(1, 3, 8, 8)


def perceptron():
    return seeded(
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8)))
    )


def encodings(model, x, **keywords):
    return [each.encoding for each in ptekit.explain(model, (x,), **keywords).weights]


def test_the_report_gives_each_layers_encoding_bytes_and_error():
    lowered, reference = lower_quantized(
        model := seeded(nn.Sequential(nn.Linear(64, 8, bias=False))), (torch.eye(64),), quantize="int4"
    )
    (weight,), original = lowered.report.weights, model[0].weight.detach()
    assert (weight.name, weight.encoding, weight.bytes) == ("0.weight", "int4 in groups of 32", 8 * (32 + 8))
    assert weight.error == pytest.approx(
        float((reference(torch.eye(64))[0].T - original).norm() / original.norm()), rel=1e-2
    )
    assert "0.weight: int4 in groups of 32, 320 bytes, error " in str(lowered.report)


@pytest.mark.parametrize("choices", ["2:int8, 2.1:float32", {"2.1": "float32", "2": "int8"}])
def test_the_innermost_choice_for_a_module_counts(choices):
    options = {"group_size": 16, "module_encodings": choices}
    assert encodings(perceptron(), X, quantize="int4", options=options) == [
        "int4 in groups of 16",
        "int8",
        "float32",
    ]


def test_tables_give_their_scales_to_the_matmuls_unless_a_size_is_given():
    tables = {"words": nn.Embedding(500, 128), "kinds": nn.Embedding(2, 128)}
    model = Function(lambda m, ids: m.mix(m.words(ids) + m.kinds(ids % 2)), **tables, mix=nn.Linear(128, 64))
    for size, (words, mix) in ((None, (64, 16)), (32, (32, 32))):
        found = encodings(model, token_ids(500, 1, 4), quantize="int4", options={"group_size": size})
        assert found == [f"int4 in groups of {words}", "int8", f"int4 in groups of {mix}"]


def test_what_is_not_quantized_says_why():
    model = Function(lambda m, x: m.huge(x) + m.offsets, huge=nn.Linear(64, 1024), offsets=randn(16, 1024))
    model.huge.weight.data[0, 0] = 1e6
    report = ptekit.explain(model, (X,), quantize="fp16")
    assert [(each.name, each.note[:20]) for each in report.weights] == [
        ("huge.weight", "the values of one of"),
        ("offsets", "it is no weight of a"),
    ]
    assert report.warnings == ["nothing was quantized: no layer has a float weight that could be"]


def test_a_16_bit_model_is_quantized_further():
    model = perceptron().bfloat16()
    assert encodings(model, X.bfloat16(), quantize="int8") == ["int8"] * 3


def test_methods_share_a_quantized_weight():
    model = seeded(nn.Linear(64, 64))
    methods = {"one": export(model, X[:1]), "many": export(model, X)}
    lowered = ptekit.lower(methods, quantize="int8", calibration=[X[:1], X])
    assert len(lowered.report.weights) == 1
    assert sum(map(len, PteFile(lowered.buffer).named_data.values())) < 1.3 * 64 * 64


def test_a_backend_with_no_quantized_weights_gets_them_dequantized_on_the_cpu():
    model = Function(lambda m, x: m.layer(x) + x, layer=seeded(nn.Linear(64, 64)))
    lowered, reference = lower_quantized(model, (X,), backend="demo", quantize="int4")
    assert len(lowered.buffer) < model.layer.weight.nbytes / 2
    assert_matches_eager(simulate, lowered.buffer, reference, (X,))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quantize": "int3"}, "unknown quantization scheme 'int3'.*fp16, int4, int8"),
        ({"quantize": True}, "unknown quantization scheme True"),
        *(
            ({"quantize": "int4", "options": {"group_size": size}}, "option group_size")
            for size in (0, 6, "²", 2**20)
        ),
        ({"options": {"group_size": 32}}, "group_size is for quantizing"),
        ({"quantize": "int4", "options": {"module_encodings": "0:int2"}}, "MODULE:ENCODING"),
        ({"quantize": "int4", "options": {"module_encodings": "hed:int8"}}, "names 'hed'"),
        ({"quantize": "int8", "options": {"activations": "int8"}}, "give calibration too"),
        ({"calibration": [X]}, "calibration is for quantize"),
        ({"quantize": "int4", "calibration": []}, "calibration has no inputs"),
        ({"quantize": "int4", "calibration": X}, "must be a list"),
        (
            {"quantize": "int4", "calibration": [X, X.T]},
            r"call 1 .* takes float32\[16, 64\] as input 0, not float32\[64, 16\]",
        ),
        ({"quantize": "int4", "calibration": [(X, X)]}, "takes 1 input, not 2"),
        ({"quantize": "int4", "calibration": [X * math.nan]}, "NaN in input 0"),
    ],
)
def test_a_bad_request_is_named(keywords, message):
    with pytest.raises(ptekit.PtekitError, match=message) as caught:
        ptekit.lower(perceptron(), (X,), **keywords)
    assert caught.value.exit_status == 2


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp16"])
@pytest.mark.parametrize(("value", "kind"), [(math.nan, "NaN"), (-math.inf, "an infinity")])
def test_a_weight_that_is_not_finite_is_named(value, kind, scheme):
    model = perceptron()
    model[2][0].weight.data[3, 5] = value
    with pytest.raises(ptekit.PtekitError, match=f"the weight 2.0.weight: it holds {kind}"):
        ptekit.lower(model, (X,), quantize=scheme)


@pytest.mark.parametrize("is_image", [False, True])
def test_calibration_lessens_the_error_on_other_inputs(is_image):
    def correlated(seed):
        x = randn(256, 8, seed=seed) @ randn(8, 64) + randn(256, 64, seed=seed) / 4
        return x.T.reshape(1, 64, 16, 16) if is_image else x

    model = seeded(nn.Conv2d(64, 16, 3, stride=2, padding=1) if is_image else nn.Linear(64, 64))
    errors = []
    for calibration in (None, [correlated(seed) for seed in range(1, 17)]):
        _, reference = lower_quantized(model, (x := correlated(0),), quantize="int4", calibration=calibration)
        errors.append((reference(x)[0] - model(x)).norm())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("scheme", ["int4", "fp16"])
def test_verify_gives_the_two_errors_apart(scheme, tmp_path):
    model, ids, shapes = TiedDecoder(), token_ids(50, 1, 4), [{1: torch.export.Dim("n", max=9)}]
    (path,) = ptekit.lower(model, (ids,), dynamic_shapes=shapes, quantize=scheme).save(tmp_path / "m.pte")
    result = ptekit.verify(path, model, (ids,))
    assert (result.passed, result.rtol, result.unchecked) == (True, 1e-4, [])
    assert "int64[1, 9]" in {trial.inputs for trial in result.trials}
    assert max(trial.error for trial in result.trials) < 1e-5 < result.quantization.error
    assert 0.9 < result.quantization.cosine < 1


@pytest.mark.parametrize("options", [{}, {"force_fp16": True}])
def test_verify_takes_a_torchao_model(options, tmp_path):
    model, other = (by_torchao(seeded(nn.Linear(64, 8), seed), Int8WeightOnlyConfig()) for seed in range(2))
    (path,) = ptekit.lower(model, (X,), options=options).save(tmp_path / "m.pte")
    assert [ptekit.verify(path, each, (X,)).passed for each in (model, other)] == [True, False]


def test_verify_catches_one_damaged_integer(tmp_path):
    model = perceptron()
    buffer = ptekit.lower(model, (X,), quantize="int4").buffer
    at = buffer.index(
        next(bytes(blob) for blob in PteFile(buffer).named_data.values() if len(blob) == 32 * 32)
    )
    (path := tmp_path / "m.pte").write_bytes(buffer[:at] + bytes([buffer[at] ^ 1]) + buffer[at + 1 :])
    result = ptekit.verify(path, model, (X,))
    assert (result.passed, result.divergence.module) == (False, "2.0")


def test_verify_of_a_calibrated_file_is_tight_only_with_its_calibration(tmp_path):
    model, calibration = small_cnn(), [randn(1, 3, 8, 8, seed=seed) for seed in range(4)]
    keywords = {"quantize": "int8", "calibration": calibration, "options": {"activations": "int8"}}
    (path,) = ptekit.lower(model, (IMAGE,), **keywords).save(tmp_path / "m.pte")
    tight = ptekit.verify(path, model, (IMAGE,), calibration=calibration)
    assert tight.passed and tight.quantization and not tight.unchecked
    assert tight.quantization.error < 0.02
    loose = ptekit.verify(path, model, (IMAGE,))
    assert loose.passed and "give the calibration" in loose.unchecked[0]
    # Other ranges are also what `verify` finds for a file of an earlier release.
    other_ranges = ptekit.verify(path, model, (IMAGE,), calibration=[4 * IMAGE])
    assert other_ranges.passed and "release" in other_ranges.unchecked[0]
    assert not ptekit.verify(path, seeded(small_cnn(), 1), (IMAGE,)).passed


def test_inspect_gives_bytes_by_weight_and_module(tmp_path):
    lowered = ptekit.lower(perceptron(), (X,), quantize="int8", options={"module_encodings": "0:float32"})
    found = ptekit.inspect(*lowered.save(tmp_path / "m.pte"))
    assert [(each.name, each.dtypes, each.bytes) for each in found.weights[:2]] == [
        ("0.weight", ["float32"], 4 * 64 * 64),
        ("2.0.weight", ["int8", "float32"], 32 * (64 + 4)),
    ]
    assert found.module_bytes["2"] == 32 * (64 + 8) + 8 * (32 + 8)
    assert "2.1.bias" in found.text(weights=True) and "2.1.bias" not in found.text()


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@pytest.mark.parametrize("options", [{}, {"force_fp16": True, "fp16_error_budget": 1}], ids=str)
def test_the_report_has_the_bytes_that_the_file_stores(scheme, options, tmp_path):
    model = seeded(nn.Sequential(nn.Embedding(48, 64), nn.Linear(64, 64, bias=False)))
    lowered = ptekit.lower(model, (torch.arange(8),), quantize=scheme, options=options)
    stored = {each.name: each.bytes for each in ptekit.inspect(*lowered.save(tmp_path / "m.pte")).weights}
    assert {each.name: each.bytes for each in lowered.report.weights} == stored


def test_fp16_weights_of_a_float32_model_are_no_approximate_calls():
    assert not ptekit.lower(perceptron(), (X,), quantize="fp16").report.approximations


def test_a_sample_needs_neither_its_batch_axis_nor_its_dtype():
    plain, loose = (
        ptekit.lower(small_cnn(), (IMAGE,), quantize="int8", calibration=[x])
        for x in (IMAGE, IMAGE[0].double())
    )
    assert plain.buffer == loose.buffer


def test_a_view_of_a_weight_is_quantized_by_a_backend_that_folds_nothing():
    model = Function(lambda m, x: x @ m.w.t(), w=randn(8, 64))
    assert encodings(model, X, backend="demo", quantize="int8") == ["int8"]


def test_each_kind_of_calibration_file_gives_the_same_calls(tmp_path):
    calls = [(X + step, torch.tensor([step])) for step in range(11)]
    torch.save(calls, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", *(torch.stack(each).numpy() for each in zip(*calls, strict=True)))
    ptekit.save_samples(tmp_path / "a.ptd", {"forward": [(inputs, X) for inputs in calls]})
    for name in ("a.pt", "a.npz", "a.ptd"):
        found = load_calibration(tmp_path / name)
        torch.testing.assert_close(
            [tuple(call.values()) for call in found] if "npz" in name else found, calls
        )
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    for name in ("a.pt", "a.npz", "a.ptd", "absent.npy", "a.txt"):
        with pytest.raises(ptekit.PtekitError, match=f"calibration file {tmp_path / name}"):
            load_calibration(tmp_path / name)


def test_the_command_quantizes_calibrates_and_verifies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(export(perceptron(), X), "m.pt2")
    np.save("inputs.npy", torch.stack([X, -X]).numpy())
    command = (
        "export m.pt2 --quantize int4 --option group_size=16 --calibrate inputs.npy -o m.pte --verify --json"
    )
    printed = json.loads(CliRunner().invoke(commands, command).stdout)
    assert printed["weights"][0]["encoding"] == "int4 in groups of 16"
    assert printed["verification"]["passed"] and printed["verification"]["quantization"]["error"] > 1e-3


def test_dtype_converts_a_hub_model_and_its_input(tmp_path):
    command = f"export timm:test_resnet --random-weights --dtype fp16 -o {tmp_path}/m.pte --require-full"
    assert CliRunner().invoke(commands, command).exit_code == 0
    method = ptekit.inspect(tmp_path / "m.pte").method("forward")
    assert [value.type for value in (*method.inputs, *method.outputs)] == ["float16"] * 2
