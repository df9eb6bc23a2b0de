"""Decomposes torchvision's operators that sample an image between its pixels: RoI align and `deform_conv2d`.

No runtime has a kernel for them. They are listed by name, since torchvision need not be installed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptekit.exir_ext.forms.sampling import Tap, interpolate, linear_taps, require_to_fit
from ptekit.exir_ext.forms.table import decomposes, largest, size_as_float

# An adaptive grid has its samples more than half a pixel apart, so at most four lie within one pixel of a
# given pixel. One more is tried, for rounding.
_NEARBY_SAMPLES = 5
# For each sample and channel, gathering four neighbours moves about this many elements.
_GATHERING_COST = 36
# A matmul does about this many multiplications in the time that it takes to move one element.
_PRODUCTS_PER_ELEMENT = 40


@decomposes("torchvision.deform_conv2d.default", needs_float32=True)
def _deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    row_stride: int,
    column_stride: int,
    row_padding: int,
    column_padding: int,
    row_dilation: int,
    column_dilation: int,
    groups: int,
    offset_groups: int,
    has_mask: bool,
) -> Tensor:
    """Samples the displaced taps of every window into the columns of a matrix, as im2col would."""
    batch, channels, height, width = x.shape
    filters, _, kernel_height, kernel_width = weight.shape
    *_, new_height, new_width = offsets.shape
    tap_count = kernel_height * kernel_width
    require_to_fit(pixels=height * width, elements=batch * channels * tap_count * new_height * new_width)

    # Each offset group of each image is sampled on its own. The other axes are the tap, row and column.
    by_tap = (batch * offset_groups, tap_count, new_height, new_width)
    pairs = offsets.reshape(batch * offset_groups * tap_count, 2, new_height, new_width)
    tap_rows = [row * row_dilation - row_padding for row in range(kernel_height) for _ in range(kernel_width)]
    tap_columns = [
        column * column_dilation - column_padding for column in range(kernel_width)
    ] * kernel_height

    def undisplaced(taps: list[int], count: Any, stride: int) -> Tensor:
        return torch.tensor(taps, dtype=x.dtype)[:, None] + torch.arange(count).to(x.dtype) * stride

    rows = linear_taps(
        pairs[:, 0].reshape(by_tap) + undisplaced(tap_rows, new_height, row_stride)[..., None], height
    )
    columns = linear_taps(
        pairs[:, 1].reshape(by_tap) + undisplaced(tap_columns, new_width, column_stride)[:, None], width
    )
    if has_mask:
        rows = [Tap(row.position, row.weight * mask.reshape(by_tap)) for row in rows]
    pixels = x.reshape(batch * offset_groups, channels // offset_groups, height * width)
    samples = interpolate(pixels, [rows, columns], [width])
    matrices = samples.reshape(batch, groups, channels // groups * tap_count, new_height * new_width)
    products = weight.reshape(groups, filters // groups, -1) @ matrices
    return products.reshape(batch, filters, new_height, new_width) + bias[:, None, None]


class _Bins(NamedTuple):
    """How the boxes are divided along one axis. The tensors have the axes box, bin, pixel and sample."""

    starts: Tensor
    length: Tensor
    # The number of samples in each bin of a box. It is not positive for a box that gets none.
    counts: Tensor
    # The image's size along this axis.
    size: Any

    def samples(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Returns where the samples with these numbers lie, and the share of its bin's mean that each has.

        A sample within one pixel of the image moves to its edge, and one farther out counts as zero.
        """
        divisor = self.counts.clamp(min=1)
        points = self.starts + (numbers + 0.5) * self.length / divisor
        end = size_as_float(self.size, points.dtype)
        is_counted = (points >= -1) & (points <= end) & (numbers < self.counts)
        return points.clamp(min=0).minimum(end - 1), divisor.reciprocal().where(is_counted, 0.0)

    def pixel_weights(self, ratio: int) -> Tensor:
        """Returns the weight of every pixel in every bin, as (box, bin, pixel)."""
        dtype = self.starts.dtype
        pixels = torch.arange(self.size).to(dtype)[:, None]
        numbers = torch.arange(ratio if ratio > 0 else _NEARBY_SAMPLES).to(dtype)
        if ratio <= 0:
            # A box may have any number of samples, but only those near a pixel give it any weight.
            spacing = (self.length / self.counts.clamp(min=1)).clamp(min=0.5)
            first = ((pixels - 1 - self.starts) / spacing - 0.5).floor()
            numbers = numbers + first.minimum(self.counts - 1).clamp(min=0)
        points, shares = self.samples(numbers)
        return ((1 - (points - pixels).abs()).clamp(min=0) * shares).sum(-1)

    def taps(self, ratio: int) -> list[Tap]:
        """Returns the neighbours of all samples, as (sample, box, bin)."""
        points, shares = self.samples(torch.arange(ratio).to(self.starts.dtype))
        points, shares = (tensor[:, :, 0].permute(2, 0, 1) for tensor in (points, shares))
        return [Tap(tap.position, tap.weight * shares) for tap in linear_taps(points, self.size)]


