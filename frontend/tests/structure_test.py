"""Running a file needs no exporter, and a flag is declared once."""

import inspect
import json
from dataclasses import fields

import pytest

import ptekit
from ptekit.frontend.cli import commands
from ptekit.frontend.export.request import ExportRequest, Flag
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.processes import python

RUN_AND_LIST_MODULES = """
import json, sys, torch, ptekit
from ptekit.frontend.cli import commands

with ptekit.load(sys.argv[1]) as program:
    program(torch.tensor([[1, 2]]), torch.tensor([0]))
commands(["run", sys.argv[1], "--prompt", "w1", "--max-tokens", "1"], standalone_mode=False)
print(json.dumps([name for name in sys.modules if name.startswith("ptekit.frontend.")]))
"""


def test_loading_and_running_import_nothing_of_exporting_or_verifying(tmp_path):
    model = small("llama", num_hidden_layers=1)
    lowered = ptekit.lower(model, task="text-generation", context=8, tokenizer=tokenizer())
    result = python("-c", RUN_AND_LIST_MODULES, str(lowered.save(tmp_path / "m.pte")[0]))
    assert result.returncode == 0, result.stderr
    parts = {name.split(".")[2] for name in json.loads(result.stdout.splitlines()[-1])}
    assert {"execution", "tasks"} <= parts
    assert parts.isdisjoint({"export", "verification", "tuning", "bundling", "profiling"})


@pytest.mark.parametrize("function", [ptekit.lower, ptekit.explain])
def test_each_field_of_the_request_is_a_documented_parameter(function):
    names = [field.name for field in fields(ExportRequest)]
    assert list(inspect.signature(function).parameters) == names
    assert [name for name in names if f"    {name}: " not in function.__doc__] == []


@pytest.mark.parametrize("command", ["export", "explain", "tune"])
def test_each_flag_of_the_request_is_on_each_command_that_exports(command):
    declared = {field.metadata[Flag].name for field in fields(ExportRequest) if Flag in field.metadata}
    assert "--quantize" in declared
    assert declared <= {name for parameter in commands.commands[command].params for name in parameter.opts}
