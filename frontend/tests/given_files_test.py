"""The arrays and samples that commands read, and the JSON that they print."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.pte.files import PteFile, read_data_file
from ptekit.frontend.bundling.trials import trials_of
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.samples import SamplesOrigin, origin_of, read_samples, samples_file
from ptekit.frontend.sources.inputs.arrays import read_array
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.processes import python

MODELS = """
import torch

def linear(seed, width=4):
    torch.manual_seed(seed)
    return torch.nn.Linear(width, 3).eval(), (torch.ones(2, width),)

def deep(is_wrong=False):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(12)]
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=0.1)
    layers[5].weight.data[:2] *= -1 if is_wrong else 1
    layers = [each for layer in layers for each in (layer, torch.nn.ReLU6())]
    return torch.nn.Sequential(*layers[:-1]).eval(), (torch.randn(1, 32, 16, 16),)

def prequantized():
    from ptekit.tests.support.quantized import by_pt2e

    model, inputs = deep()
    return by_pt2e(model[:9], inputs, is_per_channel=True).module(), inputs

wrong = lambda: deep(True)
first, second, wide = lambda: linear(0), lambda: linear(1), lambda: linear(0, 5)
"""


@pytest.fixture(autouse=True)
def on_the_interpreter(monkeypatch):
    """Uses the interpreter, which starts at once. Nothing here depends on what runs a program."""
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"a bare {name}"))


def as_input(folder, array, dtype):
    np.save(folder / "x.npy", array)
    return read_array(folder / "x.npy", "x", Value(dtype, list(np.shape(array))))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([0.1, -np.inf, np.nan, 1e-60]), "float32"),
        (np.array([0.1, 3e38], ">f8"), "bfloat16"),
        (np.array([0.1, 65504], np.longdouble), "float16"),
        (np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)), "int64"),
        (np.array([50256, 0], np.uint16), "int64"),
        (np.array([-(2**31), 2**31 - 1]), "int32"),
        (np.array([3.0, -7.0]), "int64"),
        (np.array([3, 2**24]), "float32"),
        (np.array([0, 1], np.uint8), "float32"),
        (np.array([0, 1]), "bool"),
        (np.array([True, False]), "int64"),
        (np.array(2.5), "float32"),
        (np.zeros((0, 3)), "float32"),
    ],
)
def test_an_array_is_converted(tmp_path, array, dtype):
    values = array.astype(np.float64 if array.dtype.kind == "f" else np.int64).tolist()
    expected = torch.tensor(values, dtype=torch.float64).to(getattr(torch, dtype)).view(array.shape)
    torch.testing.assert_close(as_input(tmp_path, array, dtype), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("array", "dtype", "cause"),
    [
        (np.array([1, 1e39]), "float32", r"holds 1e\+39 at \[1\], which does not fit: input x is float32"),
        (np.array([70000.0], np.float32), "float16", "does not fit"),
        (np.array([3.4e38]), "bfloat16", "does not fit"),
        (np.array([2**31]), "int32", "does not fit"),
        (np.array([2**63], np.uint64), "int64", "does not fit"),
        (np.array([-1], np.int8), "uint8", "does not fit"),
        (np.array([2.0**63]), "int64", "does not fit"),
        (np.array([1.5]), "int64", "does not fit"),
        (np.array(np.nan), "int64", "does not fit"),
        (np.array([2**24 + 1]), "float32", "does not fit"),
        (np.array([2**53 + 1]), "float64", "does not fit"),
        (np.array([2]), "bool", "does not fit"),
        (np.array([200], np.uint8), "float32", "raw pixels"),
        (np.array([1j]), "float32", "holds complex128"),
        (np.array(["1"]), "int64", "holds <U1"),
    ],
)
def test_a_value_that_would_change_is_refused(tmp_path, array, dtype, cause):
    with pytest.raises(ptekit.PtekitError, match=cause):
        as_input(tmp_path, array, dtype)


def test_run_and_profile_take_arrays_as_numpy_makes_them(tmp_path):
    class Scaled(nn.Embedding):
        def forward(self, tokens, gain):
            return super().forward(tokens) * gain

    model, tokens, gain = seeded(Scaled(10, 4)), torch.tensor([1, 7]), randn(2, 4)
    (program,) = ptekit.lower(model, (tokens, gain)).save(tmp_path / "m.pte")
    arrays = {"gain": gain.double().numpy(), "tokens": tokens.int().numpy()}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    np.savez(tmp_path / "named", **arrays)
    np.savez(tmp_path / "ordered", arrays["tokens"], arrays["gain"])
    for names in (("tokens.npy", "gain.npy"), ("named.npz",), ("ordered.npz",)):
        (call,) = result_of("run", program, *(tmp_path / name for name in names))["calls"]
        assert_close(torch.tensor(call["outputs"][0]["values"]), model(tokens, gain).flatten())
        result_of("profile", program, *(f"--input={tmp_path / name}" for name in names))
    np.savez(tmp_path / "other", a=tokens, b=gain)
    assert_refused("holds a, b, and the inputs are tokens, gain", "run", program, tmp_path / "other.npz")
    assert_refused("has the shape [2, 4]", "run", program, tmp_path / "gain.npy", tmp_path / "tokens.npy")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    (folder / "models.py").write_text(MODELS)
    for name, function in {"a": "first", "again": "first", "b": "second", "wide": "wide"}.items():
        files = ("-o", folder / f"{name}.pte", "--samples", folder / f"{name}.samples.ptd")
        result_of("export", f"{folder}/models.py:{function}", *files)
    return folder


def test_samples_of_another_export_are_noticed(exports, monkeypatch):
    monkeypatch.chdir(exports)
    assert (exports / "a.samples.ptd").read_bytes() == (exports / "again.samples.ptd").read_bytes()
    assert list(read_data_file(exports / "a.samples.ptd")) == ["forward/0/input/0", "forward/0/output/0"]
    assert result_of("run", "again.pte", "a.samples.ptd")["warnings"] == []
    message = "b.samples.ptd is from another export than a.pte"
    for command in (
        ["run", "a.pte"],
        ["profile", "a.pte", "--input"],
        ["profile", "a.pte", "b.pte", "--input"],
    ):
        assert message in invoke(*command, "b.samples.ptd").stdout
    assert_refused("another export than a.pte: input input has the shape", "run", "a.pte", "wide.samples.ptd")


def test_a_bundle_takes_stale_samples_only_with_a_tolerance(exports, tmp_path):
    program = shutil.copyfile(exports / "a.pte", tmp_path / "m.pte")
    shutil.copyfile(exports / "b.samples.ptd", tmp_path / "m.samples.ptd")
    assert_refused("is from another export", "bundle", program, "-o", tmp_path / "bundle")
    assert "is from another export" in trials_of(program, 0.1)[0].warning


def test_samples_that_name_no_program_are_checked_by_their_outputs(exports, tmp_path):
    def warnings(name, **settings):
        calls = read_samples(exports / f"{name}.samples.ptd")
        samples = ptekit.save_samples(tmp_path / "s.ptd", calls, **settings)
        return "".join(result_of("run", exports / "a.pte", samples)["warnings"])

    assert warnings("a") == warnings("a", program=exports / "a.pte") == ""
    assert "either that is from another export, or" in warnings("b")
    assert "is from another export than" in warnings("a", program=exports / "b.pte")


def test_samples_of_other_quantized_weights_are_noticed(exports, tmp_path):
    origin = SamplesOrigin(quantization="ab" * 32)
    (samples := tmp_path / "s.ptd").write_bytes(samples_file(read_samples(exports / "a.samples.ptd"), origin))
    assert origin_of(samples) == origin
    assert "is from another export than" in invoke("run", exports / "a.pte", samples).stdout


def test_samples_of_int8_activations_have_a_measured_limit(exports, tmp_path):
    np.save(tmp_path / "x.npy", randn(2, 1, 32, 16, 16))
    flags = ("--quantize", "int8", "--option", "activations=int8", "--calibrate", tmp_path / "x.npy")
    program, wrong, samples = (tmp_path / name for name in ("m.pte", "wrong.pte", "m.samples.ptd"))
    result_of("export", f"{exports}/models.py:deep", *flags, "-o", program, "--samples", samples)
    result_of("export", f"{exports}/models.py:wrong", *flags, "-o", wrong)
    origin = origin_of(samples)
    assert 5e-2 < origin.limits["forward"] == trials_of(program, None)[0].tolerance <= 0.2
    assert result_of("run", program, samples)["warnings"] == []

    # These samples claim to be the wrong program's, so only its outputs can tell.
    calls = read_samples(samples)
    claimed = SamplesOrigin(
        quantization=Records(PteFile.open(wrong)).quantization.digest, limits=origin.limits
    )
    samples.write_bytes(samples_file(calls, claimed))
    assert "the outputs are not those in" in result_of("run", wrong, samples)["warnings"][0]
    # Samples of an earlier release have no limit.
    samples.write_bytes(samples_file(calls, replace(origin, limits={})))
    assert trials_of(program, None)[0].tolerance == 5e-2


def test_samples_of_a_prequantized_model_have_a_limit_too(exports, tmp_path):
    program, samples = tmp_path / "m.pte", tmp_path / "m.samples.ptd"
    result_of("export", f"{exports}/models.py:prequantized", "-o", program, "--samples", samples)
    assert 1e-3 < origin_of(samples).limits["forward"] < 0.2
    assert result_of("run", program, samples)["warnings"] == []


def test_an_empty_tensor_in_samples(tmp_path):
    samples = ptekit.save_samples(tmp_path / "s.ptd", {"forward": [(torch.ones(2), torch.ones(0, 3))]})
    assert read_samples(samples)["forward"][0][1][0].shape == (0, 3)


def test_numbers_that_are_not_finite_are_strings(tmp_path):
    (program,) = ptekit.lower(Function(lambda x: x * 2), (torch.ones(4),)).save(tmp_path / "m.pte")
    np.save(tmp_path / "x.npy", [-np.inf, np.inf, np.nan, 1])
    (call,) = strict_json(invoke("run", program, tmp_path / "x.npy", "--json").stdout)["calls"]
    assert call["outputs"][0]["values"] == ["-Infinity", "Infinity", "NaN", 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export --json", "Missing argument"),
        ("run m.pte --no-such-flag --json", "No such option"),
        ("profile m.pte --json --runs 0", "Invalid value"),
        ("exprot --json", "No such command"),
        ("--json backends", "No such option"),
        ("inspect absent.pte --json", "no such file"),
    ],
)
def test_an_error_of_usage_is_json(arguments, cause):
    result = invoke(*arguments.split())
    assert result.exit_code == 2 and cause in strict_json(result.stdout)["error"]
    assert cause in result.stderr


NOISY = """
import atexit, ctypes, os, subprocess, sys
from ptekit.frontend import cli
from ptekit.frontend.commands.result import Result, prints_result

@cli.commands.command()
@prints_result
def noisy():
    print("noise", file=sys.__stdout__)
    os.write(1, b"noise")
    ctypes.CDLL(None).puts(b"noise")
    subprocess.run(["echo", "noise"])
    atexit.register(print, "noise")
    if "--debug" in sys.argv:
        sys.exit(3)
    return Result({"answer": 42}, "")

cli.main()
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [((), {"answer": 42}), (("--debug",), {"error": "the model's code called sys.exit(3)"})],
)
def test_nothing_else_reaches_standard_output(flags, expected):
    done = python("-c", NOISY, "noisy", "--json", *flags)
    assert (strict_json(done.stdout), done.stderr.count("noise")) == (expected, 5)


LEAVES_A_FILE_OPEN = """
import sys
from ptekit.frontend import cli

@cli.commands.command()
def careless():
    cli.log = open("log.txt", "w")
    cli.log.write("kept")
    sys.exit(3)

cli.main()
"""


def test_a_file_that_the_model_leaves_open_is_written_at_exit(tmp_path):
    done = python("-c", LEAVES_A_FILE_OPEN, "careless", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "log.txt").read_text()) == (3, "kept")
