"""Finding backends and plug-ins."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ptekit
from ptekit.frontend.cli import commands
from ptekit.frontend.scaffold import scaffold_plugin


@pytest.fixture
def installed_plug_ins(tmp_path, monkeypatch):
    """A distribution on the path, with one backend that works and two that do not."""
    monkeypatch.chdir(tmp_path)
    scaffold_plugin("plugged", Path())
    Path("plugged/src/plugged_backend").rename("plugged_backend")
    Path("broken_backend.py").write_text("import a_missing_driver")
    Path("plug_ins-1.0.dist-info").mkdir()
    Path("plug_ins-1.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: plug-ins\nVersion: 1.0\n"
    )
    Path("plug_ins-1.0.dist-info/entry_points.txt").write_text(
        "[ptekit.backends]\nplugged = plugged_backend:BACKEND\nbroken = broken_backend\nodd = json:loads\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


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
