"""`ptekit bundle`, and its runner."""

import json
import shutil
import subprocess

import pytest
from torch import nn

import ptekit
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.cuda_simulator import simulated_check
from ptekit.tests.support.decoders import saved, small
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import needs_vulkan_runtime

DEMO = Function(lambda a, b: ((a @ b).sin().relu(), (a > b).long()))
A, B = randn(4, 4), randn(4, 4, seed=1)
# It has a byte that is no UTF-8, which a bundle spells out.
ODD_FILE = 'a "b\\ é $(c)\udcff.pte'
ODD_NAME = 'a "b\\ é $(c)\\xff.pte'


def save(folder, name, model, *calls, dynamic=None, **settings):
    ptekit.lower(export(model, *calls[0], dynamic=dynamic), **settings).save(path := folder / name)
    ptekit.save_samples(
        path.with_suffix(".samples.ptd"), {"forward": [(each, model(*each)) for each in calls]}, program=path
    )
    return path


def check(bundle, *flags, **environment):
    return subprocess.run([bundle / "check", *flags], env=environment, capture_output=True, text=True)


def faults(done):
    return {each["name"]: each["fault"] for each in json.loads(done.stdout)["programs"]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    layer, rows = seeded(nn.Linear(40, 24)), [(randn(count, 40),) for count in (8, 1)]
    programs = (
        save(folder, ODD_FILE, DEMO, (A, B), (B, A), backend="demo"),
        save(folder, "demo.pte", DEMO, (A, B), backend="demo"),
        save(folder, "cpu.pte", layer, rows[0], backend="xnnpack", weights_file=True),
        save(folder, "cuda.pte", layer, *rows, dynamic=[{0: 8}], backend="cuda"),
    )
    assert len(result_of("bundle", *programs, "-o", folder / "made")["checks"]) == 4
    return (folder / "made").rename(folder / "moved")


def test_it_checks_and_times_with_nothing_but_its_own_folder(bundle):
    done = check(bundle, "--json", "--runs", "5", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "3 of 4 passed" in done.stderr
    assert [fault and fault.partition(":")[0] for fault in faults(done).values()] == [
        *[None] * 3,
        "there is no GPU with a driver for CUDA 13",
    ]
    first = json.loads(done.stdout)["programs"][0]
    assert (
        first["name"] == ODD_NAME
        and [(len(each["seconds"]), each["error"] < 1e-6) for each in first["calls"]] == [(5, True)] * 2
    )
    assert "ok      demo.pte\n          error " in check(bundle).stdout and " ms, on 4x4:Float" in done.stderr
    needed = subprocess.run(
        ["ldd", bundle / "check", *bundle.glob("lib/*")],
        env={"PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    ).stdout
    assert str(bundle) in needed and "site-packages" not in needed and "not found" not in needed
    refused = check(bundle, "--runs", "many", "--json")
    assert refused.returncode == 2 and "--runs with a number" in json.loads(refused.stdout)["error"]


@pytest.mark.parametrize(
    ("outputs", "fault"),
    [
        (lambda y, flags: (y + 2e-4, flags), "call 0 differs from its sample"),
        (lambda y, flags: (y / 0, flags), "call 0 differs from its sample"),
        (lambda y, flags: (y, 1 - flags), "call 0 differs from its sample"),
        (lambda y, flags: (y.flatten(), flags), "it gives 4x4:Float, where the samples have 16:Float"),
    ],
)
def test_a_wrong_sample_fails_its_program_alone(bundle, tmp_path, outputs, fault):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    ptekit.save_samples(copy / "programs/demo.samples.ptd", {"forward": [((A, B), outputs(*DEMO(A, B)))]})
    (copy / "programs/cpu.pte").write_bytes(b"cut")
    found = faults(check(copy, "--json"))
    assert (found["demo.pte"], found[ODD_NAME]) == (fault, None) and "cannot load" in found["cpu.pte"]


def test_over_the_simulated_driver(bundle, tmp_path):
    done = simulated_check(bundle)
    assert done.returncode == 0 and "4 of 4 passed in the simulator" in done.stdout, done.stderr
    # The runtime only logs it if a library lacks one of the optional functions that it looks up.
    assert "Failed loading symbol" not in done.stderr
    copy = shutil.copytree(bundle, tmp_path / "copy")
    ptekit.save_samples(copy / "programs/cuda.samples.ptd", {"forward": [((randn(8, 40),), randn(8, 24))]})
    done = simulated_check(copy)
    assert done.returncode == 1 and "FAILED  cuda.pte: call 0 differs" in done.stdout


def test_refusals_write_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    output, other = ("-o", tmp_path / "out"), tmp_path / "other"
    other.mkdir()
    path = save(tmp_path, "m.pte", DEMO, (A, B), backend="demo")
    assert_refused("is in use", "bundle", path, "-o", tmp_path)
    assert_refused(
        "have one name", "bundle", path, save(other, "m.pte", DEMO, (B, A), backend="demo"), *output
    )
    assert_refused(
        "set PTEKIT_VULKAN_RUNTIME",
        "bundle",
        save(other, "v.pte", nn.ReLU(), (A,), require_full=True),
        *output,
    )
    assert_refused("candidates.json", "bundle", other, *output)
    ptekit.save_samples(tmp_path / "m.samples.ptd", {"forward": [((A,), A)]})
    assert_refused("does not match", "bundle", path, *output)
    (tmp_path / "m.samples.ptd").unlink()
    assert_refused("ptekit export --samples", "bundle", path, *output)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.pte", "other"]


@needs_vulkan_runtime
@pytest.mark.real_vulkan
def test_a_vulkan_decoder_and_candidates(tmp_path):
    name, program = saved(small("llama"), tmp_path / "llama"), tmp_path / "m.pte"
    result_of(
        "export",
        name,
        "--task=text-generation",
        "--context=24",
        "-o",
        program,
        "--samples",
        tmp_path / "m.samples.ptd",
    )
    (tmp_path / "net.py").write_text(
        "import torch\ndef net(): return torch.nn.Conv2d(8, 8, 3).eval(), (torch.ones(1, 8, 9, 9),)"
    )
    result_of("tune", f"{tmp_path}/net.py:net", "--write-candidates", tmp_path / "candidates")
    result_of("bundle", program, tmp_path / "candidates", "-o", tmp_path / "bundle")
    done = subprocess.run([tmp_path / "bundle/check", "--json"], capture_output=True, text=True)
    assert done.returncode == 0 and len(json.loads(done.stdout)["programs"][0]["calls"]) == 7, done.stderr
    (tmp_path / "times.json").write_text(done.stdout)
    table = result_of(
        "tune", tmp_path / "candidates", "--times", tmp_path / "times.json", "-o", tmp_path / "t.json"
    )
    assert [len(each["seconds"]) for each in table["problems"].values()] == [2]
