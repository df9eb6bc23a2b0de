"""Exports one model in one way, as the first export of this process, and prints what that cost as JSON."""

import gc
import json
import re
import resource
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

from ptekit.benchmarks import subjects

_HOOKS = ("transform_for_pre_decomposition", "ops_to_not_decompose", "partition")


def cpu_seconds() -> float:
    """Of all threads, and of child processes too, since stock runs `flatc`."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def standard_flow(partitioner: Any, backend: Any, costs: dict[str, float]) -> Callable[[Any], Any]:
    """Adds to `costs` the time spent in the backend's own code."""

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = cpu_seconds()
            result = function(*args, **kwargs)
            costs["backend"] = costs.get("backend", 0) + cpu_seconds() - start
            return result

        return call

    for hook in _HOOKS:
        setattr(partitioner, hook, timed(getattr(partitioner, hook)))
    backend.preprocess = staticmethod(timed(backend.preprocess))
    return lambda program: to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()


def exporter(way: str, costs: dict[str, float]) -> Callable[[Any], Any]:
    if way.startswith("ptekit"):
        from ptekit import lower
        from ptekit.backends import vulkan

        return (
            lower
            if way == "ptekit"
            else standard_flow(vulkan.VulkanPartitioner(), vulkan.VulkanBackend, costs)
        )
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns
    from executorch.backends.vulkan.vulkan_preprocess import VulkanBackend

    for entry in fusable_patterns.values() if way == "stock, patterns cached" else ():
        if entry.get_graphs_fn:
            entry.get_graphs_fn = entry.get_graphs_fn().copy
    return standard_flow(VulkanPartitioner(), VulkanBackend, costs)


def main(way: str, name: str, output: str) -> None:
    costs: dict[str, float] = {}
    export = exporter(way, costs)
    model, inputs = subjects.load(name)
    # Weights that are mapped from a file count as loaded only once they are read.
    for weight in model.state_dict().values():
        weight.sum()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    loaded = memory("VmRSS")

    program = torch.export.export(model, inputs)
    start = cpu_seconds()
    result = export(program)
    seconds = cpu_seconds() - start
    result.save(output)
    costs["memory"] = memory("VmHWM") - loaded
    start = cpu_seconds()
    assert result.buffer
    costs["lowering"] = seconds + cpu_seconds() - start
    with torch.no_grad():
        torch.save((inputs, model(*inputs)), Path(output).with_suffix(".pt"))
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
