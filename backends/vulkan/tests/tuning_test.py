"""Every variant gives eager's answers, and an export follows its table."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.options import VARIANT_NAMES
from ptekit.backends.vulkan.rewrites.tuning.variants import VARIANTS
from ptekit.exir_ext.tuning import Table
from ptekit.frontend.tuning.candidates import find_problems
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

IMAGE, HEADS = randn(1, 6, 9, 7), [randn(2, 3, 5, 8, seed=seed) for seed in range(3)]
BOTH = ["products", "products on buffers"]
CASES = {
    "a window": (nn.Sequential(nn.Conv2d(6, 5, (3, 2), 2, 1), nn.ReLU6()), [IMAGE], ["im2col"]),
    "many outputs": (nn.Conv2d(6, 130, 3, bias=False), [IMAGE], ["direct"]),
    "pointwise": (nn.Sequential(nn.Conv2d(6, 5, 1), nn.ReLU()), [IMAGE], ["im2col", "product"]),
    "pointwise, strided and padded": (nn.Conv2d(6, 5, 1, 2, 1, bias=False), [IMAGE], ["im2col"]),
    "linear": (nn.Linear(7, 5), [IMAGE], ["convolution", "buffers"]),
    "linear on a matrix": (nn.Linear(7, 5, bias=False), [IMAGE[0, 0]], ["convolution", "buffers"]),
    "a matmul": (Function(torch.bmm), [IMAGE[0], randn(6, 7, 3)], ["buffers"]),
    "attention": (Function(F.scaled_dot_product_attention), HEADS, BOTH),
    "masked attention": (Function(F.scaled_dot_product_attention), [*HEADS, randn(5, 5) > 0.5], BOTH),
}
ANY_SIZE = {"keep_small_partitions": True}
IM2COL = "et_vk.conv2d_gemm.default"


def problems_of(program, **options):
    return find_problems("vulkan", lambda added: ptekit.lower(program, options=ANY_SIZE | options | added))


def test_the_names_are_those_of_the_variants():
    assert set(VARIANT_NAMES) == {variant.name for variant in VARIANTS}


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_each_variant(name, run):
    model, inputs, variants = CASES[name]
    program = export(seeded(model), *inputs)
    ((problem, count),) = problems_of(program)
    assert (problem.variants, count) == (["rule", *variants], 1)
    payloads = set()
    for variant in problem.variants:
        lowered = ptekit.lower(
            program, options=ANY_SIZE | {"tuning": Table("vulkan", ((problem.key, variant),))}
        )
        payloads.add(tuple(gpu_calls(vulkan_graphs(lowered.buffer)[0])))
        assert_matches_eager(run, lowered.buffer, model, inputs)
    assert len(payloads) == len(problem.variants)
    own, own_inputs = problem.example()
    assert [each.key for each, _ in problems_of(export(own, *own_inputs))] == [problem.key]


@on_each_runner
@pytest.mark.parametrize(
    "settings", [{"options": {"force_fp16": True}}, {"quantize": "fp16"}], ids=["sums", "weights"]
)
def test_im2col_in_float16(settings, run):
    model = seeded(nn.Conv2d(6, 64, 3))

    def lower(added):
        return ptekit.lower(model, (IMAGE,), **settings | {"options": settings.get("options", {}) | added})

    ((problem, _),) = find_problems("vulkan", lower)
    buffer = lower({"tuning": Table("vulkan", ((problem.key, "im2col"),))}).buffer
    assert "16" in problem.key.replace("[1,6,9,7]", "")
    assert IM2COL in gpu_calls(vulkan_graphs(buffer)[0])
    assert_matches_eager(run, buffer, model, [IMAGE], tolerance=5e-3)


FEATURES = randn(1, 32, 20, 24)


def calls_for(model, x=FEATURES, **options):
    return gpu_calls(vulkan_graphs(ptekit.lower(seeded(model), (x,), options=ANY_SIZE | options).buffer)[0])


@on_each_runner
@pytest.mark.parametrize(("force_fp16", "tolerance"), [(False, 1e-4), (True, 5e-3)])
def test_an_adreno_gets_im2col_by_default(force_fp16, tolerance, run):
    model = seeded(nn.Sequential(nn.Conv2d(32, 42, 3, padding=1), nn.ReLU6(), nn.Conv2d(42, 64, 3)))
    options = {"targets": "adreno6,adreno7", "force_fp16": force_fp16}
    buffer = ptekit.lower(model, (FEATURES,), options=options).buffer
    assert gpu_calls(vulkan_graphs(buffer)[0]).count(IM2COL) == 2
    assert_matches_eager(run, buffer, model, [FEATURES], tolerance=tolerance)


@pytest.mark.parametrize(
    ("targets", "uses_im2col"),
    [
        ("Adreno TM 750@2048/16384/134217728/65535", True),
        ("Adreno TM 840@2048/16384/134217728/65535", False),
        ("adreno7,adreno8", False),
        ("adreno7,desktop", False),
        ("mali", False),
        (None, False),
    ],
)
def test_im2col_is_the_default_only_where_every_target_gains(targets, uses_im2col):
    assert (IM2COL in calls_for(nn.Conv2d(32, 32, 3), targets=targets)) == uses_im2col


@pytest.mark.parametrize(
    "model",
    [
        nn.Conv2d(32, 32, 3, stride=2),
        nn.Conv2d(32, 32, 3, dilation=2),
        nn.Conv2d(32, 32, 1),
        nn.Conv2d(32, 8, 3),
        nn.ConvTranspose2d(32, 32, 3),
    ],
    ids=repr,
)
def test_an_adreno_keeps_the_convolutions_that_were_not_timed(model):
    assert IM2COL not in calls_for(model, targets="adreno7")


def test_an_adreno_keeps_a_convolution_too_small_to_repay_a_dispatch():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU())
    assert IM2COL not in calls_for(model, randn(1, 32, 4, 4), targets="adreno7")


def test_a_table_overrules_the_default_of_a_target():
    model = nn.Conv2d(32, 32, 3)
    ((problem, _),) = problems_of(export(model, FEATURES), targets="adreno7")
    assert IM2COL not in calls_for(model, targets="adreno7", tuning=Table("vulkan", ((problem.key, "rule"),)))


@through_each_flow
def test_a_table_gives_the_same_bytes_from_any_file(flow, tmp_path):
    program = export(seeded(nn.Conv2d(6, 5, 3)), IMAGE)
    ((problem, _),) = problems_of(program)
    table, buffers = json.loads(str(Table("vulkan", ((problem.key, "im2col"),)))), set()
    for name, encoding in (("a.json", "utf-8"), ("from Windows.json", "utf-16"), ("bom.json", "utf-8-sig")):
        (tmp_path / name).write_text(
            json.dumps(table | {"measured_on": name}, indent=2), encoding=encoding, newline="\r\n"
        )
        buffers.add(flow(program, tuning=str(tmp_path / name), **ANY_SIZE)[0])
    (buffer,) = buffers
    assert gpu_calls(vulkan_graphs(buffer)[0]) == [IM2COL]


def test_other_shapes_fall_back_with_a_note():
    table = Table("vulkan", (("convolution of other shapes", "im2col"),))
    lowered = ptekit.lower(nn.Conv2d(6, 5, 3).eval(), (IMAGE,), options={"tuning": table})
    assert gpu_calls(vulkan_graphs(lowered.buffer)[0]) == ["aten.convolution.default"]
    assert "the tuning table lacks its shapes" in str(lowered.report)


GOOD = str(Table("vulkan", (("key", "im2col"),)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GOOD[:-9], "damaged"),
        ("", "damaged"),
        ("[]", "no table"),
        (GOOD.replace("im2col", "magic"), "'magic' is not a variant"),
        (GOOD.replace("im2col", "by method"), "'by method' is not a variant"),
        (GOOD.replace("vulkan", "cuda"), "for the backend 'cuda'"),
        (None, "no such file"),
    ],
)
def test_a_damaged_table_is_an_error(text, cause, tmp_path):
    if text is not None:
        (tmp_path / "t.json").write_text(text)
    with pytest.raises(ptekit.PtekitError, match=cause):
        ptekit.lower(nn.ReLU(), (IMAGE,), options={"tuning": tmp_path / "t.json"})
