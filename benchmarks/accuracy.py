"""How far the real Vulkan runtime's answers are from eager's, on whole models."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ptekit
from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

EXACT, HALF = {"exact_gelu": True}, {"force_fp16": True}


@torch.no_grad()
def row(
    label: str, model: Any, *calls: Any, options: dict[str, bool] | None = None, dynamic: Any = None
) -> str:
    lowered = ptekit.lower(export(model, *calls[0], dynamic=dynamic), options=options)
    pairs = [
        (model(*inputs), outputs[0])
        for inputs, outputs in zip(calls, real_runtime(lowered.buffer, calls), strict=True)
    ]
    error = torch.stack(
        [(actual - expected).abs().max() / expected.abs().max() for expected, actual in pairs]
    ).max()
    count = sum(len(gpu_calls(graph)) for graph in vulkan_graphs(lowered.buffer))
    report = lowered.report
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = lowered.save(Path(scratch, "model.pte"))
        result = ptekit.verify(path, model, tuple(calls[0]))
    verdict = f"passes at {result.rtol:.0e}" if result.passed else f"FAILS: {result.error}"
    cells = (label, len(report.partitions), len(report.cpu_operators), count, f"{error:.0e}", verdict)
    return f"| {' | '.join(map(str, cells))} |"


def rows(name: str) -> Iterator[str]:
    label = name.rpartition("/")[2]
    if name in pretrained.TEXT:
        model = pretrained.text_model(name)
        yield row(label, model, pretrained.tokens(1, 32)[:1])
        if label == "all-MiniLM-L6-v2":
            yield row(f"{label}, `exact_gelu`", model, pretrained.tokens(1, 32)[:1], options=EXACT)
        yield row(f"{label}, masked, padded batch", model, pretrained.tokens(2, 32))
        lengths = [pretrained.tokens(2, length) for length in (128, 17, 2)]
        yield row(f"{label}, masked, lengths 128, 17 and 2", model, *lengths, dynamic=[{1: 128}] * 2)
        yield row(f"{label}, masked, `force_fp16`", model, pretrained.tokens(2, 32), options=HALF)
        return
    model, x = (
        pretrained.other_model(name)
        if name in pretrained.OTHERS
        else (vision.classifier(name), randn(1, 3, 224, 224))
    )
    yield row(label, model, [x])
    if name == "convnext_tiny":
        yield row(f"{label}, `exact_gelu`", model, [x], options=EXACT)
    if name == "resnet18":
        yield row(f"{label}, `force_fp16`", model, [x], options=HALF)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*vision.NAMES, *pretrained.TEXT, *pretrained.OTHERS])
    names = parser.parse_args().models
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    print("| Model | Partitions | CPU operators | GPU calls | Error | `verify` |\n|---|---|---|---|---|---|")
    for name in names:
        for line in rows(name):
            print(line, flush=True)


if __name__ == "__main__":
    main()
