"""Measures int8 activations on Vulkan: bytes moved, calls, file size, and the cosine on real photos."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import skimage.data
import timm
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower

import ptekit
from ptekit.tests.support import vision
from ptekit.tests.support.quantized import by_pt2e
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

Images = Sequence[torch.Tensor]

# A name with a dot is a pretrained model of timm's. Any other is torchvision's, with seeded weights.
MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k")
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


def in_float32(model: torch.nn.Module, calibration: Images) -> bytes:
    return ptekit.lower(model, (calibration[0],)).buffer


def in_int8(model: torch.nn.Module, calibration: Images) -> bytes:
    options = {"activations": "int8"}
    return ptekit.lower(
        model, (calibration[0],), quantize="int8", calibration=calibration, options=options
    ).buffer


def by_executorch(model: torch.nn.Module, calibration: Images) -> bytes:
    """Exports as ExecuTorch's users do: its Vulkan quantizer has no convolutions, so they take XNNPACK's."""
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    program = by_pt2e(model, *((x,) for x in calibration), is_per_channel=True)
    return to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()]).to_executorch().buffer


EXPORTERS: dict[str, Callable[[torch.nn.Module, Images], bytes]] = {
    "float32": in_float32,
    "int8": in_int8,
    "executorch": by_executorch,
}


@torch.no_grad()
def cells(model: torch.nn.Module, buffer: bytes, photos: Images) -> list[str]:
    """Returns a file's figures. The cosine is that of the worst photo."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        path.write_bytes(buffer)
        delegates = ptekit.inspect(path).methods[0].delegates
    loads = [call.load for each in delegates if each.facts for call in each.facts.calls if call.load]
    moved = sum(load.moved_bytes for load in loads)
    scratch = sum(load.scratch_bytes for load in loads)
    figures = [f"{moved / 1e6:.1f}", f"{scratch / 1e6:.1f}", str(len(loads)), f"{len(buffer) / 1e6:.1f}"]
    if not photos:
        return [*figures, ""]
    results = real_runtime(buffer, [(x,) for x in photos])
    cosines = [F.cosine_similarity(y, model(x)).item() for (y,), x in zip(results, photos, strict=True)]
    return [*figures, f"{min(cosines):.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    arguments = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    calibration = [photo(name, zoom) for name in _CALIBRATION_PHOTOS for zoom in (1, 2)]
    print("| Model | Exporter | Activation MB moved | Scratch MB moved | Calls | File, MB | Least cosine |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        is_pretrained = "." in name
        model = timm.create_model(name, pretrained=True).eval() if is_pretrained else vision.classifier(name)
        # Seeded weights amplify any rounding, so their cosine says nothing.
        photos = list(map(photo, _TEST_PHOTOS)) if is_pretrained else []
        for exporter in arguments.exporters:
            row = cells(model, EXPORTERS[exporter](model, calibration), photos)
            print(f"| {name} | {exporter} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
