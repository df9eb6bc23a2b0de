"""`ptekit kernels`."""

import json
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from executorch.codegen.gen import get_custom_build_selector, parse_yaml_files

import ptekit
from ptekit.frontend.cli import commands
from ptekit.tests.support.models import Function, export, randn

PORTABLE = str(files("executorch.kernels.portable") / "functions.yaml")
FLOAT_MATRICES, DOUBLE_VECTORS = "v1/6;0,1|6;0,1|6;0,1", "v1/7;0|7;0|7;0"

library = torch.library.Library("ptekit_kernels_test", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
TWICE = """
- func: ptekit_kernels_test::twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)
  kernels:
    - arg_meta: {x: [Float, [0]], out: [Float, [0]]}
      kernel_name: twice_out
"""


@pytest.fixture(scope="module")
def programs():
    atan = Function(torch.atan)
    dynamic = export(
        Function(lambda x: x.atan().view(x.shape[0], 1, 3).relu()), randn(4, 3), dynamic=[{0: 4}]
    )
    methods = {"one": export(atan, randn(2, 3)), "two": export(atan, randn(3).double())}
    return (
        ptekit.lower(methods),
        ptekit.lower(dynamic, backend="demo"),
        ptekit.lower(torch.nn.ReLU(), (randn(2),)),
    )


@pytest.fixture(autouse=True)
def folder(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lowered in zip("abc", programs, strict=True):
        lowered.save(f"{name}.pte")


def kernels(*arguments):
    return CliRunner().invoke(commands, ["kernels", *arguments], catch_exceptions=False)


def test_lists_keys_over_all_programs_and_methods():
    assert kernels("a.pte", "c.pte").stdout.splitlines() == [
        "aten::atan.out",
        f"  {FLOAT_MATRICES}  (Float[0,1] Float[0,1] Float[0,1])",
        f"  {DOUBLE_VECTORS}  (Double[0] Double[0] Double[0])",
        "delegates: VulkanBackend",
    ]


def test_names_the_kernel_that_serves_each_call():
    calls = json.loads(kernels("b.pte", "--yaml", PORTABLE, "--json").stdout)["calls"]
    assert {call["operator"]: call["built_in"] or call["kernel"] for call in calls} == {
        "aten::atan.out": "torch::executor::native::atan_out",
        "aten::relu.out": "torch::executor::native::relu_out",
        "aten::sym_size.int": True,
        "executorch_prim::et_view.default": True,
    }


def test_a_missing_kernel_is_named_and_nothing_is_written():
    Path("few.yaml").write_text(
        "- op: atan.out\n  kernels:\n"
        "  - {kernel_name: f, arg_meta: {self: [Double, [0]], out: [Double, [0]]}}"
    )
    result = kernels("a.pte", "--yaml", "few.yaml", "-o", "selected.yaml", "--cpp", "kernels.cpp")
    assert result.exit_code == 1
    assert [line.partition("-> ")[2] for line in result.stdout.splitlines()[1:3]] == [
        "MISSING",
        "at::native::f",
    ]
    assert f"aten::atan.out with the key {FLOAT_MATRICES}" in result.stderr
    assert DOUBLE_VECTORS not in result.stderr
    assert not Path("selected.yaml").exists()
    assert not Path("kernels.cpp").exists()


def test_executorchs_code_generator_accepts_the_selection():
    assert kernels("a.pte", "b.pte", "-o", "selected.yaml").exit_code == 0
    selector = get_custom_build_selector(None, "selected.yaml")
    selected = selector.et_get_selected_kernels("aten::atan.out", [DOUBLE_VECTORS, "v1/3;0", "default"])
    assert sorted(selected) == ["default", DOUBLE_VECTORS]
    aten = files("torchgen") / "packaged/ATen/native"
    parsed, _ = parse_yaml_files(
        str(aten / "tags.yaml"), str(aten / "native_functions.yaml"), PORTABLE, None, selector, False
    )
    assert sorted(map(str, parsed.kernel_index.index)) == ["atan.out", "relu.out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.pte"], "cannot read missing.pte"),
        (["empty.pte"], "not an ExecuTorch program"),
        (["short.pte"], "damaged or cut short"),
        (["a.pte", "--yaml", "missing.yaml"], "cannot read missing.yaml"),
        (["a.pte", "--yaml", "b.pte"], "b.pte:1: broken YAML"),
        (["a.pte", "--cpp", "k.cpp"], "--cpp needs --yaml"),
        (["a.pte", "-o", "a.pte"], "is an input too"),
    ],
)
def test_bad_input(arguments, message):
    Path("empty.pte").touch()
    Path("short.pte").write_bytes(Path("c.pte").read_bytes()[:200])
    result = kernels(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_export_takes_the_users_kernels_and_checks_their_keys():
    Path("mine.yaml").write_text(TWICE)
    model = Function(torch.ops.ptekit_kernels_test.twice)
    with pytest.raises(ptekit.PtekitError, match=r"ptekit_kernels_test\.twice"):
        ptekit.lower(model, (randn(3),))
    (refused,) = ptekit.lower(model, (randn(3),), kernel_yaml="mine.yaml").report.cpu_operators
    assert refused.operator == "ptekit_kernels_test.twice.default"
    with pytest.raises(ptekit.PtekitError, match=r"twice\.out with the key v1/7;0\|7;0\|7;0"):
        ptekit.lower(model, (randn(3).double(),), kernel_yaml=["mine.yaml"])
