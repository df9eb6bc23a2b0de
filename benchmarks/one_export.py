"""Exports one model with one exporter, as the first export of this process, and prints the cost as JSON."""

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

_PARTITIONER_HOOKS = ("transform_for_pre_decomposition", "ops_to_not_decompose", "partition")


def cpu_seconds() -> float:
    """Returns the CPU time of all threads, and of child processes too, since ExecuTorch runs `flatc`."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def memory(field: str) -> int:
    """Returns a field of /proc/self/status in bytes: VmRSS is the resident memory, and VmHWM its peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def standard_flow(partitioner: Any, backend: Any, costs: dict[str, float]) -> Callable[[Any], Any]:
    """Returns a function that exports by ExecuTorch's flow, and adds the backend's own time to `costs`."""

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = cpu_seconds()
            result = function(*args, **kwargs)
            costs["backend"] = costs.get("backend", 0) + cpu_seconds() - start
            return result

        return call

    for hook in _PARTITIONER_HOOKS:
        setattr(partitioner, hook, timed(getattr(partitioner, hook)))
    backend.preprocess = staticmethod(timed(backend.preprocess))
    return lambda program: to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()


def load_exporter(exporter: str, costs: dict[str, float]) -> Callable[[Any], Any]:
    """Imports only the named exporter, and returns its function from an ExportedProgram to a program."""
    if exporter.startswith("ptekit"):
        from ptekit import lower
        from ptekit.backends import vulkan

        if exporter == "ptekit":
            return lower
        return standard_flow(vulkan.VulkanPartitioner(), vulkan.VulkanBackend, costs)
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns
    from executorch.backends.vulkan.vulkan_preprocess import VulkanBackend

    if exporter == "upstream, patterns cached":
        for entry in fusable_patterns.values():
            if entry.get_graphs_fn:
                entry.get_graphs_fn = entry.get_graphs_fn().copy
    return standard_flow(VulkanPartitioner(), VulkanBackend, costs)


def main(exporter: str, name: str, output: str) -> None:
    costs: dict[str, float] = {}
    export = load_exporter(exporter, costs)
    model, inputs = subjects.load(name)
    # Weights that are mapped from a file count as loaded only once they are read.
    for weight in model.state_dict().values():
        weight.sum()
    gc.collect()
    reset_peak_memory()
    loaded = memory("VmRSS")

    program = torch.export.export(model, inputs)
    start = cpu_seconds()
    result = export(program)
    seconds = cpu_seconds() - start
    result.save(output)
    costs["memory"] = memory("VmHWM") - loaded
    # Building the bytes counts as lowering, but comes after the peak is read, since `save` needs no copy.
    start = cpu_seconds()
    assert result.buffer
    costs["lowering"] = seconds + cpu_seconds() - start
    with torch.no_grad():
        torch.save((inputs, model(*inputs)), Path(output).with_suffix(".pt"))
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
