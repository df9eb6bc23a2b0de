import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from ptekit.frontend.cli import commands
from ptekit.frontend.input_specs import InputSpec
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
        return torch.nn.functional.gelu(x).cumsum(0)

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
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "empty.pt2").touch()
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pt2")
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
        "  1 x aten.cumsum.default: only running sums of whole numbers are lowered",
        f"      at {folder.resolve()}/models.py:7: return torch.nn.functional.gelu(x).cumsum(0)",
    ]
    assert [line.split()[0] for line in lines[5:] if not line.startswith(" ")] == [
        "approximations",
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
        (["models.py:net", "--option", "fast=1"], 2, "Valid: downcast_64_bit, exact_gelu, "),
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
        (["weights.pt2"], 2, "cannot load weights.pt2 as an exported program"),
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
