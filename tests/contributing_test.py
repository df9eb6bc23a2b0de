"""The operator, the rewrite and the task in CONTRIBUTING.md work as they are written."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from ptekit.frontend import tasks
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.decoders import saved, small, tokenizer
from ptekit.tests.support.processes import python

GUIDE = Path("CONTRIBUTING.md").read_text()
EXAMPLES = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL))

# Rules register themselves for good, so they are tried in another process.
LOWER_AND_LIST_CALLS = """
import tempfile, torch, ptekit
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs

model = Function(lambda m, x: (-m.layer(x)).deg2rad(), layer=torch.nn.Linear(64, 64, bias=False))
lowered = ptekit.lower(model, (randn(8, 64),), require_full=True)
with tempfile.TemporaryDirectory() as folder:
    assert ptekit.verify(lowered.save(f"{folder}/m.pte")[0], model, (randn(8, 64),)).passed
print(*lowered.report.partitions[0].operators)
print(gpu_calls(vulkan_graphs(lowered.buffer)[0]))
"""


def test_the_operator_and_the_rewrite_take_effect():
    rules = [source for path, source in EXAMPLES.items() if path.startswith("backends/vulkan/")]
    result = python("-c", "\n".join([*rules, LOWER_AND_LIST_CALLS]))
    assert result.returncode == 0, result.stderr
    operators, calls = result.stdout.splitlines()
    assert {"aten.deg2rad.default", "aten.neg.default"} <= set(operators.split())
    assert "aten.linear" in calls
    assert "aten.neg" not in calls


def test_one_new_file_is_a_task_for_export_verify_and_run(tmp_path, monkeypatch):
    Path(tmp_path, "mean_state.py").write_text(EXAMPLES["frontend/tasks/mean_state.py"])
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    model = small("bert", transformers.AutoModel, num_hidden_layers=1)
    program = tmp_path / "m.pte"
    flags = ("--task", "mean-state", "--option", "exact_gelu=true", "--verify")
    exported = result_of("export", saved(model, tmp_path / "model"), *flags, "-o", program)
    assert exported["verification"]["passed"]
    expected = model(torch.tensor([tokenizer().encode("w1 w2")])).last_hidden_state.mean().item()
    assert result_of("run", program, "--prompt", "w1 w2")["mean"] == pytest.approx(expected, abs=1e-5)
