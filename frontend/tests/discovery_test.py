"""Finding backends and plug-ins, and `ptekit new-backend`."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ptekit
from ptekit.frontend.cli import commands
from ptekit.frontend.scaffold import scaffold


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "backends").mkdir()
    (tmp_path / "backends/BUILD.bazel").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def installed_plug_ins(checkout, monkeypatch):
    """A distribution on the path, with one backend that works and two that do not."""
    scaffold("plugged", Path("backends"))
    Path("backends/plugged/backend.py").rename("plugged_backend.py")
    Path("broken_backend.py").write_text("import a_missing_driver")
    Path("plug_ins-1.0.dist-info").mkdir()
    Path("plug_ins-1.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: plug-ins\nVersion: 1.0\n"
    )
    Path("plug_ins-1.0.dist-info/entry_points.txt").write_text(
        "[ptekit.backends]\nplugged = plugged_backend:BACKEND\nbroken = broken_backend\nodd = json:loads\n"
    )
    monkeypatch.syspath_prepend(checkout)


def test_a_plug_in_works_beside_broken_ones(installed_plug_ins):
    listed = {
        entry["name"]: entry
        for entry in json.loads(CliRunner().invoke(commands, ["backends", "--json"]).stdout)
    }
    assert (listed["plugged"]["delegate_id"], listed["demo"]["delegate_id"]) == (
        "PluggedBackend",
        "BackendWithCompilerDemo",
    )
    assert (
        "broken_backend: ModuleNotFoundError: No module named 'a_missing_driver'" in listed["broken"]["error"]
    )
    assert "a Backend record named 'odd'" in listed["odd"]["error"]

    (partition,) = ptekit.lower(torch.nn.ReLU(), (torch.ones(2),), backend="plugged").report.partitions
    assert partition.backend == "plugged"
    with pytest.raises(ptekit.PtekitError, match="backend broken failed to load"):
        ptekit.lower(torch.nn.ReLU(), (torch.ones(2),), backend="broken")


@pytest.mark.parametrize(
    ("name", "message"),
    [("../up", "cannot name"), ("My-NPU", "cannot name"), ("class", "cannot name"), ("demo", "already")],
)
def test_new_backend_refuses_a_bad_name(checkout, name, message):
    result = CliRunner().invoke(commands, ["new-backend", name])
    assert result.exit_code == 2
    assert message in result.stderr
    assert [path.name for path in checkout.rglob("*")] == ["backends", "BUILD.bazel"]


def test_new_backend_needs_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "at the root of a ptekit checkout" in CliRunner().invoke(commands, ["new-backend", "npu"]).stderr