def _bins(low: Tensor, high: Tensor, count: int, size: Any, ratio: int, *, aligned: bool) -> _Bins:
    extent = high - low if aligned else (high - low).clamp(min=1)
    length = extent / count
    if ratio > 0:
        counts = torch.full((1,), ratio, dtype=low.dtype)
    else:
        # This is the ceiling of `length`, in a form that does not rely on the last digit of a GPU's quotient.
        nearest = (length + 0.5).floor()
        counts = (nearest + 1).where(extent > nearest * count, nearest)
    starts = low + torch.arange(count).to(low.dtype)[:, None, None] * length
    return _Bins(starts, length, counts, size)


@decomposes("torchvision.roi_align.default", needs_float32=True)
def _roi_align(
    x: Tensor, boxes: Tensor, scale: float, bin_rows: int, bin_columns: int, ratio: int, aligned: bool
) -> Tensor:
    """Averages samples over each bin of each box. A `ratio` that is not positive adapts to the box's size."""
    batch, channels, height, width = x.shape
    box_count = boxes.shape[0]
    corners = boxes[:, 1:] * scale - 0.5 if aligned else boxes[:, 1:] * scale
    left, top, right, bottom = (corners[:, number, None, None, None] for number in range(4))
    rows = _bins(top, bottom, bin_rows, height, ratio, aligned=aligned)
    columns = _bins(left, right, bin_columns, width, ratio, aligned=aligned)
    images = boxes[:, 0].where(boxes[:, 0] > 0, 0.0).floor().minimum(size_as_float(batch, x.dtype) - 1)

    # These are the costs of one channel of one row of bins. Only that of the matmuls grows with the image.
    by_matmuls = largest(width) * (4 + largest(batch * height) / _PRODUCTS_PER_ELEMENT)
    by_gathers = bin_columns * ratio**2 * _GATHERING_COST
    if ratio > 0 and by_gathers < by_matmuls:
        elements = box_count * channels * bin_rows * bin_columns * ratio**2
        require_to_fit(pixels=batch * height * width, elements=elements)
        return _pool_by_gathers(x, images, rows.taps(ratio), columns.taps(ratio))
    require_to_fit(pixels=0, elements=box_count * channels * bin_rows * width)
    return _pool_by_matmuls(x, images, rows.pixel_weights(ratio), columns.pixel_weights(ratio))


def _pool_by_gathers(x: Tensor, images: Tensor, rows: list[Tap], columns: list[Tap]) -> Tensor:
    """Gathers the samples from the images, which are stacked into one tall image."""
    batch, channels, height, width = x.shape
    ratio, box_count, bin_rows = rows[0].weight.shape
    bin_columns = columns[0].weight.shape[-1]
    first_rows = images[:, None] * size_as_float(height, x.dtype)

    def flattened(part: Tensor) -> Tensor:
        """Returns a tensor of one axis as (1, sample, box, bin), with samples and bins row by row."""
        whole = part.expand(ratio, ratio, box_count, bin_rows, bin_columns)
        return whole.reshape(1, ratio**2, box_count, bin_rows * bin_columns)

    rows = [Tap(row.position + first_rows, row.weight) for row in rows]
    rows = [Tap(*(flattened(part[:, None, :, :, None]) for part in row)) for row in rows]
    columns = [Tap(*(flattened(part[None, :, :, None, :]) for part in column)) for column in columns]
    pixels = x.transpose(0, 1).reshape(1, channels, batch * height * width)
    samples = interpolate(pixels, [rows, columns], [width])
    means = samples.reshape(channels, ratio**2, box_count, bin_rows * bin_columns).sum(1)
    return means.transpose(0, 1).reshape(box_count, channels, bin_rows, bin_columns)


def _pool_by_matmuls(x: Tensor, images: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Weighs the rows of all images by one matmul, and then the columns by one for each box."""
    batch, channels, height, width = x.shape
    box_count, bin_rows, _ = row_weights.shape
    is_own_image = (1 - (images[:, None] - torch.arange(batch).to(x.dtype)).abs()).clamp(min=0)
    row_weights = row_weights[:, :, None] * is_own_image[:, None, :, None]
    by_row = x.transpose(1, 2).reshape(batch * height, channels * width)
    strips = row_weights.reshape(box_count * bin_rows, batch * height).mm(by_row)
    means = strips.reshape(box_count, bin_rows * channels, width).bmm(column_weights.transpose(1, 2))
    return means.unflatten(1, (bin_rows, channels)).transpose(1, 2).contiguous()
