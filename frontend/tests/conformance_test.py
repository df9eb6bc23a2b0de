"""`ptekit conformance` catches faults that are seeded in the demo backend, and reports them."""

import json
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import ptekit
import ptekit.backends
from ptekit.backends import micronpu
from ptekit.exir_ext.graph import aten_op
from ptekit.exir_ext.transforms import Transform
from ptekit.frontend.conformance.catalog import Selection
from ptekit.frontend.conformance.known_failures import KnownFailures
from ptekit.frontend.conformance.outcomes import Fault
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.conformance.suites import operators
from ptekit.frontend.conformance.workers import Workers
from ptekit.frontend.tests import faulty_demo
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.models import Function, randn

RNN = "models/streaming_rnn"
ADD = "operators/add_f32_bcast_first"
SHORT_ADD = "operators/add_dtype"
# These add to a buffer in place, and multiply matrices of dynamic sizes.
WITH_STATE = "models/linear_attention"
WITH_SIZES = "random-methods/7"


@pytest.fixture(autouse=True)
def faulty(tmp_path, monkeypatch):
    """Makes `faulty` a backend, and returns its module."""
    folder = tmp_path / "backends/faulty"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(f"from {faulty_demo.__name__} import BACKEND")
    monkeypatch.setattr(ptekit.backends, "__path__", [*ptekit.backends.__path__, str(folder.parent)])
    module = import_module("ptekit.backends.faulty")

    yield module
    del sys.modules[module.__name__]


def arguments(fault, *cases):
    return ["conformance", "faulty", f"--option=fault={fault}", *(f"--case={case}" for case in cases)]


def wrong_cases(fault, *cases, flags=("--shrink=0",)):
    """Returns each case's result by name, from a run that must fail."""
    result = invoke(*arguments(fault, *cases), *flags, "--json")
    assert result.exit_code == 1, result.output
    return {case["name"]: case for case in json.loads(result.stdout)["cases"]}


def calls_in(script):
    return [line.split(" = ")[1].partition("(")[0] for line in script.splitlines() if " = aten." in line]


def assert_reproduces(script, fault, message):
    """Asserts that a script fails with the fault, and that it is the fault which makes it fail."""
    with pytest.raises(AssertionError, match=message):
        exec(script, {"__name__": "script"})
    try:
        exec(script.replace(fault, "none"), {"__name__": "script"})
    except AssertionError as error:
        assert str(error).startswith("refused")


def test_with_no_fault_cases_are_right_or_refused():
    result = result_of(*arguments("none", RNN, WITH_STATE, SHORT_ADD, ADD))
    assert [case["status"] for case in result["cases"]] == ["right"] * 3 + ["refused"]
    assert "cannot broadcast" in result["cases"][-1]["detail"]
    assert "run_payload" in result["runs_on"]


