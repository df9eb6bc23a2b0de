"""Chooses the integers and the scales that stand for a weight."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ptekit.exir_ext.encodings.packed import Packed, padded_width, stored
from ptekit.exir_ext.quantization.chunks import chunks, map_chunks, unshared_operators

# The integers at which a group's largest magnitude is tried. Int4 has one more below zero than above.
_PEAKS = {4: (-8.0, -7.3, -8.6), 8: (127.0, 124.0, 131.0)}
_RANGES = {4: (-8, 7), 8: (-127, 127)}
# Feedback takes a step for each column, so it needs many rows at once.
_CHUNK_WITH_FEEDBACK = 2**22
_BLOCK = 128
# Of the mean energy, added to each input's. It keeps a fit to few samples from chasing them.
_DAMPING = 0.05


@dataclass(frozen=True)
class InputMoments:
    """Of the vectors that a weight's rows are multiplied by."""

    # The sum of their outer products. For very long ones, its diagonal alone.
    products: torch.Tensor

    @property
    def squares(self) -> torch.Tensor:
        return self.products.diagonal() if self.products.dim() == 2 else self.products

    @property
    def energies(self) -> torch.Tensor:
        return self.squares / (float(self.squares.mean()) or 1) + _DAMPING


@torch.no_grad()
def quantize(
    weight: torch.Tensor, bits: int, group: int | None, moments: InputMoments | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`Packed.values` and `Packed.scales`, with no zero points. With no `group`, a row has one scale."""
    width = weight[0].numel()
    group = group if group and group < width else None
    padded = padded_width(width, bits, group)
    importance = F.pad(moments.energies, (0, padded - width)).view(-1, group or padded) if moments else None
    feedback = _Feedback(moments) if moments and moments.products.dim() == 2 else None
    values = torch.empty(len(weight), padded * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
    scales = torch.empty(len(weight), padded // (group or padded))

    def fill(rows: slice) -> None:
        groups = F.pad(weight[rows].flatten(1).float(), (0, padded - width))
        groups = groups.unflatten(1, (scales.shape[1], -1))
        steps = _best_scales(groups, bits, importance)
        scales[rows] = steps.squeeze(-1)
        steps = steps.where(steps != 0, 1).expand_as(groups).flatten(1)
        integers = (groups.flatten(1) / steps).round_().clamp_(*_RANGES[bits])
        if feedback:
            integers[:, :width] = feedback.rounded(groups.flatten(1)[:, :width], steps[:, :width], bits)
        values[rows] = stored(integers.to(torch.int8), bits)

    if feedback:
        for rows in chunks(len(weight), padded, _CHUNK_WITH_FEEDBACK):
            fill(rows)
    else:
        map_chunks(fill, chunks(len(weight), padded))
    return values, scales


def _best_scales(groups: torch.Tensor, bits: int, importance: torch.Tensor | None) -> torch.Tensor:
    """Each trial's integers get the scale that fits them best. The trial with the least error wins."""
    # With a group's elements first, its sums run along whole vectors.
    groups = groups.permute(2, 0, 1).contiguous() if bits == 4 else groups.permute(2, 0, 1)
    importance = importance if importance is None else importance.T.unsqueeze(1)
    low, high = groups.amin(0), groups.amax(0)
    peak = low.where(-low > high, high) if bits == 4 else high.maximum(-low)
    unit = groups / peak.where(peak != 0, 1)
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    integers, products = torch.empty_like(unit), torch.empty_like(unit)
    for place in _PEAKS[bits]:
        torch.mul(unit, place, out=integers).round_().clamp_(*_RANGES[bits])
        weighted = integers if importance is None else integers * importance
        overlap = torch.mul(weighted, unit, out=products).sum(0)
        scale = overlap / torch.mul(weighted, integers, out=products).sum(0)
        if bits == 4:
            fit = overlap * scale
        else:
            # At 8 bits the error is lost in the rounding of that product.
            errors = integers.mul_(scale).sub_(unit).square_()
            fit = 1 / (errors if importance is None else errors * importance).sum(0)
        best_scale, best_fit = scale.where(fit > best_fit, best_scale), fit.fmax(best_fit)
    scales = (best_scale * peak).unsqueeze(-1)
    # A float16 graph holds them in float16, and must stand for the same weight.
    halves = scales.half().float()
    return halves.where(halves.isfinite() & (halves.abs() >= torch.finfo(torch.float16).tiny), scales)


class _Feedback:
    """Rounds a column at a time, and moves those after it to make up for the error, as GPTQ does."""

    def __init__(self, moments: InputMoments) -> None:
        self._order = moments.energies.argsort(descending=True, stable=True)
        products = moments.products / (float(moments.products.diagonal().mean()) or 1)
        products = products[self._order][:, self._order].double()
        products.diagonal().add_(_DAMPING)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(products))
        factor = torch.linalg.cholesky(inverse, upper=True)
        self._shares = (factor / factor.diagonal()[:, None]).float().contiguous()

    def rounded(self, rows: torch.Tensor, steps: torch.Tensor, bits: int) -> torch.Tensor:
        columns, steps = (x.T[self._order].contiguous() for x in (rows, steps))
        integers = torch.empty_like(columns)
        for start in range(0, len(columns), _BLOCK):
            end = min(start + _BLOCK, len(columns))
            with unshared_operators():
                for at in range(start, end):
                    integers[at] = (columns[at] / steps[at]).round_().clamp_(*_RANGES[bits])
                    # From here on, the column holds its error.
                    columns[at] -= integers[at] * steps[at]
                    columns[at + 1 : end].addr_(self._shares[at, at + 1 : end], columns[at], alpha=-1)
            columns[end:] -= self._shares[start:end, end:].T @ columns[start:end]
        return integers[self._order.argsort()].T


def relative_error(packed: Packed, weight: torch.Tensor) -> float:
    """The root mean square of the difference, over that of `weight`, which has the rows of `packed`."""

    def squares(rows: slice) -> tuple[float, float]:
        decoded = packed.rows(rows.start, rows.stop).decode()
        return float((decoded - weight[rows]).norm()) ** 2, float(weight[rows].float().norm()) ** 2

    lost, whole = map(sum, zip(*map_chunks(squares, chunks(len(weight), weight[0].numel())), strict=True))
    return (lost / whole) ** 0.5 if whole else 0.0
