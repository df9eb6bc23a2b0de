"""CPU time from an ExportedProgram to bytes, for ptekit and for stock, each in processes of its own."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
from torch.export import ExportedProgram

from ptekit.frontend.models import load_model


def with_ptekit() -> Callable[[ExportedProgram], bytes]:
    import ptekit.backends.vulkan

    lower = ptekit.lower
    return lambda program: lower(program).buffer


def with_stock() -> Callable[[ExportedProgram], bytes]:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return lambda program: (
        to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()]).to_executorch().buffer
    )


SIDES = {"ptekit": with_ptekit, "stock": with_stock}


def cpu_seconds() -> float:
    """Of all threads, and of child processes too, since stock runs `flatc`."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_here(side: str, name: str) -> float:
    """The first lowering in this process. Imports, loading and tracing come before it."""
    lower = SIDES[side]()
    model = load_model(name, pretrained=False)
    assert isinstance(model.source, torch.nn.Module)
    program = torch.export.export(model.source, model.example_inputs)
    start = cpu_seconds()
    lower(program)
    return cpu_seconds() - start


def measure_apart(side: str, name: str) -> float:
    result = subprocess.run([sys.executable, __file__, "--side", side, name], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{side} failed on {name}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["timm:resnet18.a1_in1k"], help="timm:, torchvision: or hf:"
    )
    parser.add_argument("--repeats", type=int, default=3, help="processes per side; the median counts")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_here(arguments.side, arguments.models[0])))
        return

    print("| Model | ptekit, CPU s | Stock, CPU s | Ratio |\n|---|---|---|---|")
    for name in arguments.models:
        rounds = [[measure_apart(side, name) for side in SIDES] for _ in range(arguments.repeats)]
        ours, stock = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {ours:.2f} | {stock:.2f} | {ours / stock:.3f} |", flush=True)


if __name__ == "__main__":
    main()
