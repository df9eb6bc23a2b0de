"""`ptekit tune`, with times that the tests make up."""

import json
import shutil

import pytest

import ptekit
from ptekit.exir_ext.running import CallResult
from ptekit.frontend.records.candidates import read_manifest
from ptekit.frontend.records.samples import read_samples
from ptekit.frontend.tuning.benchmarking import benchmark, best_variant
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.runners import needs_vulkan_runtime

MODEL = """
import torch
from torch import nn

def net():
    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 1)]
    return nn.Sequential(*layers).eval(), (torch.ones(1, 8, 6, 6),)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    (folder / "model.py").write_text(MODEL)
    assert (
        result_of("tune", f"{folder}/model.py:net", "--write-candidates", folder / "candidates")["problems"]
        == 2
    )
    return folder


def test_times_from_a_phone_steer_an_export(folder, tmp_path):
    times = {
        "000-rule.pte": [2, 2.1, 2, 1.9],
        "000-im2col.pte": [1, 1.1, 1, 1],
        "001-rule.pte": [1, 1, 1, 1],
        # Faster on the whole, but not beyond its own spread.
        "001-im2col.pte": [0.6, 1.3, 0.8, 1.1],
        "001-product.pte": None,
    }
    (tmp_path / "times.json").write_text(json.dumps(times))
    table = result_of(
        "tune", folder / "candidates", "--times", tmp_path / "times.json", "-o", tmp_path / "t.json"
    )
    assert [(each["form"], each["calls"]) for each in table["problems"].values()] == [
        ("im2col", 2),
        ("rule", 1),
    ]
    result_of(
        "export", f"{folder}/model.py:net", "--option", f"tuning={tmp_path}/t.json", "-o", tmp_path / "m.pte"
    )
    names = [step.name.split(".")[1] for step in ptekit.inspect(tmp_path / "m.pte").method().steps]
    assert names == ["conv2d_gemm", "conv2d_gemm", "convolution"]


class Device:
    """Each variant has its speed, and one may be wrong."""

    def __init__(self, outputs, seconds, wrong):
        self.outputs, self.seconds, self.wrong, self.runs = outputs, seconds, wrong, []

    def ask(self, request):
        self.runs.append(variant := request.program.stem.partition("-")[2])
        return [
            CallResult(
                [each * (1.001 if variant == self.wrong else 1) for each in self.outputs],
                self.seconds[variant],
                0,
            )
        ]


@pytest.mark.parametrize(("wrong", "chosen"), [(None, "product"), ("product", "im2col")])
def test_variants_take_turns_and_a_wrong_one_never_wins(folder, wrong, chosen):
    entry = read_manifest(folder / "candidates")[1][1]
    ((_, outputs),) = read_samples(folder / "candidates" / entry.samples)["forward"]
    device = Device(outputs, {"rule": 1, "im2col": 0.9, "product": 0.8}, wrong)
    result = benchmark(entry, folder / "candidates", device, deadline=float("inf"))
    assert (best_variant(result), list(result.faults)) == (chosen, [wrong] if wrong else [])
    assert device.runs[-1] == "rule" and device.runs[-2] != "rule"


def test_a_spent_budget_decides_nothing(folder):
    entry = read_manifest(folder / "candidates")[1][0]
    ((_, outputs),) = read_samples(folder / "candidates" / entry.samples)["forward"]
    result = benchmark(
        entry, folder / "candidates", Device(outputs, {"rule": 1, "im2col": 0.5}, None), deadline=0
    )
    assert (len(result.seconds["rule"]), best_variant(result)) == (1, "rule")


def test_refusals(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    model, output = f"{folder}/model.py:net", ("-o", tmp_path / "t.json")
    assert_refused("no real runtime", "tune", model, *output)
    assert_refused("has no variants to tune", "tune", model, "--backend", "demo", *output)
    assert_refused("is in use", "tune", model, "--write-candidates", folder)
    for text, cause in (
        ('{"other.pte": [1]}', "is no candidate"),
        ("[0.1]", "seconds of each run"),
        ('{"000-rule.pte": 0.1}', "'000-rule.pte' has no list"),
        ('{"000-rule.pte": [0.1, -1]}', "a run of '000-rule.pte' is -1"),
        ('{"000-rule.pte": [0.1, NaN]}', "a run of '000-rule.pte' is NaN"),
        ("{", "cannot read"),
    ):
        (tmp_path / "times.json").write_text(text)
        assert_refused(cause, "tune", folder / "candidates", "--times", tmp_path / "times.json", *output)
    shutil.copytree(folder / "candidates", tmp_path / "cut")
    (tmp_path / "cut" / "candidates.json").write_text('{"format": "ptekit-candidates-1"}')
    assert_refused("candidates.json", "tune", tmp_path / "cut", *output)
    assert not (tmp_path / "t.json").exists()


@needs_vulkan_runtime
@pytest.mark.real_vulkan
def test_on_the_real_runtime(folder, tmp_path):
    table = result_of("tune", f"{folder}/model.py:net", "-o", tmp_path / "t.json")
    assert [(len(each["seconds"]), "faults" in each) for each in table["problems"].values()] == [
        (2, False),
        (3, False),
    ]
