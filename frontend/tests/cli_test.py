"""The commands that export and explain, their output, and their errors."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from ptekit.backends.vulkan import VulkanBackend
from ptekit.frontend.cli import commands
from ptekit.frontend.sources.models.input_specs import InputSpec
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import export, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.processes import python
from ptekit.tests.support.runners import simulate

MODELS = """
import logging, warnings
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.gelu(x).atan()

class Branchy(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def net():
    warnings.warn("noise")
    logging.warning("noise")
    return Net(), (torch.ones(2, 3),)

def chatty():
    print("hello")
    return net()

def branchy():
    return Branchy(), (torch.ones(2),)

def no_inputs():
    return Net()

def weights():
    return torch.nn.Linear(2, 2).state_dict(), (torch.ones(2),)

def training():
    return torch.nn.Sequential(torch.nn.Dropout()), (torch.ones(2),)

def linear():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), Net(), Net()), (torch.ones(2, 3),)

def no_kernel():
    return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.FractionalMaxPool2d(2, 3)), (torch.ones(1, 1, 8, 8),)

def interrupted():
    raise KeyboardInterrupt
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "empty.pt2").touch()
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pt2")
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pth")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def ptekit(*arguments):
    return CliRunner().invoke(commands, arguments, catch_exceptions=False)


def test_export_prints_a_summary_and_nothing_else(folder):
    result = python("-m", "ptekit", "export", "models.py:net", "-o", "net.pte")
    assert (result.returncode, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert lines[:3] == ["wrote net.pte", "partitions      1 (vulkan, 1 operator)", "CPU operators   1"]
    assert lines[3:5] == [
        "  1 x aten.atan.default: the Vulkan backend has no lowering for it",
        f"      at {folder.resolve()}/models.py:7: return torch.nn.functional.gelu(x).atan()",
    ]
    assert [line.split()[0] for line in lines[5:] if not line.startswith(" ")] == [
        "approximations",
        "notes",
        "needs",
        "fits",
        "size",
        "time",
    ]


def test_a_terminal_shows_progress(folder):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "ptekit", "export", "models.py:net", "-o", "net.pte"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output error"):
            while True:
                shown += os.read(screen, 4096)
        assert process.stdout.read().startswith(b"wrote net.pte")
    os.close(screen)
    assert b"importing PyTorch" in shown


def test_help_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from ptekit.frontend.cli import main; main()"
    assert "--backend" in python("-c", script, "export", "--help").stdout
    assert "verify" in python("-c", script, "--help").stdout
    assert python("-c", script, "--version").stdout.startswith("ptekit, version ")


def test_json_with_inputs_and_options(folder):
    result = ptekit(
        "export", "models.py:chatty", "-o", "a.pte", "--input", "5x7", "--option", "exact_gelu=true", "--json"
    )
    data = json.loads(result.stdout)
    assert (data["files"], data["size_bytes"], data["approximations"]) == (
        ["a.pte"],
        Path("a.pte").stat().st_size,
        [],
    )
    assert vulkan_graphs(Path("a.pte").read_bytes())[0].inputs[0].shape == (5, 7)


def test_a_range_makes_a_size_dynamic(folder):
    assert ptekit("export", "models.py:chatty", "-o", "a.pte", "--input", "2..9x7").exit_code == 0
    outputs = simulate(Path("a.pte").read_bytes(), [[randn(rows, 7)] for rows in (9, 2)])
    assert [output[0].shape for output in outputs] == [(9, 7), (2, 7)]


def test_an_exported_program_from_a_file(folder):
    model, x = seeded(nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True))), randn(4, 3)
    torch.export.save(export(model, x, dynamic=[{0: 4}]), "model.pt2")
    assert ptekit("export", "model.pt2", "-o", "a.pte").exit_code == 0
    assert_matches_eager(simulate, Path("a.pte").read_bytes(), model, [x], [x[:2]])


