"""Compares image models in each precision with ExecuTorch's Vulkan exporter ("upstream"), on real photos."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import skimage.data
import timm
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram

import ptekit
from ptekit.benchmarks.driver_times import DRIVERS, milliseconds_by_driver
from ptekit.benchmarks.one_export import cpu_seconds
from ptekit.tests.support import vision
from ptekit.tests.support.quantized import by_pt2e
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

Images = Sequence[torch.Tensor]

# A name with a dot is a pretrained model of timm's. Any other is torchvision's, with seeded weights.
MODELS = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k")
_CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "camera", "grass", "coins")
_TEST_PHOTOS = ("chelsea", "rocket", "stereo_motorcycle", "retina")
_SIDE = 224
_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_IMAGENET_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def photo(name: str, zoom: float = 1) -> torch.Tensor:
    """Returns the middle of one of scikit-image's photos, normalized as for ImageNet."""
    loaded = getattr(skimage.data, name)()
    pixels = torch.tensor(loaded[0] if isinstance(loaded, tuple) else loaded) / 255
    image = pixels.movedim(2, 0) if pixels.dim() == 3 else pixels.expand(3, -1, -1)
    side = int(min(image.shape[1:]) / zoom)
    top, left = ((size - side) // 2 for size in image.shape[1:])
    square = image[None, :, top : top + side, left : left + side]
    resized = F.interpolate(square, _SIDE, mode="bilinear", antialias=True)
    return ((resized - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).contiguous()


def by_ptekit(program: ExportedProgram, calibration: Images, **settings: Any) -> bytes:
    return ptekit.lower(program, calibration=calibration if settings else None, **settings).buffer


def by_executorch(program: ExportedProgram, _: Images, **options: Any) -> bytes:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    partitioner = VulkanPartitioner(options)
    return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer


def in_int8_by_executorch(program: ExportedProgram, calibration: Images) -> bytes:
    """Exports as ExecuTorch's users do: its Vulkan quantizer has no convolutions, so they take XNNPACK's."""
    quantized = by_pt2e(program.module(), *((x,) for x in calibration), is_per_channel=True)
    return by_executorch(quantized, calibration)


EXPORTERS: dict[str, Callable[[ExportedProgram, Images], bytes]] = {
    "float32": by_ptekit,
    "float16": partial(by_ptekit, options={"force_fp16": True}),
    "int8": partial(by_ptekit, quantize="int8", options={"activations": "int8"}),
    "auto": partial(by_ptekit, quantize="auto", options={"max_loss": 0.005}),
    "upstream-float16": partial(by_executorch, force_fp16=True),
    "upstream-int8": in_int8_by_executorch,
}


def static_cells(path: Path) -> list[str]:
    """Returns the megabytes that a call moves in activations and in scratch, the GPU calls, and the size."""
    delegates = ptekit.inspect(path).methods[0].delegates
    loads = [call.load for each in delegates if each.facts for call in each.facts.calls if call.load]
    moved = sum(load.moved_bytes for load in loads)
    scratch = sum(load.scratch_bytes for load in loads)
    return [f"{moved / 1e6:.1f}", f"{scratch / 1e6:.1f}", str(len(loads)), f"{path.stat().st_size / 1e6:.1f}"]


@torch.no_grad()
def least_cosine(model: torch.nn.Module, buffer: bytes, photos: Images) -> float:
    """Returns the cosine between the real runtime's logits and the model's, on the worst photo."""
    results = real_runtime(buffer, [(x,) for x in photos])
    return min(F.cosine_similarity(y, model(x)).item() for (y,), x in zip(results, photos, strict=True))


def measure(name: str, exporters: Sequence[str], timed_runs: int, path: Path) -> None:
    """Prints a model's row for each exporter. The files are written to `path` in turn."""
    is_pretrained = "." in name
    model = timm.create_model(name, pretrained=True).eval() if is_pretrained else vision.classifier(name)
    calibration = [photo(source, zoom) for source in _CALIBRATION_PHOTOS for zoom in (1, 2)]
    photos = list(map(photo, _TEST_PHOTOS))
    for exporter in exporters:
        program = torch.export.export(model, (calibration[0],))
        start = cpu_seconds()
        buffer = EXPORTERS[exporter](program, calibration)
        seconds = cpu_seconds() - start
        path.write_bytes(buffer)
        # Seeded weights amplify any rounding, so their cosine says nothing.
        cosine = f"{least_cosine(model, buffer, photos):.4f}" if is_pretrained else ""
        times = milliseconds_by_driver(path, [(photos[0],)] * (1 + timed_runs)) if timed_runs else []
        print_row(name, exporter, f"{seconds:.1f}", *static_cells(path), cosine, *times)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--runs", type=int, default=3, help="timed runs on each driver; 0 times nothing")
    arguments = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    header = ["Model", "File", "Lowering, CPU s", "Activation MB moved", "Scratch MB moved", "Calls"]
    header += ["File, MB", "Least cosine", *(f"{driver}, ms" for driver in DRIVERS if arguments.runs)]
    print_row(*header)
    print_row(*["---"] * len(header))
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            measure(name, arguments.exporters, arguments.runs, Path(folder, "model.pte"))


if __name__ == "__main__":
    main()
