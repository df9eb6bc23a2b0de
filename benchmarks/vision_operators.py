"""Measures deformable convolution, RoI align, antialiased resizing and dynamic padding at real sizes."""

import argparse
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.export import Dim
from torchvision import ops
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.transforms import InterpolationMode, Resize

from ptekit.benchmarks.model_figures import Workload, print_table


class ImageTokens(nn.Module):
    """Puts an image's features in the places of its tokens, as a multimodal language model does."""

    def forward(self, embeddings: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
        return embeddings.masked_scatter(is_image[..., None].expand_as(embeddings), features)


def random_boxes(count: int, height: int, width: int) -> Tensor:
    """Returns boxes in the first image, of which some reach beyond it."""
    size = torch.tensor([width, height])
    corners = (torch.rand(count, 2) - 0.1) * size
    return torch.cat([torch.zeros(count, 1), corners, corners + torch.rand(count, 2) * size / 2], 1)


def workloads() -> Iterator[Workload]:
    torch.manual_seed(0)
    inputs = torch.randn(1, 64, 56, 56), 2 * torch.randn(1, 18, 56, 56), torch.rand(1, 9, 56, 56)
    yield Workload("Deformable 3x3, 64 channels, 56x56", ops.DeformConv2d(64, 64, 3, padding=1), [inputs])
    for height, width, ratio in ((50, 50, -1), (100, 152, 2)):
        name = f"RoI align, 100 boxes, 256x{height}x{width}, sampling ratio {ratio}"
        call = torch.randn(1, 256, height, width), random_boxes(100, height, width)
        yield Workload(name, ops.RoIAlign(7, 1.0, ratio, aligned=True), [call])
    frame = torch.rand(1, 3, 1080, 1920)
    yield Workload("Resize, 1080p to 224x224", Resize((224, 224)), [(frame,)])
    yield Workload(
        "Resize, 1080p to 720p, bicubic", Resize((720, 1280), InterpolationMode.BICUBIC), [(frame,)]
    )
    calls = [(torch.rand(1, 3, 480, 640),), (frame,)]
    shapes = [{2: Dim("height", min=64, max=1080), 3: Dim("width", min=64, max=1920)}]
    yield Workload("Resize, up to 1080p to 224x224", Resize((224, 224)), calls, shapes)
    tokens = torch.randn(1, 1024, 1024), (torch.arange(1024) % 4 == 0)[None], torch.randn(256, 1024)
    yield Workload("256 image tokens among 1,024", ImageTokens(), [tokens])
    calls = [(torch.randn(1, height, width, 96),) for height, width in ((30, 40), (56, 56), (9, 64))]
    shapes = [{1: Dim("height", min=8, max=64), 2: Dim("width", min=8, max=64)}]
    block = SwinTransformerBlock(96, 3, [7, 7], [3, 3]).eval()
    yield Workload("Shifted Swin block, up to 64x64", block, calls, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to measure")
    pattern = parser.parse_args().only
    print_table(workload for workload in workloads() if re.search(pattern, workload.name))


if __name__ == "__main__":
    main()