@pytest.mark.parametrize("model", ["torchvision:squeezenet1_1", "timm:mobilenetv3_small_050"])
def test_a_hub_model(folder, model):
    data = json.loads(ptekit("export", model, "--random-weights", "-o", "a.pte", "--json").stdout)
    assert (len(data["partitions"]), data["cpu_operators"], data["warnings"]) == (
        1,
        [],
        ["the weights are random"],
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["models.py:net", "--backend", "metal"], 2, "unknown backend 'metal'. Valid: "),
        (["models.py:net", "--option", "fast=1"], 2, "Valid: check_inputs, downcast_64_bit, exact_gelu, "),
        (["models.py:net", "--option", "exact_gelu"], 2, "write KEY=VALUE"),
        (["models.py:net", "--input", "2x-3"], 2, "cannot read the input '2x-3'"),
        (["models.py:net", "--input", "2..x3"], 2, "needs both its bounds"),
        (["models.py:net", "--input", "9..2x3"], 2, "must rise"),
        (["models.py:net", "--input", "2x3:float"], 2, "unknown dtype 'float'"),
        (["models.py:net", "-o", "missing/a.pte"], 2, "there is no directory missing"),
        (["models.py:net", "-o", "models.py"], 2, "is an input"),
        (["models.py:nett"], 2, "has no function 'nett'"),
        (["models.py:no_inputs"], 2, "must return a module and a tuple"),
        (["models.py"], 2, "give FILE.pt2, FILE.py:FUNCTION"),
        (["missing.pt2"], 2, "there is no file missing.pt2"),
        (["empty.pt2"], 2, "not an archive"),
        (["weights.pt2"], 2, "cannot load weights.pt2 as an exported program: torch.save wrote it"),
        (["weights.pth"], 2, "If it is a state dict, it holds weights and no model"),
        (["models.py:weights"], 2, "returns a state dict"),
        (["models.py:training"], 2, "Dropout 0 is in training mode"),
        (["models.py:linear", "--input", "2x5"], 2, "does not run on the inputs (float32[2, 5])"),
        (["models.py:linear", "--input", "2x3", "--input", "2x3"], 2, "takes 2 positional arguments but 3"),
        (["models.py:interrupted"], 130, "interrupted"),
        (["models.py:net", "--dump", "models.py"], 2, "cannot make the folder models.py"),
        (["torchvision:resnet19"], 2, "cannot load torchvision:resnet19"),
        (["models.py:branchy"], 1, "models.py:11: return x if x.sum() > 0 else -x"),
    ],
)
def test_bad_input_gets_one_message_and_spares_the_output(folder, arguments, status, message):
    Path("a.pte").write_text("old")
    result = ptekit("export", "-o", "a.pte", *arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert Path("a.pte").read_text() == "old"


def test_a_program_from_another_torch(folder):
    torch.export.save(export(nn.ReLU(), randn(2)), "new.pt2")
    with zipfile.ZipFile("new.pt2") as new, zipfile.ZipFile("old.pt2", "w") as old:
        for name in new.namelist():
            contents = new.read(name)
            if name.endswith("models/model.json"):
                changes = {"torch_version": "2.3.0", "schema_version": {"major": 5, "minor": 1}}
                contents = json.dumps(json.loads(contents) | changes)
            old.writestr(name, contents)
    result = ptekit("export", "old.pt2", "-o", "a.pte")
    assert result.exit_code == 2 and "torch 2.3.0 wrote it" in result.stderr


def test_a_missing_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    result = ptekit("export", "timm:resnet18", "-o", "a.pte")
    assert result.exit_code == 2 and "install ptekit with its `models` extra" in result.stderr


def test_a_full_disk_spares_the_output_and_leaves_nothing_behind(folder):
    """A limit on the size of files fails a write as a full disk does."""
    Path("ça va.pte").write_text("old")
    before, limits = set(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        result = ptekit("export", "models.py:linear", "-o", "ça va.pte")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2 and "cannot write ça va.pte: File too large" in result.stderr
    assert (
        Path("ça va.pte").read_text() == "old" and set(folder.iterdir()) - {folder / "__pycache__"} == before
    )


def test_ctrl_c_ends_an_export_without_a_traceback(folder):
    Path("slow.py").write_text(
        "import time\ndef model():\n    open('started', 'w').close()\n    time.sleep(600)"
    )
    command = [sys.executable, "-m", "ptekit", "export", "slow.py:model", "-o", "a.pte"]
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        while not Path("started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("error: interrupted\n", 130)
    assert not Path("a.pte").exists()


def test_explain_shows_partitions_boundaries_and_every_place(folder, monkeypatch):
    monkeypatch.setattr(VulkanBackend, "build", lambda *_: pytest.fail("it compiled"))
    before = set(folder.iterdir())
    result = ptekit("explain", "models.py:linear", "--option", "exact_gelu=true")
    assert result.stdout.splitlines() == [
        "partitions      2 (vulkan, 3 operators)",
        "  vulkan in forward: 2 operators, 24 bytes in, 32 bytes out",
        "      1 x aten.linear.default, 1 x aten.gelu.default",
        "  vulkan in forward: 1 operator, 32 bytes in, 32 bytes out",
        "      1 x aten.gelu.default",
        "CPU operators   2",
        "  2 x aten.atan.default: the Vulkan backend has no lowering for it",
        f"      at {folder.resolve()}/models.py:7: return torch.nn.functional.gelu(x).atan()",
        "        in 1, 2",
        "approximations  none",
    ]
    assert set(folder.iterdir()) - {folder / "__pycache__"} == before


def test_explain_for_cuda_needs_no_compiler(folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    data = json.loads(ptekit("explain", "models.py:linear", "--backend", "cuda", "--json").stdout)
    assert (len(data["partitions"]), data["cpu_operators"], len(data["transfers"])) == (1, [], 2)


def test_explain_says_why_an_export_would_fail(folder):
    result = ptekit("explain", "models.py:no_kernel")
    assert result.exit_code == 1 and "fractional_max_pool2d" in result.stdout
    assert "the export would fail" in result.stderr and "no CPU kernel" in result.stderr


@pytest.mark.parametrize("command", [["explain"], ["export", "-o", "a.pte"]])
def test_require_full(folder, command):
    result = ptekit(*command, "models.py:net", "--require-full")
    assert result.exit_code == 1 and "1 operator would stay on the CPU, first aten.atan" in result.stderr
    assert not Path("a.pte").exists()
    assert ptekit(*command, "torchvision:squeezenet1_1", "--random-weights", "--require-full").exit_code == 0


def test_dump_writes_each_stage(folder):
    assert ptekit("export", "models.py:net", "-o", "a.pte", "--dump", "new/stages").exit_code == 0
    texts = {path.stem[4:]: path.read_text() for path in sorted(Path("new/stages").iterdir())}
    assert next(iter(texts)) == "forward-exported" and list(texts)[-1] == "forward-emitted"
    assert "gelu: float32[2, 3] = aten.gelu.default(x)  # models.py:7" in texts["forward-exported"]
    assert "width-packed texture in allocation" in texts["vulkan-layouts-and-memory"]


def test_backends_lists_options():
    assert "exact_gelu" in ptekit("backends").stdout
    vulkan = {backend["name"]: backend for backend in json.loads(ptekit("backends", "--json").stdout)}[
        "vulkan"
    ]
    assert vulkan["delegate_id"] == "VulkanBackend"
    assert {option["name"]: option["default"] for option in vulkan["options"]}["exact_gelu"] is False


@pytest.mark.parametrize(
    "text", ["1x3x8", "1,3,8", "[1, 3, 8]", "(1, 3, 8):torch.float32", " 1 X 3 X 8 : Float32"]
)
def test_shapes_as_people_type_them(text):
    assert InputSpec.parse(text) == InputSpec((1, 3, 8), torch.float32)
