"""Tuning in the simulator, with times that the tests make up."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.cuda.compiling import device_code
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.tests.programs import check, libraries, lower
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.exir_ext.decoder_operators import attend
from ptekit.exir_ext.tuning import Table
from ptekit.frontend.records.candidates import read_manifest
from ptekit.frontend.tuning.candidates import find_problems
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import cuda_simulator, simulated_check
from ptekit.tests.support.models import Function, randn, seeded

MODEL = """
import torch

def net():
    torch.manual_seed(0)
    return torch.nn.Linear(16, 64).eval().bfloat16(), (torch.randn(8, 16).bfloat16(),)
"""
KEY = "product bfloat16 left=8,16 left_strides=16,1 right=16,64 right_strides=1,16 bias=1"


def tiles(program):
    return {
        each.problem.key: each.tile
        for library in libraries(program)
        for each in Manifest.of(library).problems
    }


@pytest.mark.extended
def test_candidates_go_through_a_bundle_and_their_times_steer_an_export(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    model, folder, times = f"{tmp_path}/model.py:net", tmp_path / "candidates", tmp_path / "times.json"
    assert_refused("a simulator's times mean nothing", "tune", model, "--backend=cuda", "-o", times)
    assert not result_of("tune", model, "--backend=cuda", "--write-candidates", folder)["warnings"]
    (entry,) = read_manifest(folder)[1]
    assert (
        entry.key == KEY
        and len(entry.programs) == 4
        and [each.name for each in folder.glob("*.pte")] == ["000.pte"]
    )

    result_of("bundle", folder, "-o", tmp_path / "bundle")
    done = simulated_check(tmp_path / "bundle", "--json")
    assert (
        done.returncode == 0 and "4 of 4 passed in the simulator" in done.stderr and " ms" not in done.stderr
    )
    times.write_text(done.stdout)
    reading = ("tune", folder, "--times", times, "-o", tmp_path / "table.json")
    assert_refused("the simulator, which has no times", *reading)

    results = json.loads(done.stdout) | {"simulated": False, "device": "a made-up GPU"}
    for program, seconds in zip(results["programs"], (3, 2, 1, 4), strict=True):
        program["calls"][0]["seconds"], program["passed"] = [seconds] * 5, seconds != 1
    times.write_text(json.dumps(results))
    table, chosen = result_of(*reading), list(entry.programs)[1]
    assert (table["measured_on"], table["problems"][KEY]["form"]) == ("a made-up GPU", chosen)

    layer, x = seeded(nn.Linear(16, 64)).bfloat16(), randn(8, 16).bfloat16()
    tuned = check(layer, (x,), tuning=tmp_path / "table.json", tolerance=1e-2)
    assert tiles(tuned) == {KEY: chosen} != tiles(lower(layer, x)) and not tuned.report.warnings


def every_kind():
    def calls(m, image, x, query, cached, position):
        heads = x.view(1, 20, 2, 9).transpose(1, 2)
        return (
            m.convolution(image),
            x[:, :12] @ x[:, 6:].T,
            m.layer(x[:1]),
            F.scaled_dot_product_attention(
                heads, heads[:, :1], heads[:, 1:], x[:, :1].T > 0, enable_gqa=True
            ),
            attend(query, cached, cached, position, 1, True, 0.5, 0, 0.0, None),
        )

    model = Function(
        calls, convolution=seeded(nn.Conv2d(4, 6, 3, 2, 1, groups=2)), layer=seeded(nn.Linear(18, 5))
    )
    return model, (
        randn(1, 4, 7, 7),
        randn(20, 18),
        randn(1, 1, 4, 8),
        randn(1, 40, 2, 8),
        torch.tensor([33]),
    )


def test_each_kind_of_problem_has_a_model_that_poses_just_that_problem():
    model, inputs = every_kind()
    found = find_problems("cuda", lambda table: ptekit.lower(model, inputs, "cuda", table | {"tf32": True}))
    problems = [problem for problem, _ in found]
    signatures = [Signature.parse(problem.key) for problem in problems]
    assert sorted((each.kind, each.tf32) for each in signatures) == [
        (kind, kind is not ProblemKind.GEMV) for kind in sorted(ProblemKind)
    ]
    # They go into one program, since each program takes seconds to compile.
    examples = [problem.example() for problem in problems]
    together = Function(
        lambda m, *given: [module(*own) for module, own in zip(m.all, given, strict=True)],
        all=nn.ModuleList(module for module, _ in examples),
    )
    given, choices = tuple(own for _, own in examples), {each.key: each.variants[-1] for each in problems}
    lowered = ptekit.lower(
        together, given, "cuda", {"tf32": True, "tuning": Table("cuda", tuple(choices.items()))}
    )
    assert tiles(lowered) == choices
    assert_close(cuda_simulator(lowered, [[x for own in given for x in own]])[0], together(*given))


def test_a_table_is_part_of_the_cache_key_and_one_for_other_shapes_is_warned_of(monkeypatch):
    layer, x = seeded(nn.Linear(16, 64)).bfloat16(), randn(8, 16).bfloat16()
    unfit = Table("cuda", ((KEY, "512x512x512w4s3"),))
    by_rule, lowered = lower(layer, x), lower(layer, x, tuning=unfit)
    assert tiles(lowered) == tiles(by_rule) and "512x512x512w4s3 does not suit" in lowered.report.warnings[0]
    monkeypatch.setattr(device_code, "generate", lambda *_: pytest.fail("it was compiled"))
    assert lower(layer, x, tuning=str(unfit)).buffer == lowered.buffer
    assert "lacks 1 of 1 problems" in lower(layer, x, tuning=Table("cuda", ())).report.warnings[0]
    with pytest.raises(pytest.fail.Exception):
        lower(layer, x, tuning=Table("cuda", ((KEY, "256x512x512w4s3"),)))
    with pytest.raises(ptekit.PtekitError, match="damaged: 'im2col' is not a variant"):
        lower(layer, x, tuning=Table("cuda", ((KEY, "im2col"),)))
