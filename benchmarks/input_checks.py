"""Measures the share of a call that a file spends on checking its inputs."""

import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim

import ptekit
from ptekit.frontend.execution.etdump import CHECKS
from ptekit.frontend.profiling.measuring import TimingSettings, measure
from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.models import randn
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME

# A label, a lowered program, and the inputs of the call that is timed.
Subject = tuple[str, ptekit.Lowered, Sequence[torch.Tensor]]


def subjects(backend: str) -> Iterator[Subject]:
    batch = Dim("batch", max=8)
    length = Dim("length", min=2, max=128)
    images = (randn(2, 3, 224, 224),)
    lowered = ptekit.lower(
        vision.classifier("mobilenet_v3_small"), images, dynamic_shapes=({0: batch},), backend=backend
    )
    yield "mobilenet_v3_small, 1 image of up to 8", lowered, [images[0][:1]]

    shapes = torch.export.ShapesCollection()
    texts = pretrained.tokens(2, 32)
    for tensor in texts:
        shapes[tensor] = {0: batch, 1: length}
    encoder = pretrained.text_model("sentence-transformers/all-MiniLM-L6-v2")
    lowered = ptekit.lower(encoder, texts, dynamic_shapes=shapes, backend=backend)
    yield "all-MiniLM-L6-v2, 16 tokens", lowered, pretrained.tokens(1, 16)

    lowered = ptekit.lower("hf:distilbert/distilgpt2", task="text-generation", context=256, backend=backend)
    yield "distilgpt2 as a task, 1 token", lowered, [torch.tensor([[464]]), torch.tensor([0])]


def row(backend: str, subject: Subject, folder: Path) -> str:
    label, lowered, inputs = subject
    files = [folder / f"{number}.npy" for number in range(len(inputs))]
    for file, tensor in zip(files, inputs, strict=True):
        np.save(file, tensor.numpy())
    with ptekit.load(lowered.save(folder / "model.pte")[0]) as program:
        profile, _etdump = measure(program, TimingSettings(inputs=files, runs=10))
    check_seconds = profile.other_seconds[CHECKS]
    call_seconds = statistics.median(profile.run_seconds)
    figures = f"{check_seconds * 1e6:.0f} | {call_seconds * 1e3:.1f} | {check_seconds / call_seconds:.3%}"
    return f"| {label} | {backend} | {len(lowered.report.checks)} | {figures} |"


def main() -> None:
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    print("| Call | Backend | Checks | Checks, µs | Call, ms | Share |\n|---|---|---|---|---|---|")
    for backend in ("vulkan", "xnnpack"):
        for subject in subjects(backend):
            with tempfile.TemporaryDirectory() as scratch:
                print(row(backend, subject, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
