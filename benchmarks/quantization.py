"""What quantizing saves and loses on the real Vulkan runtime, and what it costs at export."""

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import ptekit
from ptekit.benchmarks.one_export import cpu_seconds, memory
from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.quantized import lower_quantized
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

Calls = Sequence[tuple[torch.Tensor, ...]]


def passages(name: str, topic: str, count: int) -> Calls:
    """Paragraphs of Python's own manual, each cut to 64 tokens, the special ones included."""
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = tokenize(topics[topic].split("\n\n"), max_length=64, truncation=True).input_ids
    return [(torch.tensor([ids]),) for ids in paragraphs if len(ids) == 64][:count]


def pictures(first: int, count: int) -> Calls:
    """Noise with the spectrum of a photograph, in which each octave has the same power."""

    def picture(seed: int) -> torch.Tensor:
        sizes = (4, 7, 14, 28, 56, 112, 224)
        octaves = (F.interpolate(randn(1, 3, size, size, seed=seed), 224, mode="bicubic") for size in sizes)
        return torch.stack(list(octaves)).sum(0) / len(sizes) ** 0.5

    return [(picture(seed),) for seed in range(first, first + count)]


@torch.no_grad()
def rows(label: str, model: Any, calls: Calls, ways: dict[str, dict[str, Any]]) -> Iterator[str]:
    program = export(model, *calls[0])
    whole = ptekit.lower(program).report.size_bytes or 0
    for name, keywords in ways.items():
        lowered, twin = lower_quantized(program, **keywords)
        report, results = lowered.report, [outputs[0] for outputs in real_runtime(lowered.buffer, calls)]
        pairs = list(zip(results, calls, strict=True))
        cosine = min(float(F.cosine_similarity(y.flatten(), model(*x).flatten(), 0)) for y, x in pairs)
        error = max(float((y - twin(*x)[0]).abs().max() / y.abs().max()) for y, x in pairs)
        cells = (len(report.partitions), len(report.cpu_operators), f"{report.size_bytes / whole:.3f}")
        yield f"| {label}, {name} | {' | '.join(map(str, cells))} | {cosine:.6f} | {error:.0e} |"


def quality() -> None:
    print(
        "| Model | Partitions | CPU operators | Bytes ÷ float32 | Cosine | Error against the same weights |"
    )
    print("|---|---|---|---|---|---|")
    name = pretrained.TEXT[0]
    ways: dict[str, dict[str, Any]] = {scheme: {"quantize": scheme} for scheme in ("fp16", "int8", "int4")}
    ways["int4, calibrated"] = {"quantize": "int4", "calibration": passages(name, "specialnames", 32)}
    for row in rows("all-MiniLM-L6-v2", pretrained.text_model(name), passages(name, "execmodel", 4), ways):
        print(row, flush=True)
    calibrated = {"quantize": "int8", "calibration": pictures(4, 8)}
    ways = {"int8": {"quantize": "int8"}, "int8, calibrated": calibrated}
    ways["int8 activations too"] = {**calibrated, "options": {"activations": "int8"}}
    for row in rows("resnet18", vision.classifier("resnet18"), pictures(0, 4), ways):
        print(row, flush=True)


def cost() -> None:
    layers = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(25)))
    program = export(layers.eval(), randn(1, 2000))
    print("| 100 million weights, 400 MB | Lowering, CPU s | Peak above the model, MB |\n|---|---|---|")
    for scheme in (None, "int4", "int8", "fp16"):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before, start = memory("VmRSS"), cpu_seconds()
        ptekit.lower(program, quantize=scheme)
        seconds, peak = cpu_seconds() - start, memory("VmHWM") - before
        print(f"| {scheme or 'float32'} | {seconds:.1f} | {peak / 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "quality"])
    only = parser.parse_args().only
    if only != "quality":
        cost()
    if only != "cost":
        if not HAS_VULKAN_RUNTIME:
            sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
        quality()


if __name__ == "__main__":
    main()
