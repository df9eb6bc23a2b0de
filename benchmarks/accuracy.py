"""Measures how far the real Vulkan runtime's outputs are from eager's, on whole models."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import ptekit
from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

EXACT_GELU = {"exact_gelu": True}
FP16 = {"force_fp16": True}


@torch.no_grad()
def row(
    label: str,
    model: torch.nn.Module,
    *calls: Sequence[torch.Tensor],
    options: dict[str, bool] | None = None,
    dynamic: list[dict[int, int]] | None = None,
) -> str:
    """Exports a model on its first call's inputs, and returns a table row with the worst call's error."""
    lowered = ptekit.lower(export(model, *calls[0], dynamic=dynamic), options=options)
    errors = []
    for inputs, outputs in zip(calls, real_runtime(lowered.buffer, calls), strict=True):
        expected = model(*inputs)
        errors.append((outputs[0] - expected).abs().max() / expected.abs().max())
    error = torch.stack(errors).max()
    call_count = sum(len(gpu_calls(graph)) for graph in vulkan_graphs(lowered.buffer))
    report = lowered.report
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = lowered.save(Path(scratch, "model.pte"))
        result = ptekit.verify(path, model, tuple(calls[0]))
    verdict = f"passes at {result.rtol:.0e}" if result.passed else f"FAILS: {result.error}"
    cells = (label, len(report.partitions), len(report.cpu_operators), call_count, f"{error:.0e}", verdict)
    return f"| {' | '.join(map(str, cells))} |"


def rows(name: str) -> Iterator[str]:
    label = name.rpartition("/")[2]
    if name in pretrained.TEXT:
        yield from _text_rows(label, pretrained.text_model(name))
        return
    if name in pretrained.OTHERS:
        model, x = pretrained.other_model(name)
    else:
        model = vision.classifier(name)
        x = randn(1, 3, 224, 224)
    yield row(label, model, [x])
    if name == "convnext_tiny":
        yield row(f"{label}, `exact_gelu`", model, [x], options=EXACT_GELU)
    if name == "resnet18":
        yield row(f"{label}, `force_fp16`", model, [x], options=FP16)


def _text_rows(label: str, model: torch.nn.Module) -> Iterator[str]:
    ids, _mask = pretrained.tokens(1, 32)
    yield row(label, model, [ids])
    if label == "all-MiniLM-L6-v2":
        yield row(f"{label}, `exact_gelu`", model, [ids], options=EXACT_GELU)
    yield row(f"{label}, masked, padded batch", model, pretrained.tokens(2, 32))
    calls = [pretrained.tokens(2, length) for length in (128, 17, 2)]
    yield row(f"{label}, masked, lengths 128, 17 and 2", model, *calls, dynamic=[{1: 128}] * 2)
    yield row(f"{label}, masked, `force_fp16`", model, pretrained.tokens(2, 32), options=FP16)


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