def test_wrong_arithmetic_for_some_shapes_is_shrunk_and_reported(tmp_path):
    flags = (f"--junit={tmp_path}/out.xml", f"--reproducers={tmp_path}/scripts")
    result = invoke(*arguments("drops-long-rows", SHORT_ADD, RNN, ADD), *flags)
    assert result.exit_code == 1 and "wrong on 1 case" in result.stderr
    assert f"right    {SHORT_ADD}" in result.stdout and f"WRONG    {RNN}  mismatch" in result.stdout

    script = (tmp_path / "scripts/models-streaming_rnn.py").read_text()
    assert len(calls_in(script)) == 1 and len(script) < 600
    assert_reproduces(script, "drops-long-rows", "mismatch")

    xml = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [xml.get(total) for total in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert script in xml.find(f".//testcase[@name='{RNN}']/failure").text


def test_a_verdict_that_accepts_what_build_cannot_compile():
    case = wrong_cases("overpromises", RNN, flags=())[RNN]
    assert case["fault"] == "export error" and "build fails on what the verdict accepted" in case["detail"]
    assert calls_in(case["reproducer"]) == ["aten.tanh"]


def test_an_internal_error_is_no_refusal():
    case = wrong_cases("verdict-raises", RNN)[RNN]
    assert case["status"] == "wrong" and "KeyError" in case["detail"] and "faulty_demo.py" in case["detail"]


def test_forgotten_state_shrinks_to_two_calls():
    case = wrong_cases("forgets-state", WITH_STATE, flags=())[WITH_STATE]
    assert "in call 2" in case["detail"]
    assert calls_in(case["reproducer"]) == ["aten.add.Tensor"] and ".copy_(" in case["reproducer"]
    assert_reproduces(case["reproducer"], "forgets-state", "in call 2")


def test_sizes_that_do_not_follow_the_call():
    case = wrong_cases("keeps-first-sizes", WITH_SIZES)[WITH_SIZES]
    assert case["fault"] == "mismatch" and "in call 2" in case["detail"]


@pytest.mark.parametrize(
    ("fault", "name", "detail"),
    [
        ("hash-order", "contract/same-bytes", "other bytes"),
        ("foreign-handles", "contract/debug-handles", "(-1,)"),
    ],
)
def test_a_broken_contract(fault, name, detail):
    case = wrong_cases(fault, name)[name]
    assert case["fault"] == "broken contract" and detail in case["detail"]


def test_a_crash_ends_only_its_case():
    cases = wrong_cases("crashes", RNN, SHORT_ADD, ADD, flags=("--shrink=0", "--jobs=2", "--timeout=60"))
    assert [case["status"] for case in cases.values()] == ["wrong", "right", "refused"]
    assert cases[RNN]["fault"] == "crash", cases[RNN]["detail"]
    assert all(text in cases[RNN]["detail"] for text in ("signal 11", "faulty_demo.py", "on fire"))


def sleep(checker):
    time.sleep(1000)


def backend_name(checker):
    return checker.backend.name


def test_a_hang_ends_only_its_case():
    assert wrong_cases("hangs", SHORT_ADD, flags=("--shrink=0", "--timeout=1"))[SHORT_ADD]["fault"] == "hang"
    with Workers(Settings("faulty"), count=1, timeout=1) as workers:
        (hung, _), (next_result, _) = workers.map([sleep, backend_name])
    assert hung.fault is Fault.HANG and "in sleep" in hung.detail
    assert next_result == "faulty"


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_wrong_transform_is_caught_though_a_quantized_reference_shares_it(quantize, faulty, monkeypatch):
    @Transform
    def tanh_to_sin(editor):
        for node in editor.graph.nodes:
            if aten_op(node) is torch.ops.aten.tanh.default:
                node.target = torch.ops.aten.sin.default

    model = torch.nn.Sequential(torch.nn.Linear(32, 4), Function(lambda x: x.tanh().sin())).eval()
    calls = [(randn(2, 32),)]
    ptekit.assert_conforms(model, calls, backend="faulty", quantize=quantize)
    monkeypatch.setattr(faulty, "BACKEND", replace(faulty.BACKEND, transforms=[tanh_to_sin]))
    with pytest.raises(AssertionError, match="mismatch"):
        ptekit.assert_conforms(model, calls, backend="faulty", quantize=quantize)


def test_an_integer_only_backend_is_held_to_its_quantized_program(monkeypatch):
    command = ["conformance", "micronpu", "--quantize=int8", "--option=activations=int8", "--runner=payload"]
    command += ["--case=models/lenet", "--shrink=0"]
    assert result_of(*command)["counts"]["right"] == 1

    def too_large(*arguments, run=micronpu.BACKEND.run_payload):
        return [1.1 * result for result in run(*arguments)]

    monkeypatch.setattr(micronpu, "BACKEND", replace(micronpu.BACKEND, run_payload=too_large))
    assert "WRONG    models/lenet  mismatch" in invoke(*command).stdout


def test_an_empty_tensor_on_the_cpu_is_no_fault():
    (case,) = result_of(*arguments("none", "operators/conv1d_padding_modes.4"))["cases"]
    assert case["status"] == "refused" and "aten.empty" in case["detail"]


def test_with_nothing_to_run_on_no_case_is_right(faulty, monkeypatch):
    monkeypatch.setattr(faulty, "BACKEND", replace(faulty.BACKEND, run_payload=None))
    result = result_of(*arguments("none", SHORT_ADD))
    assert result["runs_on"].startswith("nothing") and result["cases"][0]["status"] == "skipped"


def test_known_failures_ratchet(tmp_path):
    path = tmp_path / "known.txt"
    path.write_text("# Ours.\nmodels/lenet  # not chosen here\noperators/add_dtypes\n")

    def run(fault, *flags):
        return invoke(*arguments(fault, RNN), "--shrink=0", f"--known-failures={path}", *flags)

    result = run("drops-long-rows")
    assert result.exit_code == 1 and f"no such case. Did you mean {SHORT_ADD}?" in result.stdout
    assert run("drops-long-rows", "--update-known-failures").exit_code == 0
    assert KnownFailures.read(path).names == ["models/lenet", RNN]
    result = run("drops-long-rows")
    assert result.exit_code == 0 and f"{RNN} (known)" in result.stdout
    result = run("none")
    assert result.exit_code == 1 and f"{RNN} is a known failure, and is now right" in result.stdout
    assert run("none", "--update-known-failures").exit_code == 0
    assert path.read_text() == "# Ours.\nmodels/lenet  # not chosen here\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_known_failures_as_editors_save_them(encoding, tmp_path):
    path = tmp_path / "known.txt"
    path.write_bytes(f"{RNN}\t# René's\r\n\r\n  {ADD} \r\n{RNN}".encode(encoding))
    assert KnownFailures.read(path).names == [RNN, ADD]


def test_choosing_cases():
    assert Selection(["random-layers"], count=2, seed=7).names() == ["random-layers/7", "random-layers/8"]
    assert Selection(patterns=["random-methods/123456"], count=1).names() == ["random-methods/123456"]
    assert Selection(patterns=["*/add_f32_bcast_*"]).names()[0] == ADD
    spread = Selection(["operators"], count=20).names()
    assert len({name.split("_")[0] for name in spread}) > 15
    assert len(Selection(["contract"], count=1).names()) > 10


def test_the_operator_suite_loads_without_pytest_or_executorchs_backends(monkeypatch):
    for name in ("pytest", "executorch.backends.test", "executorch.backends.test.suite.flow"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(operators.cases.__wrapped__()) > 900


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--suite=operator"], "Did you mean 'operators'?"),
        (["--case=models/lenett"], "Did you mean models/lenet?"),
        (["--suite=models", f"--case={ADD}"], "no case of models matches"),
        (["--option=faults=x"], "unknown option 'faults'"),
        (["--quantize=int3"], "unknown quantization scheme"),
        (["--runner=runtime"], "there is no runtime for the faulty backend"),
        (["--rtol=-1"], "a tolerance must be"),
        (["--known-failures=absent.txt"], "there is no such file"),
        (["--known-failures=two.txt"], "two.txt:2: cannot read 'a b'"),
        (["--known-failures=two.txt", "--junit=two.txt"], "is an input too"),
        (["--update-known-failures"], "name it with --known-failures"),
        (["--junit=absent/out.xml"], "there is no directory"),
        (["--reproducers=two.txt"], "not a directory"),
    ],
)
def test_bad_flags_are_refused_before_any_case(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two.txt").write_text("# Comment\na b\n")
    assert_refused(cause, "conformance", "faulty", *flags)
