"""A bundle checks and times a decoder with its calls captured and replayed, and without."""

import json
import shutil
import subprocess

import pytest
import torch

import ptekit
from ptekit.frontend.bundling.replays import NO_REPLAY, ReplayPlan, plan_replay
from ptekit.frontend.bundling.trials import trials_of
from ptekit.frontend.bundling.writing import write_bundle
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.cuda_simulator import simulated_check
from ptekit.tests.support.decoders import RECURRENT, saved, small
from ptekit.tests.support.models import Function, export, randn

# Each of these tests compiles for CUDA or builds a runner.
pytestmark = pytest.mark.extended

ROWS = (3, 1, 1, 1, 1, 1)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Returns a file with a decoder's three methods, which share a running sum."""
    model = Function(lambda m, x: m.total.add_(x.sum(0)).sin(), total=torch.zeros(16))
    any_rows = [{0: 8}]
    methods = {
        "forward": export(model, randn(3, 16), dynamic=any_rows),
        "prefill": export(model, randn(3, 16), dynamic=any_rows),
        "decode": export(model, randn(1, 16)),
    }
    path = tmp_path_factory.mktemp("replay") / "sum.pte"
    ptekit.lower(methods, backend="cuda").save(path)
    inputs = [randn(rows, 16, seed=seed) for seed, rows in enumerate(ROWS)]
    ptekit.save_samples(path.with_suffix(".samples.ptd"), {"forward": [((x,), model(x)) for x in inputs]})
    return path


@pytest.fixture(scope="module")
def bundle(program):
    write_bundle(trials_of(program, None), program.with_name("bundle"))
    return program.with_name("bundle")


def edited(bundle, folder, file, old, new):
    copy = shutil.copytree(bundle, folder / "copy")
    contents = (copy / file).read_bytes()
    assert old in contents
    (copy / file).write_bytes(contents.replace(old, new))
    return copy


def test_only_a_method_of_fixed_shape_is_replayed_and_only_with_enough_calls(program):
    forward, decode = trials_of(program, None)
    assert (forward.replay, decode.replay) == (NO_REPLAY, ReplayPlan("decode", warm_up_calls=3, passes=1))
    assert decode.call_methods == ["prefill", *["decode"] * 5]
    method = ptekit.inspect(program).method("decode")
    assert plan_replay(method, 4, can_repeat=False) == NO_REPLAY
    assert [plan_replay(method, count, can_repeat=True).passes for count in (1, 3, 4)] == [5, 3, 2]


def test_replayed_calls_are_checked_and_timed(bundle, tmp_path):
    # A runner that cannot tell that the driver is simulated takes times too.
    copy = edited(bundle, tmp_path, "lib/libcheck.so", b"ptekit_configure", b"no_such_function")
    done = simulated_check(copy, "--json", "--runs", "2")
    assert done.returncode == 0, done.stderr
    forward, decode = json.loads(done.stdout)["programs"]
    assert decode["name"] == "sum.pte#decode" and not any("replayed" in call for call in forward["calls"])
    assert ["replayed" in call for call in decode["calls"]] == [False] * 4 + [True] * 2
    for call in decode["calls"][4:]:
        assert call["replayed"]["error"] < 1e-5
        assert len(call["replayed"]["seconds"]) == len(call["seconds"]) == 2
    assert done.stderr.count(" ms, when captured and replayed\n") == 2


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        (b'"another name" 3 1\n', "the runtime could not capture it"),
        # A running sum gives other outputs on a second pass, when every call of `decode` is a replay.
        (b'"decode" 3 2\n', "call 0 differs from its sample"),
    ],
)
def test_a_fault_with_capture_on_fails_the_program(bundle, tmp_path, plan, fault):
    done = simulated_check(edited(bundle, tmp_path, "plan.txt", b'"decode" 3 1\n', plan))
    assert done.returncode == 1 and f"FAILED  sum.pte#decode: with capture on, {fault}" in done.stdout


def test_a_language_models_decode_is_replayed_on_all_its_samples(tmp_path):
    path = tmp_path / "m.pte"
    task = ("--task=text-generation", "--context=12", "--backend=cuda")
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = saved(small("llama", **sizes), tmp_path / "model")
    result_of("export", model, *task, "-o", path, "--samples", tmp_path / "m.samples.ptd")
    (trial,) = (trial for trial in trials_of(path, None) if trial.method == "decode")
    write_bundle([trial], tmp_path / "bundle")
    done = simulated_check(tmp_path / "bundle", "--json")
    assert done.returncode == 0, done.stderr
    calls = json.loads(done.stdout)["programs"][0]["calls"]
    is_one_token = [call["inputs"].startswith("1x1:") for call in calls]
    assert any(is_one_token) and ["replayed" in call for call in calls] == is_one_token


def test_a_decoder_that_cannot_rewind_is_timed_from_its_start(tmp_path):
    path = tmp_path / "m.pte"
    task = ("--task=text-generation", "--context=24", "--backend=xnnpack")
    model = saved(small("lfm2", **RECURRENT["lfm2"]), tmp_path / "model")
    result_of("export", model, *task, "-o", path, "--samples", tmp_path / "m.samples.ptd")
    (trial,) = trials_of(path, None)
    assert not trial.can_rewind
    write_bundle([trial], tmp_path / "bundle")
    done = subprocess.run(
        [tmp_path / "bundle/check", "--json", "--runs", "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {len(call["seconds"]) for call in json.loads(done.stdout)["programs"][0]["calls"]} == {2}
