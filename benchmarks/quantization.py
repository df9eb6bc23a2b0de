"""Measures quantization: the bytes saved, the accuracy lost on the real Vulkan runtime, the export time."""

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import ptekit
from ptekit.benchmarks.one_export import cpu_seconds, memory, reset_peak_memory
from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.quantized import lower_quantized
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

# The inputs of each call.
Calls = Sequence[tuple[torch.Tensor, ...]]


def passages(name: str, topic: str, count: int) -> Calls:
    """Returns paragraphs of Python's manual, each cut to 64 tokens including the special tokens."""
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = tokenize(topics[topic].split("\n\n"), max_length=64, truncation=True).input_ids
    return [(torch.tensor([ids]),) for ids in paragraphs if len(ids) == 64][:count]


def pictures(first_seed: int, count: int) -> Calls:
    """Returns noise images with the spectrum of a photograph, in which each octave has the same power."""

    def picture(seed: int) -> torch.Tensor:
        sizes = (4, 7, 14, 28, 56, 112, 224)
        octaves = (F.interpolate(randn(1, 3, size, size, seed=seed), 224, mode="bicubic") for size in sizes)
        return torch.stack(list(octaves)).sum(0) / len(sizes) ** 0.5

    return [(picture(seed),) for seed in range(first_seed, first_seed + count)]


@torch.no_grad()
def rows(
    label: str, model: torch.nn.Module, calls: Calls, recipes: dict[str, dict[str, Any]]
) -> Iterator[str]:
    """Yields a table row for each recipe, which is a name and the keywords for `ptekit.lower`."""
    program = export(model, *calls[0])
    float32_bytes = ptekit.lower(program).report.size_bytes or 0
    for name, keywords in recipes.items():
        lowered, reference = lower_quantized(program, **keywords)
        report = lowered.report
        results = [outputs[0] for outputs in real_runtime(lowered.buffer, calls)]
        pairs = list(zip(results, calls, strict=True))
        cosine = min(float(F.cosine_similarity(y.flatten(), model(*x).flatten(), 0)) for y, x in pairs)
        error = max(float((y - reference(*x)[0]).abs().max() / y.abs().max()) for y, x in pairs)
        cells = (
            len(report.partitions),
            len(report.cpu_operators),
            f"{report.size_bytes / float32_bytes:.3f}",
        )
        yield f"| {label}, {name} | {' | '.join(map(str, cells))} | {cosine:.6f} | {error:.0e} |"


def quality() -> None:
    print(
        "| Model | Partitions | CPU operators | Bytes ÷ float32 | Cosine | Error against the same weights |"
    )
    print("|---|---|---|---|---|---|")
    name = pretrained.TEXT[0]
    recipes: dict[str, dict[str, Any]] = {scheme: {"quantize": scheme} for scheme in ("fp16", "int8", "int4")}
    recipes["int4, calibrated"] = {"quantize": "int4", "calibration": passages(name, "specialnames", 32)}
    for row in rows("all-MiniLM-L6-v2", pretrained.text_model(name), passages(name, "execmodel", 4), recipes):
        print(row, flush=True)
    calibrated = {"quantize": "int8", "calibration": pictures(4, 8)}
    recipes = {"int8": {"quantize": "int8"}, "int8, calibrated": calibrated}
    for row in rows("resnet18", vision.classifier("resnet18"), pictures(0, 4), recipes):
        print(row, flush=True)


def cost() -> None:
    layers = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(25)))
    program = export(layers.eval(), randn(1, 2000))
    print("| 100 million weights, 400 MB | Lowering, CPU s | Peak above the model, MB |\n|---|---|---|")
    for scheme in (None, "int4", "int8", "fp16"):
        gc.collect()
        reset_peak_memory()
        before = memory("VmRSS")
        start = cpu_seconds()
        ptekit.lower(program, quantize=scheme)
        seconds = cpu_seconds() - start
        peak = memory("VmHWM") - before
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
