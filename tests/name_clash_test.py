"""With ExecuTorch's VulkanBackend imported before or after ptekit's, each partitioner gets its own."""

import json

import pytest

from ptekit.tests.support.processes import python

SCRIPT = """
import importlib, json, sys
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
import ptekit

modules = {
    "ours": "ptekit.backends.vulkan",
    "upstream": "executorch.backends.vulkan.partitioner.vulkan_partitioner",
}
sides = {side: importlib.import_module(modules[side]) for side in sys.argv[1:]}

# Upstream would take seconds to export its fusion patterns, for each call.
importlib.import_module("executorch.backends.vulkan.patterns.pattern_registry").fusable_patterns.clear()
built_by = []

def watch(side, cls, method):
    original = getattr(cls, method)
    setattr(cls, method, staticmethod(lambda *args: (built_by.append(side), original(*args))[1]))

watch("ours", sides["ours"].VulkanBackend, "build")
watch("upstream", sides["upstream"].VulkanBackend, "preprocess")

def program():
    return torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),))

flows = {
    "last match": lambda partitioner: to_edge_transform_and_lower(program(), partitioner=[partitioner]),
    "first match": lambda partitioner: to_backend(to_edge(program()).exported_program(), partitioner),
}
results = []

def record(what, wanted, action):
    built_by.clear()
    action()
    results.append([what, [wanted], list(built_by)])

record("lower", "ours", lambda: ptekit.lower(program()))
edge = to_edge(program()).exported_program()
record("preprocess", "ours", lambda: sides["ours"].VulkanBackend.preprocess(edge, []))
# Upstream goes twice: before and after our partitioner has rearranged the classes.
for side in ("upstream", "ours", "upstream"):
    for name, flow in flows.items():
        record(name, side, lambda: flow(sides[side].VulkanPartitioner()))
print(json.dumps(results))
"""


@pytest.mark.parametrize("order", [("ours", "upstream"), ("upstream", "ours")], ids="-".join)
def test_each_side_gets_its_own_backend(order):
    result = python("-c", SCRIPT, *order)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert len(outcomes) == 8
    assert [outcome for outcome in outcomes if outcome[1] != outcome[2]] == []
