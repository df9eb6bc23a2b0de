"""Running a file needs no exporter, and a task or a flag is declared once."""

import inspect
import json
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers

import ptekit
from ptekit.frontend import tasks
from ptekit.frontend.cli import commands
from ptekit.frontend.export.request import ExportRequest, Flag
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.decoders import saved, small, tokenizer
from ptekit.tests.support.processes import python

RUN_AND_LIST_MODULES = """
import json, sys, torch, ptekit
from ptekit.frontend.cli import commands

with ptekit.load(sys.argv[1]) as program:
    program(torch.tensor([[1, 2]]), torch.tensor([0]))
commands(["run", sys.argv[1], "--prompt", "w1", "--max-tokens", "1"], standalone_mode=False)
print(json.dumps([name for name in sys.modules if name.startswith("ptekit.frontend.")]))
"""

# The whole of a new task.
MEAN_STATE = """
from types import SimpleNamespace

import torch
import transformers

from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.prepared import PreparedTask, Reference, TaskMethod
from ptekit.frontend.tasks.base.task import Task


class MeanState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state.mean()[None]


def prepare(request):
    model = request.source.model(transformers.AutoModel)
    context = request.context_or(16, limit=None)
    module = MeanState(model).eval()
    method = TaskMethod(module, (torch.tensor([[5, 6, 7]]),), Reference(module), max_lengths={0: context})
    record = TaskRecord(request.task, context, context, model.config.vocab_size)
    return PreparedTask({"forward": method}, record)


def run(session):
    mean = float(session.call("forward", [session.vocabulary.encode(session.prompt)]))
    return SimpleNamespace(as_dict=lambda: {"mean": mean}, summary=lambda: str(mean))


TASK = Task(prepare, run)
"""


def test_loading_and_running_import_nothing_of_exporting_or_verifying(tmp_path):
    model = small("llama", num_hidden_layers=1)
    lowered = ptekit.lower(model, task="text-generation", context=8, tokenizer=tokenizer())
    result = python("-c", RUN_AND_LIST_MODULES, str(lowered.save(tmp_path / "m.pte")[0]))
    assert result.returncode == 0, result.stderr
    parts = {name.split(".")[2] for name in json.loads(result.stdout.splitlines()[-1])}
    assert {"execution", "tasks"} <= parts
    assert parts.isdisjoint({"export", "verification", "tuning", "bundling", "profiling"})


def test_one_new_file_is_a_task_for_export_verify_and_run(tmp_path, monkeypatch):
    Path(tmp_path, "mean_state.py").write_text(MEAN_STATE)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    model = small("bert", transformers.AutoModel, num_hidden_layers=1)
    name = saved(model, tmp_path / "model")
    program = tmp_path / "m.pte"
    flags = ("--task", "mean-state", "--option", "exact_gelu=true", "--verify")
    assert result_of("export", name, *flags, "-o", program)["verification"]["passed"]
    expected = model(torch.tensor([tokenizer().encode("w1 w2")])).last_hidden_state.mean().item()
    assert result_of("run", program, "--prompt", "w1 w2")["mean"] == pytest.approx(expected, abs=1e-5)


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
