"""How far the real Vulkan runtime's answers are from eager's, on whole image classifiers."""

import sys

import torch

import ptekit
from ptekit.tests.support import vision
from ptekit.tests.support.models import randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime


@torch.no_grad()
def row(name: str, exact_gelu: bool) -> str:
    model, x = vision.classifier(name), randn(1, 3, 224, 224)
    lowered = ptekit.lower(model, (x,), options={"exact_gelu": exact_gelu})
    expected, actual = model(x), real_runtime(lowered.buffer, [[x]])[0][0]
    error = (actual - expected).abs().max() / expected.abs().max()
    calls = sum(len(gpu_calls(graph)) for graph in vulkan_graphs(lowered.buffer))
    label = f"{name}, `exact_gelu=True`" if exact_gelu else name
    report = lowered.report
    return f"| {label} | {len(report.partitions)} | {len(report.cpu_operators)} | {calls} | {error:.0e} |"


def main() -> None:
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    print("| Model | Partitions | CPU operators | GPU calls | Error |\n|---|---|---|---|---|")
    for name in vision.NAMES:
        print(row(name, exact_gelu=False), flush=True)
    print(row("convnext_tiny", exact_gelu=True))


if __name__ == "__main__":
    main()
